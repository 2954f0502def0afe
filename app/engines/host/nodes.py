"""One node with the types of its operands, and its variants with wider types or other opsets."""

from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import onnx
from onnx import AttributeProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from app.compiler.dtypes import Array, DType
from app.compiler.importer.model import reads_of
from app.compiler.importer.schemas import INVALID_MODEL, OpSchema, schema_of, spell_tensor_type
from app.compiler.source import subgraphs
from app.engines.host.models import (
    Types,
    collect_types,
    get_dtype,
    get_element_type,
    lower_opset,
    make_tensor_type,
    parse_tensor_type,
)
from app.errors import ModelError

_TYPE_ATTRIBUTES = ("dtype", "output_datatype")

_TYPE_ONLY_REVISIONS = {
    ("DequantizeLinear", 28),
    ("GatherND", 29),
    ("GlobalLpPool", 22),
    ("MaxRoiPool", 22),
    ("Multinomial", 22),
    ("QuantizeLinear", 28),
    ("RandomNormal", 22),
    ("RandomNormalLike", 22),
    ("RandomUniform", 22),
    ("RandomUniformLike", 22),
    ("RoiAlign", 22),
    ("ScatterElements", 29),
    ("ScatterND", 29),
    ("Unique", 28),
}
"""Versions for which ONNX Runtime has no kernel, and that mean what the one before does.

The scatters also gained `reduction="mean"`, which never goes to ONNX Runtime.
"""


@dataclass(frozen=True)
class TypedNode:
    proto: NodeProto
    opsets: Mapping[str, int]
    types: Types
    """Of all that it reads, also from inside its subgraphs."""
    constants: Mapping[str, Array]
    """Those of its operands that are initializers, with their original types."""

    def __str__(self) -> str:
        return f"{self.proto.op_type} node {self.proto.name!r}"

    @cached_property
    def schema(self) -> OpSchema | None:
        """None for an extension of ONNX Runtime."""
        proto = self.proto
        return schema_of(proto.op_type, proto.domain, self.opsets.get(proto.domain, 1))

    def get_formal_input(self, index: int) -> Any:
        assert self.schema is not None
        return self.schema.inputs[min(index, len(self.schema.inputs) - 1)]

    def validate(self, checks_types: bool) -> None:
        """Raise ModelError if the node violates its schema, or ONNX's domain lacks it."""
        if any(subgraphs(self.proto)):  # the checker cannot see the values that they capture
            return
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, dict(self.opsets)
        try:
            onnx.checker.check_node(self.proto, context)
            if checks_types:
                model = self.make_model(embeds_constants=False)
                onnx.shape_inference.infer_shapes(model, check_type=True)
        except INVALID_MODEL as error:
            raise ModelError(f"{self} is not valid: {error}") from error

    def make_unsupported_error(self, reason: str) -> ModelError:
        detail = f"No engine can run {self} of domain {self.proto.domain!r}: {reason}"
        return ModelError(detail, "unsupported_operator")

    def read_attributes(self) -> dict[str, Any]:
        """With the schema's defaults, strings decoded and tensors as arrays."""
        assert self.schema is not None
        defaults = (entry.default_value for entry in self.schema.attributes.values())
        attributes = (*(default for default in defaults if default.type), *self.proto.attribute)
        return {attribute.name: _decode_attribute(attribute) for attribute in attributes}

    def make_model(self, embeds_constants: bool = True) -> ModelProto:
        """A model of this node alone, at the oldest opset that keeps its meaning."""
        constants = self.constants if embeds_constants else {}
        graph = helper.make_graph(
            [self.proto],
            "host",
            [
                helper.make_value_info(name, self.types[name])
                for name in dict.fromkeys(reads_of(self.proto))
                if name not in constants
            ],
            [onnx.ValueInfoProto(name=name) for name in self.proto.output if name],
            [
                numpy_helper.from_array(array.astype(get_dtype(self.types, name), copy=False), name)
                for name, array in constants.items()
            ],
        )
        opsets = [helper.make_opsetid(domain, version) for domain, version in self.opsets.items()]
        model = helper.make_model(graph, opset_imports=opsets)
        lower_opset(model)
        return model

    def infer_output_dtypes(self) -> dict[str, DType]:
        """Of the outputs that are tensors, as far as the schema or ONNX's inference tells."""
        try:
            model = onnx.shape_inference.infer_shapes(self.make_model(embeds_constants=False))
        except INVALID_MODEL:
            return {}
        types = collect_types(model.graph)
        names = (name for name in self.proto.output if get_element_type(types, name))
        return self._derive_output_dtypes() | {name: get_dtype(types, name) for name in names}

    def _derive_output_dtypes(self) -> dict[str, DType]:
        """From the type constraints alone: some operators of `ai.onnx.ml` have no inference."""
        if self.schema is None:
            return {}
        bound = {
            formal.type_str: get_dtype(self.types, name)
            for formal, name in zip(self.schema.inputs, self.proto.input, strict=False)
            if formal.is_homogeneous and get_element_type(self.types, name)
        }
        dtypes = {
            name: bound.get(formal.type_str, parse_tensor_type(formal.type_str))
            for formal, name in zip(self.schema.outputs, self.proto.output, strict=False)
        }
        return {name: dtype for name, dtype in dtypes.items() if name and dtype is not None}

    def convert_types(self, convert: Callable[[DType], DType]) -> Self:
        """Map the dtype of each attribute, and of each input whose schema allows the result."""
        converted, blocked = {}, set()
        for index, name in enumerate(self.proto.input):
            if get_element_type(self.types, name):
                dtype = convert(get_dtype(self.types, name))
                converted[name] = make_tensor_type(helper.np_dtype_to_tensor_dtype(dtype))
                if (
                    self.schema
                    and spell_tensor_type(dtype) not in self.get_formal_input(index).types
                ):
                    blocked.add(name)
        proto = deepcopy(self.proto)
        for attribute in proto.attribute:
            if attribute.name in _TYPE_ATTRIBUTES and attribute.i > TensorProto.UNDEFINED:
                dtype = convert(helper.tensor_dtype_to_np_dtype(attribute.i))
                attribute.i = helper.np_dtype_to_tensor_dtype(dtype)
            elif attribute.type == AttributeProto.TENSOR:
                array = numpy_helper.to_array(attribute.t)
                attribute.t.CopyFrom(numpy_helper.from_array(array.astype(convert(array.dtype))))
        allowed = {name: value for name, value in converted.items() if name not in blocked}
        return replace(self, proto=proto, types={**self.types, **allowed})

    def iterate_versions(self) -> Iterator[Self]:
        """This node, and then its equivalent at an opset for which there are more kernels."""
        yield self
        version = self.schema.since_version if self.schema else 0
        if (self.proto.op_type, version) in _TYPE_ONLY_REVISIONS:
            yield replace(self, opsets={**self.opsets, "": version - 1})
        elif (self.proto.op_type, version) == ("GridSample", 16):
            proto = deepcopy(self.proto)
            for attribute in proto.attribute:  # version 20 renamed "bilinear" and "bicubic"
                if attribute.name == "mode":
                    attribute.s = attribute.s.removeprefix(b"bi")
            yield replace(self, proto=proto, opsets={**self.opsets, "": 20})


def _decode_attribute(attribute: AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    match attribute.type:
        case AttributeProto.STRING:
            return value.decode()
        case AttributeProto.STRINGS:
            return [text.decode() for text in value]
        case AttributeProto.TENSOR:
            return numpy_helper.to_array(value)
    return value
