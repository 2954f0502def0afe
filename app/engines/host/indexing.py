"""Runs an operator that only moves elements, for any element type, by moving their indices."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from app.compiler.dtypes import FLOAT64, INT32, Array, DType
from app.engines.host.models import Runner, get_attributes, make_tensor_type
from app.engines.host.nodes import TypedNode

_OPERATORS = (
    "Compress Concat DepthToSpace Expand Flatten GatherElements GatherND Pad Reshape "
    "ReverseSequence Scatter ScatterElements ScatterND Shape Size Slice SpaceToDepth Split "
    "SplitToSequence Squeeze TensorScatter Tile Transpose Trilu Unsqueeze Where"
)
_MOVEMENT_OPERATORS = frozenset(_OPERATORS.split())
_RESIZE_OPERATORS = ("Resize", "Upsample")


def is_data_movement(node: TypedNode) -> bool:
    op_type, attributes = node.proto.op_type, get_attributes(node.proto)
    if op_type in _RESIZE_OPERATORS:
        is_nearest = attributes.get("mode", b"nearest") == b"nearest"
        return is_nearest and not attributes.get("extrapolation_value")
    return op_type in _MOVEMENT_OPERATORS and attributes.get("reduction", b"none") == b"none"


def make_index_node(node: TypedNode) -> TypedNode:
    """The same node, with indices in place of the data that it moves."""
    proto = NodeProto()
    proto.CopyFrom(node.proto)
    types = dict(node.types)
    element_type = helper.np_dtype_to_tensor_dtype(_get_index_dtype(node))
    for index in _find_data_inputs(node):
        proto.input[index] += "/indices"
        types[proto.input[index]] = make_tensor_type(element_type)
    constants = {name: array for name, array in node.constants.items() if name in proto.input}
    return replace(node, proto=proto, types=types, constants=constants)


def wrap_index_runner(node: TypedNode, run_indices: Runner) -> Runner:
    """Turn a runner of `make_index_node(node)` into one of `node`."""
    names = list(dict.fromkeys(node.proto.input[index] for index in _find_data_inputs(node)))
    index_dtype = _get_index_dtype(node)

    def run_node(values: Mapping[str, Any]) -> dict[str, Any]:
        dtype = values[names[0]].dtype
        # Index 0 is what Pad, Resize and Trilu fill with.
        parts = [np.full(1, "" if dtype.hasobject else 0, dtype)]
        feeds, offset = dict(values), 1
        for name in names:
            data = values[name]
            indices = np.arange(offset, offset + data.size, dtype=index_dtype)
            feeds[f"{name}/indices"] = indices.reshape(data.shape)
            parts.append(data.ravel())
            offset += data.size
        elements = np.concatenate(parts)

        def look_up(result: Array | list[Array]) -> Any:
            if isinstance(result, list):
                return list(map(look_up, result))
            if result.dtype != index_dtype:  # from Shape or Size
                return result
            return elements[result.astype(np.intp).ravel()].reshape(result.shape)

        return {name: look_up(result) for name, result in run_indices(feeds).items()}

    return run_node


def _get_index_dtype(node: TypedNode) -> DType:
    """A type for which ONNX Runtime has a kernel of the operator."""
    return INT32 if node.proto.op_type in _RESIZE_OPERATORS else FLOAT64


def _find_data_inputs(node: TypedNode) -> list[int]:
    data_type = node.get_formal_input(1 if node.proto.op_type == "Where" else 0).type_str
    return [
        index
        for index, name in enumerate(node.proto.input)
        if name and node.get_formal_input(index).type_str == data_type
    ]
