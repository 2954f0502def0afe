"""Imports one ONNX node: by its importer, or else by the function that defines its operator."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from onnx import AttributeProto, NodeProto, helper

from app.compiler.builder import Builder, UnsupportedError
from app.compiler.dtypes import FLOAT32, HALVES, NATIVE, is_float
from app.compiler.folding import LARGEST_NEW_CONSTANT, constant_of, sizes_of
from app.compiler.graph import Node
from app.compiler.guards import equal
from app.compiler.importer import operators  # noqa: F401 - importing it fills the table
from app.compiler.importer.halves.builder import get_rounded
from app.compiler.importer.model import Model, domain_of
from app.compiler.importer.ports import ComputedValueError, Ports
from app.compiler.importer.registry import (
    EXTENSIONS,
    INPUT_CHECKS,
    NEWEST_OPSET,
    OPERATORS,
    Call,
    InvalidNodeError,
    Operator,
)
from app.compiler.importer.schemas import (
    OpSchema,
    defaults,
    definition,
    has_definition,
    inference_error,
    schema_of,
    violation,
)
from app.compiler.primitives.sources import Constant, Input
from app.errors import ModelError

_UNUSUAL = (ValueError, LookupError, TypeError, ArithmeticError)


def may_be_native(node: NodeProto, opset: int) -> bool:
    """False if the node goes to the host engine whatever its inputs are."""
    schema = schema_of(node.op_type, "", opset) if domain_of(node) == "" else None
    if schema is None:
        return (domain_of(node), node.op_type) in EXTENSIONS
    return node.op_type in OPERATORS or node.op_type == "If" or has_definition(schema)


class NodeImporter:
    def __init__(self, model: Model, builder: Builder, ports: Ports) -> None:
        self._model, self._builder, self._ports = model, builder, ports

    def convert(self, node: NodeProto, inputs: Sequence[Node | None], opset: int) -> list[Node]:
        """The node's outputs. Raises UnsupportedError if the host engine must compute them."""
        schema = _native_schema(node, inputs, opset)
        if schema is None:
            return self._extension(node, inputs, opset)
        if problem := violation(schema, node, inputs):
            raise ModelError(f"{self._builder.sizes.node} is not valid: {problem}.")
        outputs = self._convert(schema, node, inputs, opset)
        return [get_rounded(y) if _must_round(node, y) else y for y in outputs]

    def _extension(self, node: NodeProto, inputs: Sequence[Node | None], opset: int) -> list[Node]:
        entry = EXTENSIONS[domain_of(node), node.op_type]
        values = {item.name: self._attribute(item) for item in node.attribute}
        for name, value in values.items():
            if type(value) is not type(entry.defaults.get(name)) or value is None:
                raise UnsupportedError(f"native code does not know its attribute {name!r}")
        try:
            return self._build(entry.operator, node, inputs, {**entry.defaults, **values}, opset)
        except _UNUSUAL as error:
            raise _unusual(error) from error

    def _convert(
        self, schema: OpSchema, node: NodeProto, inputs: Sequence[Node | None], opset: int
    ) -> list[Node]:
        if unknown := {entry.name for entry in node.attribute} - schema.attributes.keys():
            raise UnsupportedError(f"opset {opset} defines no attribute {min(unknown)!r}")
        attributes = defaults(node.op_type, opset) | {item.name: item for item in node.attribute}
        entry = OPERATORS.get(node.op_type)
        if entry is None:
            if check := INPUT_CHECKS.get(node.op_type):
                values = {name: self._attribute(item) for name, item in attributes.items()}
                checked = check(
                    self._builder, Call(node.op_type, opset, inputs, values, (), self._ports)
                )
                inputs = [checked.get(position, x) for position, x in enumerate(inputs)]
            return self._expand(schema, node, inputs, attributes, opset)
        if opset < entry.since or schema.since_version > NEWEST_OPSET:
            raise UnsupportedError(f"no native engine has {node.op_type} of opset {opset}")
        values = {name: self._attribute(item) for name, item in attributes.items()}
        try:
            return self._build(entry, node, inputs, values, opset)
        except InvalidNodeError as error:
            raise ModelError(f"{self._builder.sizes.node} is not valid: {error}.") from error
        except _UNUSUAL as error:
            if problem := inference_error(schema, node, inputs):
                raise self._builder.sizes.error(problem) from error
            raise _unusual(error) from error

    def _build(
        self,
        entry: Operator,
        node: NodeProto,
        inputs: Sequence[Node | None],
        attributes: Mapping[str, Any],
        opset: int,
    ) -> list[Node]:
        builder = self._builder
        first = next((x.dtype for x in inputs if x and is_float(x.dtype)), FLOAT32)
        if entry.computes:
            inputs = [builder.cast(x, FLOAT32) if x and x.dtype in HALVES else x for x in inputs]
        wanted = [bool(name) for name in node.output]
        call = Call(node.op_type, opset, inputs, attributes, wanted, self._ports)
        result = entry.build(builder, call)
        outputs = [result] if isinstance(result, Node) else list(result)
        if any(wanted[len(outputs) :]):
            raise UnsupportedError(f"native code does not give its output {len(outputs)}")
        if entry.computes and first in HALVES:
            return [builder.cast(y, first) if y.dtype == FLOAT32 else y for y in outputs]
        return outputs

    def _expand(
        self,
        schema: OpSchema,
        node: NodeProto,
        inputs: Sequence[Node | None],
        attributes: Mapping[str, AttributeProto],
        opset: int,
    ) -> list[Node]:
        function = definition(schema, node, inputs, opset)
        opset = next((entry.version for entry in function.opset_import if not entry.domain), opset)
        values = dict(zip(function.input, inputs, strict=False))
        try:
            self._run(function.node, values, attributes, opset)
        except ComputedValueError:
            if all(x is None or _is_known(x) for x in inputs):  # a new slice would not help
                raise UnsupportedError("a shape inside it depends on a computed value") from None
            raise
        # An output that the node skips is never read, so any tensor can hold its place.
        outputs = [values.get(name) for name in function.output[: len(node.output)]]
        if any(name and y is None for name, y in zip(node.output, outputs, strict=False)):
            raise UnsupportedError("its definition does not give every output")
        return [y or self._builder.scalar(0, FLOAT32) for y in outputs]

    def _run(
        self,
        steps: Iterable[NodeProto],
        values: dict[str, Node | None],
        attributes: Mapping[str, AttributeProto],
        opset: int,
    ) -> None:
        """Add the results of a definition's steps to `values`."""
        for step in steps:
            bound, inputs = _bound(step, attributes), [values.get(name) for name in step.input]
            results: Sequence[Node | None]
            if step.op_type == "If" and inputs[0] is not None:
                is_false = self._builder.sizes.guard(equal(self._ports.sizes(inputs[0]).item(), 0))
                branch = helper.get_node_attr_value(
                    step, "else_branch" if is_false else "then_branch"
                )
                self._run(branch.node, values, attributes, opset)
                results = [values[output.name] for output in branch.output]
            else:
                results = self._convert(_native_schema(bound, inputs, opset), bound, inputs, opset)
            values.update(pair for pair in zip(step.output, results, strict=False) if pair[0])

    def _attribute(self, attribute: AttributeProto) -> Any:
        value = helper.get_attribute_value(attribute)
        match attribute.type:
            case AttributeProto.STRING:
                return value.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [text.decode(errors="replace") for text in value]
            case AttributeProto.TENSOR | AttributeProto.SPARSE_TENSOR:
                return self._model.tensor(value)
        return value


