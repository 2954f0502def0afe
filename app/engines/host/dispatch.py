"""Selects the implementation of one node, for the types of its operands.

In order of preference: ONNX Runtime, if necessary with wider types or at an equivalent opset; a
NumPy kernel; `onnx.reference`, for audited operators; the function that defines the operator.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import GraphProto, helper

from app.compiler.dtypes import FLOAT16, FLOAT32, FLOAT64, INT32, INT64, DType
from app.compiler.importer.schemas import INVALID_MODEL, has_definition
from app.engines.host import indexing
from app.engines.host.control_flow import CONTROL_FLOW, Subgraph
from app.engines.host.kernels import CONTAINER_KERNELS, TENSOR_KERNELS
from app.engines.host.models import (
    Runner,
    Types,
    get_dtype,
    get_element_type,
    parse_tensor_type,
)
from app.engines.host.nodes import TypedNode
from app.engines.host.onnx_runtime import OrtSession, is_kernel_rejection
from app.engines.host.reference import is_audited, open_reference
from app.engines.host.support import find_unsupported_reason
from app.errors import ModelError

type GraphOpener = Callable[[GraphProto, Mapping[str, int], Types], Runner]
"""Takes a graph, its opsets and the types of the values around it."""

_TYPE_DEPENDENT_OPERATORS = (
    "BitCast",
    "CastLike",
    "DequantizeLinear",
    "QLinearMatMul",
    "QuantizeLinear",
    "SplitToSequence",
)
"""With wider inputs, these would give another result, or one that is not a single tensor."""

_FLOAT_COMPUTED_OPERATORS = ("BatchNormalization", "GridSample", "TreeEnsembleRegressor")
"""These take integers, or floats of mixed types, and may compute all of them in float64."""

_MIN_UNBATCHED_SCAN_OPSET = 9


@dataclass(frozen=True)
class Implementation:
    runner: Runner
    input_dtypes: Mapping[str, DType] = field(default_factory=dict)
    """The operands to convert before the call."""
    output_dtypes: Mapping[str, DType] = field(default_factory=dict)
    """What to convert the results to."""


def select_implementation(node: TypedNode, threads: int, open_graph: GraphOpener) -> Implementation:
    """Raises ModelError if the node is invalid, or nothing computes it correctly."""
    return _Selector(node, threads, open_graph).select()


class _Selector:
    def __init__(self, node: TypedNode, threads: int, open_graph: GraphOpener) -> None:
        self._node, self._threads, self._open_graph = node, threads, open_graph
        self._output_dtypes: dict[str, DType] = {}
        self._refusal = "it is not implemented for these types"
        self._is_rejected = False
        """Whether a kernel of ONNX Runtime takes the types, but not the attributes."""

    def select(self) -> Implementation:
        node, op_type = self._node, self._node.proto.op_type
        if node.schema and op_type in CONTAINER_KERNELS:
            node.validate(checks_types=False)
            return Implementation(self._bind_kernel(CONTAINER_KERNELS[op_type]))
        if node.schema and op_type in CONTROL_FLOW:
            return Implementation(self._open_control_flow())
        self._output_dtypes = self._find_output_dtypes()
        is_typed = all(name in self._output_dtypes for name in node.proto.output if name)
        can_widen = is_typed and op_type not in _TYPE_DEPENDENT_OPERATORS
        widened = node.convert_types(_widen_storage_dtype) if can_widen else node
        if selected := self._try_onnx_runtime(widened, node):
            return selected
        if node.schema is None:
            node.validate(checks_types=False)
            raise self._make_refusal()
        widened.validate(checks_types=True)
        if self._is_rejected:
            raise self._make_refusal()
        if can_widen and (selected := self._try_onnx_runtime(*_widen_further(widened))):
            return selected
        moves_data = op_type not in TENSOR_KERNELS and indexing.is_data_movement(node)
        if moves_data and (session := self._open_session(indexing.make_index_node(node))):
            return Implementation(indexing.wrap_index_runner(node, session))
        return self._adapt(widened, self._open_without_onnx_runtime(widened))

    def _find_output_dtypes(self) -> dict[str, DType]:
        node = self._node
        if node.schema:
            return node.infer_output_dtypes()
        if node.convert_types(_widen_storage_dtype).types == node.types:
            return {}
        session = self._open_session(replace(node, constants={}))
        types = session.output_types if session else {}
        dtypes = {name: parse_tensor_type(text) for name, text in types.items()}
        return {name: dtype for name, dtype in dtypes.items() if dtype is not None}

    def _try_onnx_runtime(self, *variants: TypedNode) -> Implementation | None:
        for index, variant in enumerate(variants):
            if all(variant.types != tried.types for tried in variants[:index]) and (
                session := self._open_session(variant)
            ):
                return self._adapt(variant, session)
        return None

    def _open_session(self, variant: TypedNode) -> OrtSession | None:
        output_dtypes = variant.infer_output_dtypes()
        for version in variant.iterate_versions():
            model = version.make_model()
            for value in model.graph.output:
                if value.name in output_dtypes:
                    element_type = helper.np_dtype_to_tensor_dtype(output_dtypes[value.name])
                    value.type.tensor_type.elem_type = element_type
            if reason := find_unsupported_reason(model):
                self._record_refusal(reason)
                continue
            try:
                return OrtSession(model.SerializeToString(), self._threads)
            except Exception as error:  # ONNX Runtime's errors share no other base class
                self._record_refusal(str(error), is_kernel_rejection(error))
        return None

    def _record_refusal(self, reason: str, is_rejected: bool = False) -> None:
        if not self._is_rejected:
            self._refusal, self._is_rejected = reason, is_rejected

    def _adapt(self, variant: TypedNode, runner: Runner) -> Implementation:
        """Convert between the node's types and those of `variant`, which `runner` implements."""
        embedded = variant.constants if isinstance(runner, OrtSession) else {}
        input_dtypes = {
            name: get_dtype(variant.types, name)
            for name in variant.types
            if name not in embedded
            and get_element_type(variant.types, name) != get_element_type(self._node.types, name)
        }
        return Implementation(runner, input_dtypes, self._output_dtypes)

    def _open_without_onnx_runtime(self, node: TypedNode) -> Runner:
        op_type = node.proto.op_type
        if op_type in TENSOR_KERNELS:
            return self._bind_kernel(TENSOR_KERNELS[op_type])
        model = node.make_model(embeds_constants=False)
        try:
            if node.schema and is_audited(node.proto, node.schema.since_version):
                return open_reference(model)
            if has_definition(node.schema):
                function = [(node.proto.domain, op_type)]
                model = onnx.inliner.inline_selected_functions(model, function, False, True)
        except (RuntimeError, TypeError, *INVALID_MODEL) as error:
            self._refusal = str(error)
            raise self._make_refusal() from error
        if any(step.op_type == op_type for step in model.graph.node):
            raise self._make_refusal()
        opsets = {entry.domain: entry.version for entry in model.opset_import}
        return self._open_graph(onnx.shape_inference.infer_shapes(model).graph, opsets, {})

    def _open_control_flow(self) -> Runner:
        node = self._node
        assert node.schema is not None
        session = self._open_session(node)
        is_scan = node.proto.op_type == "Scan"
        has_interpreter = not is_scan or node.schema.since_version >= _MIN_UNBATCHED_SCAN_OPSET
        if session and not (is_scan and has_interpreter):
            return session
        if not has_interpreter:
            raise self._make_refusal()
        attributes = node.read_attributes()
        for name, value in attributes.items():
            if isinstance(value, GraphProto):
                attributes[name] = Subgraph(value, self._open_graph(value, node.opsets, node.types))
        function = partial(CONTROL_FLOW[node.proto.op_type], **attributes)
        inputs, outputs = list(node.proto.input), list(node.proto.output)

        def run_node(values: Mapping[str, Any]) -> dict[str, Any]:
            # ONNX Runtime's Scan fails if it has zero iterations.
            if session and all(values[name].size for name in inputs):
                return session(values)
            operands = [values[name] if name else None for name in inputs]
            return _name_results(outputs, function(values, *operands))

        return run_node

    def _bind_kernel(self, kernel: Callable[..., Any]) -> Runner:
        function = partial(kernel, **self._node.read_attributes())
        inputs, outputs = list(self._node.proto.input), list(self._node.proto.output)

        def run_node(values: Mapping[str, Any]) -> dict[str, Any]:
            result = function(*(values[name] if name else None for name in inputs))
            return _name_results(outputs, result if isinstance(result, tuple) else [result])

        return run_node

    def _make_refusal(self) -> ModelError:
        return self._node.make_unsupported_error(self._refusal)


def _name_results(names: Sequence[str], results: Sequence[Any]) -> dict[str, Any]:
    return {name: results[index] for index, name in enumerate(names) if name}


def _widen_storage_dtype(dtype: DType) -> DType:
    """float16 and the types of `ml_dtypes` are for storage: they compute as 32-bit types."""
    if dtype != FLOAT16 and dtype.isbuiltin != 2:
        return dtype
    return INT32 if "int" in dtype.name else FLOAT32


def _widen_further(node: TypedNode) -> Iterator[TypedNode]:
    """Variants of `node` with wider types. Narrowing an integer result wraps as `node` would."""

    def widen_to(target: DType) -> TypedNode:
        return node.convert_types(lambda dtype: target if np.can_cast(dtype, target) else dtype)

    yield from map(widen_to, (INT32, INT64))
    if node.proto.op_type in _FLOAT_COMPUTED_OPERATORS:
        yield widen_to(FLOAT64)
    if node.proto.op_type.endswith("Regressor"):  # its coefficients and results are float32
        yield node.convert_types(lambda _: FLOAT32)
