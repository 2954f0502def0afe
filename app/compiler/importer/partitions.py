"""Host partitions: the nodes of a slice that no native engine claims, as a model of their own."""

import re
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from app.compiler.dtypes import Array
from app.compiler.importer.halves.boundaries import get_declared_name
from app.compiler.importer.model import Model, SourceNode, domain_of
from app.compiler.importer.schemas import INVALID_MODEL
from app.compiler.signature import TensorSpec
from app.compiler.slices import Port
from app.compiler.source import external_tensors, numpy_dtype, read_spec, subgraphs
from app.errors import ModelError

_RANDOM = re.compile("Random.*|Bernoulli|Multinomial|Dropout")


@dataclass(frozen=True)
class HostPartition:
    model: onnx.ModelProto
    inputs: tuple[str, ...]
    outputs: tuple[Port, ...]


def is_foldable(node: NodeProto) -> bool:
    """Whether the node is sure to end, and to give the same result on every run."""
    return not _RANDOM.fullmatch(node.op_type) and not any(subgraphs(node))


def make_partition(
    source: Model,
    nodes: Sequence[SourceNode],
    inputs: Sequence[Port],
    constants: Mapping[str, Array],
    outputs: Sequence[str],
) -> HostPartition:
    graph = helper.make_graph(
        [node.proto for node in nodes],
        "host",
        [helper.make_value_info(port.name, _type(port.dtype, port)) for port in inputs],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [numpy_helper.from_array(np.asarray(a, order="C"), name) for name, a in constants.items()],
    )
    for proto, node in zip(graph.node, nodes, strict=True):
        proto.name, proto.domain = node.name, domain_of(proto)
    opsets = [helper.make_opsetid(domain, version) for domain, version in source.opsets.items()]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=source.proto.ir_version)
    for tensor in external_tensors(model):
        tensor.CopyFrom(numpy_helper.from_array(source.tensor(tensor), tensor.name))
    try:
        model = onnx.shape_inference.infer_shapes(model)
    except INVALID_MODEL as error:
        raise ModelError(f"The model is not valid: {error}") from error
    known = {size for port in inputs for size in port.shape or ()}
    ports = tuple(expected(v, _find_declaration(source, v.name), known) for v in model.graph.output)
    # The sizes held for one variant only, and the runtime has checked them by then.
    del model.graph.value_info[:]
    for value in model.graph.input:
        if value.type.tensor_type.elem_type == TensorProto.STRING:
            # The rank decides whether ONNX Runtime may run a Gather of strings.
            for dimension in value.type.tensor_type.shape.dim:
                dimension.Clear()
        else:
            _clear_shape(value)
    for value in model.graph.output:
        _clear_shape(value)
    return HostPartition(model, tuple(port.name for port in inputs), ports)


def _clear_shape(value: onnx.ValueInfoProto) -> None:
    if (inner := _innermost(value.type)).HasField("tensor_type"):
        inner.tensor_type.ClearField("shape")


def _find_declaration(source: Model, name: str) -> onnx.ValueInfoProto | None:
    """The float32 form of a 16-bit tensor has that tensor's declared shape."""
    declared = source.declared.get(get_declared_name(name))
    if declared is None or declared.name == name:
        return declared
    widened = helper.make_value_info(name, declared.type)
    widened.type.tensor_type.elem_type = TensorProto.FLOAT
    return widened


def expected(
    inferred: onnx.ValueInfoProto,
    declared: onnx.ValueInfoProto | None = None,
    known: Set[object] = frozenset(),
) -> Port:
    """What is expected of a value. Made-up names of sizes could clash, so they are dropped."""
    specs = [_spec(v) for v in (inferred, declared) if v and _has_type(v.type)]
    if not specs:
        return Port(inferred.name, "", None)
    if not _has_type(inferred.type) and declared:
        inferred.type.CopyFrom(declared.type)
    shape = specs[0].shape
    if shape is None:
        rank = specs[-1].shape
        return Port(inferred.name, specs[0].dtype, None if rank is None else (None,) * len(rank))
    kept = tuple(size if isinstance(size, int) or size in known else None for size in shape)
    return Port(inferred.name, specs[0].dtype, kept)


def _spec(value: onnx.ValueInfoProto) -> TensorSpec:
    """A sequence or an optional has the rank of its tensors."""
    spec, tensor = read_spec(value), _innermost(value.type).tensor_type
    if spec.shape is None and tensor.HasField("shape"):
        return replace(spec, shape=(None,) * len(tensor.shape.dim))
    return spec


def _innermost(kind: onnx.TypeProto) -> onnx.TypeProto:
    while (which := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        kind = getattr(kind, which).elem_type
    return kind


def _has_type(kind: onnx.TypeProto) -> bool:
    kind = _innermost(kind)
    which = kind.WhichOneof("value")
    return bool(kind.tensor_type.elem_type) if which == "tensor_type" else which is not None


def _type(name: str, port: Port | None = None) -> onnx.TypeProto:
    """The type that `TensorSpec.dtype` spells as `name`."""
    kind, _, inner = name.removesuffix(")").partition("(")
    match kind:
        case "":
            return onnx.TypeProto()
        case "seq":
            return helper.make_sequence_type_proto(_type(inner, port))
        case "optional":
            return helper.make_optional_type_proto(_type(inner, port))
        case "map":
            key, _, value = inner.partition(",")
            return helper.make_map_type_proto(_type(key).tensor_type.elem_type, _type(value))
    dtype = numpy_dtype(name)
    element = TensorProto.STRING if dtype.hasobject else helper.np_dtype_to_tensor_dtype(dtype)
    return helper.make_tensor_type_proto(element, port.shape if port else None)
