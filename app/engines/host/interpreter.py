"""Runs a graph node by node, when ONNX Runtime cannot run it as a whole."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TypeProto, helper, numpy_helper

from app.compiler.dtypes import FLOAT32, HALVES, Array, DType
from app.compiler.importer.model import reads_of
from app.compiler.importer.schemas import schema_of
from app.engines.host.dispatch import GraphOpener, Implementation, select_implementation
from app.engines.host.models import Types, collect_types, get_element_type, make_tensor_type
from app.engines.host.nodes import TypedNode
from app.engines.host.onnx_runtime import is_known_operator

_MAX_THREADED_NODES = 32
"""Each session has a thread pool of its own, so the nodes of a larger graph get one thread."""

type _TypeKey = int | tuple[int] | None
"""The element type of a tensor, or in a tuple that of a sequence's tensors."""


class Interpreter:
    """A function from values by name to the graph's outputs. Threads may share it.

    A 16-bit float that one node computes reaches the next in float32, as in ONNX Runtime.
    Raises ModelError for a node that cannot run, as far as the types are known before a run.
    """

    def __init__(
        self, graph: GraphProto, opsets: Mapping[str, int], outer_types: Types, threads: int
    ) -> None:
        self._initializers = {t.name: numpy_helper.to_array(t) for t in graph.initializer}
        for array in self._initializers.values():
            array.flags.writeable = False
        self._inputs = [value.name for value in graph.input]
        self._outputs = [value.name for value in graph.output]
        constants = {n: array for n, array in self._initializers.items() if n not in self._inputs}
        sparse_constants = [
            helper.make_node("Constant", [], [tensor.values.name], sparse_value=tensor)
            for tensor in graph.sparse_initializer
        ]
        nodes = [*sparse_constants, *graph.node]
        types = {**outer_types, **collect_types(graph)}
        threads = threads if len(nodes) <= _MAX_THREADED_NODES else 1

        def open_graph(inner: GraphProto, opsets: Mapping[str, int], types: Types) -> "Interpreter":
            return Interpreter(inner, opsets, types, threads)

        self._steps = [_Step(node, opsets, types, constants, threads, open_graph) for node in nodes]

    def __call__(self, scope: Mapping[str, Any]) -> dict[str, Any]:
        """`scope` has the graph's inputs, and the values that it captures."""
        values = {**scope, **self._initializers}
        values.update((name, scope[name]) for name in self._inputs if name in scope)
        unrounded: dict[str, Array] = {}
        for step in self._steps:
            step.run(values, unrounded)
        return {name: _detach_output(values[name]) for name in self._outputs}


class _Step:
    """One node, with an implementation for each combination of types that it has met."""

    def __init__(
        self,
        node: NodeProto,
        opsets: Mapping[str, int],
        types: Types,
        constants: Mapping[str, Array],
        threads: int,
        open_graph: GraphOpener,
    ) -> None:
        self._operands = list(dict.fromkeys(reads_of(node)))
        self._node = TypedNode(
            node,
            opsets,
            {name: types[name] for name in self._operands if name in types},
            {name: constants[name] for name in self._operands if name in constants},
        )
        self._threads, self._open_graph = threads, open_graph
        self._containers = {name for name in self._node.types if not get_element_type(types, name)}
        """The operands that are known not to be tensors."""
        self._implementations: dict[tuple[_TypeKey, ...], Implementation] = {}
        if len(self._node.types) == len(self._operands):
            self._get_implementation(
                tuple(get_element_type(types, n) or None for n in self._operands)
            )
        elif not schema_of(node.op_type, node.domain, opsets.get(node.domain, 1)):
            self._check_extension()

    def run(self, values: dict[str, Any], unrounded: dict[str, Array]) -> None:
        """Add the results to `values`, and the float32 form of 16-bit ones to `unrounded`."""
        operands = {name: values[name] for name in self._operands}
        implementation = self._get_implementation(
            tuple(None if n in self._containers else _get_type_key(v) for n, v in operands.items())
        )
        try:
            with np.errstate(all="ignore"):
                for name, dtype in implementation.input_dtypes.items():
                    operands[name] = unrounded.get(name, operands[name]).astype(dtype, copy=False)
                values.update(implementation.runner(operands))
                for name, dtype in implementation.output_dtypes.items():
                    # A kernel may return a NumPy scalar, or a bare string.
                    result = np.asarray(values[name], object if dtype.hasobject else None)
                    if dtype in HALVES and result.dtype == FLOAT32:
                        unrounded[name] = result
                    values[name] = result.astype(dtype, copy=False)
        except Exception as error:
            raise ValueError(f"{self._node}: {error}") from error

    def _get_implementation(self, key: tuple[_TypeKey, ...]) -> Implementation:
        if key not in self._implementations:
            node = self._node
            types = {
                name: node.types[name] if name in self._containers else _make_type(type_key)
                for name, type_key in zip(self._operands, key, strict=True)
            }
            typed = TypedNode(node.proto, node.opsets, types, node.constants)
            selected = select_implementation(typed, self._threads, self._open_graph)
            self._implementations.setdefault(key, selected)
        return self._implementations[key]

    def _check_extension(self) -> None:
        proto = self._node.proto
        if not is_known_operator(proto.domain, proto.op_type):
            self._node.validate(checks_types=False)
            raise self._node.make_unsupported_error("it is unknown.")


@cache
def _to_element_type(dtype: DType) -> int:
    return helper.np_dtype_to_tensor_dtype(dtype)


def _get_type_key(value: Any) -> _TypeKey:
    if isinstance(value, np.ndarray):
        return _to_element_type(value.dtype)
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        return (_to_element_type(value[0].dtype),)
    return None


def _make_type(key: _TypeKey) -> TypeProto:
    if isinstance(key, tuple):
        return helper.make_sequence_type_proto(make_tensor_type(*key))
    return TypeProto() if key is None else make_tensor_type(key)


def _detach_output(value: Any) -> Any:
    """Copy an output that is an initializer, which all runs share, or is not contiguous."""
    if isinstance(value, list):
        return list(map(_detach_output, value))
    if isinstance(value, np.ndarray):
        return np.require(value, requirements=["C", "W"])
    return value
