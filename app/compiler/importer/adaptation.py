"""Edits a model as its options ask, before it is imported: variables and image inputs.

New nodes go at the end of the file's list, so the ids of the model's own stay as they are.
"""

from collections.abc import Callable, Mapping, MutableSequence, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import onnx
from onnx import GraphProto, TensorProto, helper

from app.compiler import images
from app.compiler.builder import Builder
from app.compiler.dtypes import is_float
from app.compiler.graph import Node
from app.compiler.importer import preprocessing
from app.compiler.importer.model import Model, rename_in_nodes
from app.compiler.importer.ports import Ports
from app.compiler.options import BoundTensor, CompileOptions
from app.compiler.signature import TensorSpec
from app.compiler.source import ModelFiles, numpy_dtype, read_model, read_spec
from app.errors import OptionError

Added = Callable[[Builder, Ports, Sequence[Node]], Node]
"""Imports a node that the model did not come with."""

_DOMAIN = "graphkiln"


@dataclass(frozen=True)
class Subject:
    """What is being compiled."""

    model: Model
    options: CompileOptions
    added: Mapping[str, Added]
    """By the name of the node's output."""


def adapt(files: ModelFiles, options: CompileOptions, values: Mapping[str, str]) -> Subject:
    """`values` has the path of each folded variable's bytes, by their hash."""
    proto = read_model(files)
    editor = _Editor(proto.graph)
    for name, bound in options.variables.items():
        editor.bind(name, bound)
    for name, image in options.image_inputs.items():
        editor.preprocess(name, image)
    if editor.added:
        proto.opset_import.append(helper.make_opsetid(_DOMAIN, 1))
    model = Model(replace(files, external={**files.external, **values}), proto)
    return Subject(model, options, editor.added)


class _Editor:
    def __init__(self, graph: GraphProto) -> None:
        self._graph = graph
        self.added: dict[str, Added] = {}

    def bind(self, name: str, bound: BoundTensor) -> None:
        """Make the tensor an input of the variable's type, or else a weight with its bytes."""
        graph, subject = self._graph, f"The variable {bound.variable!r}"
        if not bound.dtype:
            raise OptionError(
                f"{subject}, which {name!r} is bound to, does not exist. PUT it in the session.",
                "variable_not_found",
            )
        original = self._spec(name, f"read_variables names {name!r}")
        shape = original.shape if bound.shape is None else bound.shape
        if original.dtype != bound.dtype:
            if "(" in original.dtype or not all(
                is_float(numpy_dtype(dtype)) for dtype in (original.dtype, bound.dtype)
            ):
                raise OptionError(
                    f"{subject} is {bound.dtype}, but {name!r} takes {original.dtype}.",
                    "variable_mismatch",
                )
            dtype = numpy_dtype(original.dtype)
            converted = self._divert(replace(original, shape=None), "converted")
            self._add("Cast", converted, [name], lambda b, _, given: b.cast(given[0], dtype))
        declared = _declaration(TensorSpec(name, bound.dtype, shape))
        _remove(graph.initializer, name)
        if bound.value is None:
            self._declare_input(declared)
            return
        _remove(graph.input, name)
        weight = graph.initializer.add(name=name, data_type=declared.type.tensor_type.elem_type)
        weight.dims.extend(size or 0 for size in bound.shape or ())
        weight.data_location = TensorProto.EXTERNAL
        weight.external_data.add(key="location", value=bound.value)

    def preprocess(self, name: str, image: images.ImageInput) -> None:
        original = self._spec(name, f"image_inputs names {name!r}")
        result = self._divert(original, "preprocessed")
        for spec in images.source_specs(image, original):
            self._declare_input(_declaration(spec))
        last = f"{name}.{image.format}"
        self._add(
            "Unpack", last, [name], lambda b, _, x: preprocessing.unpack(b, x[0], image.format)
        )
        for label, step in image.named_steps(name):
            dynamic = images.parameters_of(step) if image.mode == "dynamic" else ()
            inputs = [last, *(f"{label}.{field}" for field in dynamic)]
            self._add(type(step).__name__, label, inputs, partial(_image_step, step))
            last = label
        layout = images.layout_of(image, original)
        self._add(
            "Arrange",
            result,
            [last],
            lambda b, _, x: preprocessing.as_model_input(b, x[0], original, layout),
        )

    def _spec(self, name: str, subject: str) -> TensorSpec:
        for weight in self._graph.initializer:
            if weight.name == name:
                return read_spec(helper.make_tensor_value_info(name, weight.data_type, weight.dims))
        for value in self._graph.input:
            if value.name == name:
                return read_spec(value)
        raise OptionError(f"{subject}, which is neither an input nor an initializer of the model.")

    def _divert(self, original: TensorSpec, suffix: str) -> str:
        """Make the nodes that read a tensor read a new one, whose name this returns."""
        graph, new = self._graph, f"{original.name}.{suffix}"
        if any(value.name == original.name for value in graph.output):
            raise OptionError(f"{original.name!r} cannot be {suffix}: it is also an output.")
        _remove(graph.value_info, original.name)
        rename_in_nodes(graph, {original.name: new})
        graph.value_info.append(_declaration(replace(original, name=new)))
        return new

    def _declare_input(self, declared: onnx.ValueInfoProto) -> None:
        found = [value for value in self._graph.input if value.name == declared.name]
        (found[0] if found else self._graph.input.add()).CopyFrom(declared)

    def _add(self, op_type: str, output: str, inputs: Sequence[str], build: Added) -> None:
        self._graph.node.append(helper.make_node(op_type, inputs, [output], output, domain=_DOMAIN))
        self.added[output] = build


def _image_step(step: images.Step, b: Builder, ports: Ports, inputs: Sequence[Node]) -> Node:
    stated = images.parameters_of(step)
    values = inputs[1:] or [b.constant(value) for value in stated.values()]
    return preprocessing.apply_step(
        b, ports, step, inputs[0], dict(zip(stated, values, strict=True))
    )


def _declaration(spec: TensorSpec) -> onnx.ValueInfoProto:
    element = helper.np_dtype_to_tensor_dtype(numpy_dtype(spec.dtype))
    return helper.make_tensor_value_info(spec.name, element, spec.shape)


def _remove(entries: MutableSequence[Any], name: str) -> None:
    for position in reversed([n for n, entry in enumerate(entries) if entry.name == name]):
        del entries[position]
