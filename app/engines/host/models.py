"""Reads and builds the ONNX messages that the host engine works with."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, helper

from app.compiler.dtypes import DType
from app.compiler.source import all_nodes, subgraphs

type Runner = Callable[[Mapping[str, Any]], dict[str, Any]]
"""From values by name to the results by name."""

type Types = Mapping[str, TypeProto]
"""By value name. A value whose type is unknown is absent."""

_MIN_LOWERED_OPSET = 13


def get_attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def get_element_type(types: Types, name: str) -> int:
    """0 if the value is not a tensor, or its type is unknown."""
    return types[name].tensor_type.elem_type if name in types else 0


def get_dtype(types: Types, name: str) -> DType:
    return helper.tensor_dtype_to_np_dtype(get_element_type(types, name))


def parse_tensor_type(text: str) -> DType | None:
    """Parse a type such as `tensor(float)`. None if `text` is not the type of a tensor."""
    if not text.startswith("tensor("):
        return None
    name = text.removeprefix("tensor(").removesuffix(")").upper()
    return helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(name))


def make_tensor_type(element_type: int) -> TypeProto:
    return helper.make_tensor_type_proto(element_type, None)


def collect_types(graph: GraphProto) -> dict[str, TypeProto]:
    """The types that `graph` states for its own values."""
    types = {
        value.name: value.type
        for value in (*graph.value_info, *graph.output, *graph.input)
        if value.type.tensor_type.elem_type
        or value.type.WhichOneof("value") not in (None, "tensor_type")
    }
    for tensor in graph.initializer:
        types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
    return types


def walk_graphs(graph: GraphProto, outer_types: Types) -> Iterator[tuple[GraphProto, Types]]:
    """Yield each subgraph and then `graph`, with the types in its scope."""
    types = {**outer_types, **collect_types(graph)}
    for node in graph.node:
        for subgraph in subgraphs(node):
            yield from walk_graphs(subgraph, types)
    yield graph, types


def lower_opset(model: ModelProto) -> None:
    """Use the oldest default opset that keeps each node's meaning: ONNX Runtime lacks new ones."""
    nodes = list(all_nodes(model))
    op_types = {node.op_type for node in nodes if not node.domain}
    # The functions that define these operators import no opset, and so take the model's.
    is_pinned = any(node.domain == "ai.onnx.preview" for node in nodes)
    for entry in model.opset_import:
        if not entry.domain and not is_pinned:
            versions = [
                onnx.defs.get_schema(op_type, entry.version, "").since_version
                for op_type in op_types
                if onnx.defs.has(op_type, entry.version, "")
            ]
            entry.version = max([min(entry.version, _MIN_LOWERED_OPSET), *versions])
    model.ir_version = max(4, helper.find_min_ir_version_for(list(model.opset_import), True))
