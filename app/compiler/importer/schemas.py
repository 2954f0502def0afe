"""What ONNX's schemas say of an operator: defaults, definitions, and which nodes are valid."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import onnx
import onnx.shape_inference
from onnx import AttributeProto, NodeProto, TensorProto, helper

from app.compiler.builder import UnsupportedError
from app.compiler.dtypes import FLOAT32, HALVES, DType
from app.compiler.graph import Node

type OpSchema = Any
"""`onnx.defs.OpSchema`, whose type stubs lack the methods for function bodies."""

INVALID_MODEL = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError)
"""What the checker and shape inference raise."""

_OPTION = onnx.defs.OpSchema.FormalParameterOption


@cache
def schema_of(op_type: str, domain: str, opset: int) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None


@cache
def defaults(op_type: str, opset: int) -> dict[str, AttributeProto]:
    schema = schema_of(op_type, "", opset)
    assert schema is not None
    values = {name: entry.default_value for name, entry in schema.attributes.items()}
    return {name: value for name, value in values.items() if value.type}


def violation(schema: OpSchema, node: NodeProto, inputs: Sequence[Node | None]) -> str | None:
    """The first way in which the node departs from its schema."""
    for what, count, low, high in (
        ("inputs", len(inputs), schema.min_input, schema.max_input),
        ("outputs", len(node.output), schema.min_output, schema.max_output),
    ):
        if not low <= count <= high:
            limit = f"at least {low}" if count < low else f"at most {high}"
            return f"the number of its {what} is {count}, and must be {limit}"
    given = {attribute.name: attribute.type for attribute in node.attribute}
    for name, entry in schema.attributes.items():
        if entry.required and name not in given:
            return f"the attribute {name!r} is missing"
        if name in given and given[name] != entry.type.value:
            found = AttributeProto.AttributeType.Name(given[name])
            return f"the attribute {name!r} must be {entry.type.name}, but is {found}"
    return _type_violation(schema, inputs)


def _type_violation(schema: OpSchema, inputs: Sequence[Node | None]) -> str | None:
    """A 16-bit float may stand for a float32: exporters use them before an opset lists them."""
    formals, bound = schema.inputs, dict[str, DType]()
    for position, x in enumerate(inputs):
        formal = formals[min(position, len(formals) - 1)]
        if x is None:
            if formal.option != _OPTION.Optional:
                return f"its input {formal.name!r} is missing"
            continue
        types = (x.dtype, FLOAT32) if x.dtype in HALVES else (x.dtype,)
        if formal.types.isdisjoint(map(spell_tensor_type, types)):
            return f"its input {formal.name!r} cannot be {x.dtype.name}"
        if formal.is_homogeneous and bound.setdefault(formal.type_str, x.dtype) != x.dtype:
            return f"its inputs must have one type, not {bound[formal.type_str]} and {x.dtype}"
    return None


@cache
def spell_tensor_type(dtype: DType) -> str:
    """As schemas do, such as `tensor(float)`."""
    return f"tensor({TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(dtype)).lower()})"


def inference_error(schema: OpSchema, node: NodeProto, inputs: Sequence[Node | None]) -> str | None:
    """What ONNX's own shape inference has against the node."""
    types = {name: _type(x) for name, x in zip(node.input, inputs, strict=True) if name}
    try:
        onnx.shape_inference.infer_node_outputs(schema, node, types)
    except INVALID_MODEL as error:
        return str(error).rpartition("] ")[2].rstrip(".")
    return None


def _type(x: Node | None) -> onnx.TypeProto:
    if x is None:
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else None for size in x.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), shape)


def has_definition(schema: OpSchema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def definition(
    schema: OpSchema, node: NodeProto, inputs: Sequence[Node | None], opset: int
) -> onnx.FunctionProto:
    """The newest definition that the opset allows, or else the oldest."""
    dependent = schema.has_context_dependent_function
    versions = (
        schema.context_dependent_function_opset_versions
        if dependent
        else schema.function_opset_versions
    )
    version = max((v for v in versions if v <= opset), default=min(versions))
    if not dependent:
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
    try:
        body = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), [_type(x).SerializeToString() for x in inputs]
        )
    except (RuntimeError, ValueError, onnx.shape_inference.InferenceError) as error:
        raise UnsupportedError(f"its definition does not cover these inputs ({error})") from error
    function = onnx.FunctionProto.FromString(body)
    if not function.node:
        raise UnsupportedError("its definition does not cover these inputs")
    return function
