"""Rewrites nodes whose ONNX Runtime kernels saturate, or write to their inputs."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from app.compiler.importer.functions import inline_functions
from app.compiler.importer.model import reads_of
from app.compiler.source import all_nodes
from app.engines.host.models import Types, get_element_type, walk_graphs

type _Operand = tuple[int, int]
"""The input indices of a quantized tensor and of its zero point."""

_INTEGER_MATMULS: dict[str, tuple[_Operand, ...]] = {
    "ConvInteger": ((0, 2), (1, 3)),
    "DynamicQuantizeLSTM": ((1, 9), (2, 11)),
    "DynamicQuantizeMatMul": ((1, 3),),
    "MatMulInteger": ((0, 2), (1, 3)),
    "MatMulIntegerToFloat": ((0, 4), (1, 5)),
    "QAttention": ((0, 6), (1, 7)),
    "QGemm": ((0, 2), (3, 5)),
    "QLinearConv": ((0, 2), (3, 5)),
    "QLinearMatMul": ((0, 2), (3, 5)),
}
"""The `DynamicQuantize` operators have one more operand, which they quantize to uint8."""

_SIGN_OFFSET = 128
_MAX_SAFE_WEIGHT = 64
"""2 * 255 * 64 fits in int16."""


class UnknownTypeError(Exception):
    """A node cannot be corrected, because the element type of an operand cannot be inferred."""


def apply_corrections(content: bytes, int8_saturates: bool) -> bytes:
    """Return the serialized model with each affected node rewritten, at any depth."""
    model = ModelProto.FromString(content)

    def is_affected(node: NodeProto) -> bool:
        return _updates_statistics(node) or (int8_saturates and node.op_type in _INTEGER_MATMULS)

    if not any(map(is_affected, all_nodes(model))):
        return content
    model = inline_functions(model)
    if all(entry.domain for entry in model.opset_import):
        model.opset_import.append(helper.make_opsetid("", 13))
    model = onnx.shape_inference.infer_shapes(model)
    names = (f"graphkiln/corrected/{index}" for index in itertools.count())
    for graph, types in walk_graphs(model.graph, {}):
        editor = _GraphEditor(graph, types, names, model.ir_version)
        for node in filter(is_affected, list(graph.node)):
            if _updates_statistics(node):
                editor.copy_statistics(node)
            else:
                editor.convert_to_unsigned(node)
        editor.insert_new_nodes()
        editor.remove_unused_constants()
    return model.SerializeToString()


def _updates_statistics(node: NodeProto) -> bool:
    return node.op_type == "BatchNormalization" and len(node.output) > 1


class _GraphEditor:
    def __init__(
        self, graph: GraphProto, types: Types, names: Iterator[str], ir_version: int
    ) -> None:
        self._graph, self._types, self._names = graph, types, names
        # From IR version 4 on, an initializer that is also an input is only its default.
        inputs = {value.name for value in graph.input if ir_version >= 4}
        self._constants = {t.name: t for t in graph.initializer if t.name not in inputs}
        self._new_nodes: list[NodeProto] = []

    def copy_statistics(self, node: NodeProto) -> None:
        """In training mode the kernel overwrites its mean and variance inputs in place."""
        # Identity would alias its input; Concat allocates.
        node.input[3:] = [self._add_node("Concat", name, axis=0) for name in node.input[3:]]
        node.output[:] = [name or next(self._names) for name in node.output]

    def convert_to_unsigned(self, node: NodeProto) -> None:
        """Turn uint8 x int8 into uint8 x uint8, whose kernels do not add pairs in int16."""
        operands = _INTEGER_MATMULS[node.op_type]
        node.input.extend([""] * (operands[-1][1] + 1 - len(node.input)))
        signed = [operand for operand in operands if self._is_signed(node, operand)]
        is_mixed = len(signed) < len(operands) or node.op_type.startswith("DynamicQuantize")
        # These kernels take no int8 x uint8, and their output has the type of the first operand.
        has_kernel = not node.op_type.startswith("Q") or operands[0] not in signed
        if is_mixed and has_kernel and any(self._may_saturate(node.input[i]) for i, _ in signed):
            for index in itertools.chain(*signed):
                node.input[index] = self._add_sign_offset(node.input[index])

    def insert_new_nodes(self) -> None:
        """Insert each new node just before the first node that reads its result."""
        pending = {node.output[0]: node for node in self._new_nodes}
        index = 0
        while pending:
            name = next((name for name in self._graph.node[index].input if name in pending), None)
            if name:
                self._graph.node.insert(index, pending.pop(name))
            else:
                index += 1

    def remove_unused_constants(self) -> None:
        """A session keeps its serialized model, which would hold each converted weight twice."""
        graph = self._graph
        used = {value.name for value in (*graph.input, *graph.output)}
        used.update(*map(reads_of, graph.node))
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].name not in used:
                del graph.initializer[index]

    def _is_signed(self, node: NodeProto, operand: _Operand) -> bool:
        names = [node.input[index] for index in operand]
        element_type = max(get_element_type(self._types, name) for name in names)
        if not element_type:
            raise UnknownTypeError(f"the element type of {names[0]!r} is unknown")
        return element_type == TensorProto.INT8

    def _may_saturate(self, name: str) -> bool:
        if name not in self._constants:
            return True
        weights = numpy_helper.to_array(self._constants[name])
        return bool(max(-int(weights.min(initial=0)), weights.max(initial=0)) > _MAX_SAFE_WEIGHT)

    def _add_sign_offset(self, name: str) -> str:
        """Return the name of `name + 128` as uint8. An omitted zero point counts as 0."""
        if not name:
            return self._add_constant(np.array(_SIGN_OFFSET, np.uint8))
        if name in self._constants:
            signed = numpy_helper.to_array(self._constants[name])
            return self._add_constant(np.asarray(signed.view(np.uint8) ^ _SIGN_OFFSET))
        widened = self._add_node("Cast", name, to=TensorProto.INT32)
        offset = self._add_constant(np.array(_SIGN_OFFSET, np.int32))
        return self._add_node("Cast", self._add_node("Add", widened, offset), to=TensorProto.UINT8)

    def _add_constant(self, array: np.ndarray) -> str:
        return self._add_node("Constant", value=numpy_helper.from_array(array))

    def _add_node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        output = next(self._names)
        self._new_nodes.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output