def _must_round(node: NodeProto, output: Node) -> bool:
    """Whether a 16-bit output of a model's node drops its float32 form.

    A Cast asks for that. Dequantised weights would otherwise take twice their declared memory.
    """
    is_weight = isinstance(output.primitive, Constant) and (
        output.primitive.array.size > LARGEST_NEW_CONSTANT
    )
    return node.op_type in ("Cast", "CastLike") or (
        node.op_type == "DequantizeLinear" and is_weight
    )


def _unusual(error: Exception) -> UnsupportedError:
    """The host engine knows the rules in full, and words the error if there is one."""
    return UnsupportedError(f"its inputs or attributes are unusual ({error!r})")


def _native_schema(node: NodeProto, inputs: Sequence[Node | None], opset: int) -> OpSchema:
    """None for an extension."""
    if not may_be_native(node, opset) or node.op_type == "If":
        raise UnsupportedError(f"no native engine has {node.op_type}")
    for given in inputs:
        if given is not None and given.dtype.name not in NATIVE:
            raise UnsupportedError(f"native code has no {given.dtype.name}")
    return None if domain_of(node) else schema_of(node.op_type, "", opset)


def _bound(step: NodeProto, attributes: Mapping[str, AttributeProto]) -> NodeProto:
    """A step of a definition, with the attributes that it refers to filled in."""
    bound = NodeProto(
        op_type=step.op_type, domain=step.domain, input=step.input, output=step.output
    )
    for item in step.attribute:
        if given := attributes.get(item.ref_attr_name) if item.ref_attr_name else item:
            bound.attribute.append(given)
            bound.attribute[-1].name = item.name
    return bound


def _is_known(x: Node) -> bool:
    """Whether the value is there when its slice starts."""
    empty_or_given = 0 in x.shape or isinstance(x.primitive, Input)
    return empty_or_given or constant_of(x) is not None or sizes_of(x) is not None
