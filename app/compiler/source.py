"""Reads a model's files: the ONNX message, its tensors and its signature."""

import hashlib
import json
import math
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath

import numpy as np
import onnx
import onnx.parser
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

from app.compiler.formats import describe_other_format
from app.compiler.opsets import normalize_opsets
from app.compiler.signature import Dimension, Signature, TensorSpec
from app.errors import LimitError, ModelError

_IR_VERSION_TAG = b"\x08"
_FIRST_IR_WITH_DEFAULTS = 4
"""Before it, every initializer had to be listed as an input, and is a constant all the same."""
_PACKED_BITS = {
    **dict.fromkeys(("int2", "uint2"), 2),
    **dict.fromkeys(("int4", "uint4", "float4_e2m1fn"), 4),
    **dict.fromkeys(("float6_e2m3fn", "float6_e3m2fn"), 6),
}

# A mapping holds a descriptor, so all tensors of one file share one.
_mapped: weakref.WeakValueDictionary[tuple[str, str, int], np.ndarray] = (
    weakref.WeakValueDictionary()
)


@dataclass(frozen=True)
class ModelFiles:
    """The path of a model, the path for each external location in it, and a hash of them all."""

    model: str
    external: dict[str, str]
    digest: str

    @classmethod
    def from_path(cls, path: Path) -> "ModelFiles":
        """A model on disk, with its external data beside it."""
        locations = external_locations(read_model(cls(str(path), {}, "")))
        found = {name: path.parent / name for name in locations if (path.parent / name).is_file()}
        digest = model_digest(_sha256(path), {name: _sha256(file) for name, file in found.items()})
        return cls(str(path), {name: str(file) for name, file in found.items()}, digest)


def model_digest(model: str, external: Mapping[str, str]) -> str:
    """One hash from the hashes of a model's file and of the file at each external location."""
    return hashlib.sha256(json.dumps([model, sorted(external.items())]).encode()).hexdigest()


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_model(files: ModelFiles) -> onnx.ModelProto:
    """Parse the binary format or the text syntax, leaving external data where it is.

    The operator set imports are normalised.
    """
    with Path(files.model).open("rb") as file:
        head = file.read(512)
        if mistake := describe_other_format(head):
            raise ModelError(mistake)
        file.seek(0)
        content = file.read()
    model = _parse_binary(content) or _parse_text(content)
    if not model.opset_import:
        raise ModelError(
            "The model names no opset. A binary file is probably cut off: upload it again. "
            'The text syntax starts with a header like <ir_version: 10, opset_import: ["" : 21]>.'
        )
    normalize_opsets(model, list(all_nodes(model)))
    return model


def _parse_binary(content: bytes) -> onnx.ModelProto | None:
    try:
        model = onnx.ModelProto.FromString(content)
        if model.HasField("graph"):
            return model
    except DecodeError as error:
        if content.startswith(_IR_VERSION_TAG) and "MaxDepth" in str(error):
            raise too_deep() from None
    if content.startswith(_IR_VERSION_TAG):
        raise ModelError(
            f"The file starts like an ONNX model but is cut off or damaged ({len(content):,} "
            "bytes came). Compare its size with the original's and upload it again."
        )
    return None


def _parse_text(content: bytes) -> onnx.ModelProto:
    try:
        return onnx.parser.parse_model(content.decode("utf-8-sig").replace("\r\n", "\n"))
    except DecodeError:
        raise too_deep() from None
    except UnicodeDecodeError:
        cause = f"it is other binary data that starts with {content[:8]!r}"
    except (onnx.parser.ParseError, ValueError, IndexError, RuntimeError) as error:
        message = error.args[0].decode() if isinstance(error.args[0], bytes) else str(error)
        shortened = " ".join(line[:200] for line in message.splitlines())
        cause = f"it is text that does not parse: {shortened}"
    raise ModelError(f"Expected an ONNX model, binary or in text syntax (UTF-8), but {cause}")


def too_deep() -> LimitError:
    return LimitError(
        "The model's subgraphs nest deeper than protobuf reads, which is about 30 levels.",
        "nested_too_deeply",
    )


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """The nodes of the graph, of its functions and of every subgraph."""
    pending: list[Iterable[onnx.NodeProto]] = [model.graph.node, *(f.node for f in model.functions)]
    while pending:
        for node in pending.pop():
            yield node
            pending.extend(graph.node for graph in subgraphs(node))


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def external_tensors(model: onnx.ModelProto) -> list[TensorProto]:
    """Every tensor whose data lies in another file, wherever in the model it is."""
    graphs = [model.graph]
    attributes = [default for function in model.functions for default in function.attribute_proto]
    for node in all_nodes(model):
        graphs.extend(subgraphs(node))
        attributes.extend(node.attribute)
    tensors = [tensor for graph in graphs for tensor in graph.initializer]
    sparse = [tensor for graph in graphs for tensor in graph.sparse_initializer]
    for attribute in attributes:
        tensors += [attribute.t, *attribute.tensors]
        sparse += [attribute.sparse_tensor, *attribute.sparse_tensors]
    tensors += [part for tensor in sparse for part in (tensor.values, tensor.indices)]
    return [tensor for tensor in tensors if tensor.data_location == TensorProto.EXTERNAL]


def external_locations(model: onnx.ModelProto) -> list[str]:
    """The files that the model names, none of which may lie outside its folder."""
    locations = sorted({_external_entry(t, "location") for t in external_tensors(model)})
    for location in locations:
        path = PurePosixPath(location)
        if not path.parts or path.is_absolute() or ".." in path.parts:
            raise ModelError(
                f"External data must lie beside the model, but it names {location!r}. "
                "Save it again with a plain file name as the location."
            )
    return locations


def _external_entry(tensor: TensorProto, key: str) -> str:
    return next((entry.value for entry in tensor.external_data if entry.key == key), "")


def read_tensor(files: ModelFiles, tensor: TensorProto) -> np.ndarray:
    """A tensor's values. External data is mapped read-only, and may be unaligned."""
    try:
        if tensor.data_location != TensorProto.EXTERNAL:
            if tensor.data_type == TensorProto.STRING:  # `to_array` would strip trailing NULs
                texts = [text.decode() for text in tensor.string_data]
                return np.array(texts, object).reshape(tuple(tensor.dims))
            return numpy_helper.to_array(tensor)
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        data = external_bytes(files, tensor)
        if dtype.name not in _PACKED_BITS:
            return data.view(dtype).reshape(tuple(tensor.dims))
        inline = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data.tobytes())
        return numpy_helper.to_array(inline)
    except (KeyError, TypeError, ValueError) as error:
        raise ModelError(f"The tensor {tensor.name!r} is malformed: {error}") from error


def external_bytes(files: ModelFiles, tensor: TensorProto) -> np.ndarray:
    """The bytes of an external tensor, checked against the size of its file."""
    location = _external_entry(tensor, "location")
    if location not in files.external:
        raise ModelError(
            f"The model keeps its weights in the external data file {location!r}, which is "
            f"missing. Send both: curl -X PUT -F model=@model.onnx -F external_data=@{location} URL"
        )
    dtype = numpy_dtype(_dtype_name(tensor.data_type, tensor.name))
    size = -(-math.prod(tensor.dims) * _PACKED_BITS.get(dtype.name, 8 * dtype.itemsize) // 8)
    offset = _external_entry(tensor, "offset") or "0"
    length = _external_entry(tensor, "length") or str(size)
    if not offset.isdecimal() or length != str(size) or size < 0 or dtype.hasobject:
        raise ModelError(
            f"The tensor {tensor.name!r} takes {size} bytes of {dtype.name}, but its external "
            f"data has the offset {offset!r} and length {length!r}."
        )
    data, end = _map_file(files, location), int(offset) + size
    if end > data.size:
        raise ModelError(
            f"The external data file {location!r} has {data.size:,} bytes, but the tensor "
            f"{tensor.name!r} ends at byte {end:,}. The file is cut off, or is another model's."
        )
    return data[int(offset) : end]


def _map_file(files: ModelFiles, location: str) -> np.ndarray:
    path = files.external[location]
    status = Path(path).stat()
    if not status.st_size:
        return np.empty(0, np.uint8)
    # An upload replaces a damaged file under the same path, with a new inode.
    key = files.digest, path, status.st_ino
    data = _mapped.get(key)
    if data is None:
        data = _mapped[key] = np.memmap(path, np.uint8, "r")
    return np.asarray(data)


def read_signature(model: onnx.ModelProto) -> Signature:
    """The inputs, required and optional, and the outputs."""
    graph = model.graph
    constants = {tensor.name: (tensor.data_type, tensor.dims) for tensor in graph.initializer}
    constants |= {t.values.name: (t.values.data_type, t.dims) for t in graph.sparse_initializer}
    can_override = model.ir_version >= _FIRST_IR_WITH_DEFAULTS
    if not graph.output:
        raise ModelError("The model's graph has no outputs.")
    outputs = list(graph.output)
    if not all(output.type.WhichOneof("value") for output in outputs):
        try:
            outputs = list(onnx.shape_inference.infer_shapes(model).graph.output)
        except (onnx.shape_inference.InferenceError, ValueError) as error:
            raise ModelError(
                f"An output has no type, and it cannot be inferred: {error}"
            ) from error
    return Signature(
        tuple(read_spec(value) for value in graph.input if value.name not in constants),
        tuple(read_spec(value) for value in outputs),
        tuple(
            _read_optional_spec(value, *constants[name])
            for name, value in {value.name: value for value in graph.input}.items()
            if can_override and name in constants
        ),
    )


def _read_optional_spec(
    value: onnx.ValueInfoProto, element_type: int, dims: Sequence[int]
) -> TensorSpec:
    """The input as declared, or as its initializer is if that does not fit the declaration."""
    default = read_spec(helper.make_tensor_value_info(value.name, element_type, dims))
    if value.type.tensor_type.elem_type != element_type:
        return default
    declared = read_spec(value)
    fits = declared.shape is None or (
        len(declared.shape) == len(dims)
        and all(a == b for a, b in zip(declared.shape, dims, strict=True) if isinstance(a, int))
    )
    return declared if fits else default


def read_spec(value: onnx.ValueInfoProto) -> TensorSpec:
    tensor = value.type.tensor_type
    shape = tuple(map(_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None
    # protobuf hands over bytes for a string field that is not UTF-8.
    for name in (value.name, *(dimension.dim_param for dimension in tensor.shape.dim)):
        if not isinstance(name, str):
            raise ModelError(f"The model has the name {name!r}, which is not UTF-8 text.")
    return TensorSpec(value.name, _type_name(value.type, value.name), shape)


def _dimension(dimension: onnx.TensorShapeProto.Dimension) -> Dimension:
    if dimension.HasField("dim_value"):
        return dimension.dim_value if dimension.dim_value >= 0 else None
    return None if dimension.dim_param in ("", "?") else dimension.dim_param


def _type_name(kind: onnx.TypeProto, owner: str) -> str:
    match kind.WhichOneof("value"):
        case "tensor_type":
            return _dtype_name(kind.tensor_type.elem_type, owner)
        case "sequence_type":
            return f"seq({_type_name(kind.sequence_type.elem_type, owner)})"
        case "optional_type":
            return f"optional({_type_name(kind.optional_type.elem_type, owner)})"
        case "map_type":
            key = _dtype_name(kind.map_type.key_type, owner)
            return f"map({key},{_type_name(kind.map_type.value_type, owner)})"
    raise ModelError(f"{owner!r} must be a tensor, sequence, map or optional with a stated type.")


def _dtype_name(element_type: int, owner: str) -> str:
    if element_type not in _dtype_names():
        raise ModelError(f"{owner!r} has the element type {element_type}, which ONNX lacks.")
    return _dtype_names()[element_type]


@cache
def _dtype_names() -> dict[int, str]:
    names = {t: helper.tensor_dtype_to_np_dtype(t).name for t in helper.get_all_tensor_dtypes()}
    return names | {TensorProto.STRING: "string"}


def numpy_dtype(name: str) -> np.dtype:
    """The NumPy type for a tensor's `TensorSpec.dtype`."""
    # Importing onnx imports ml_dtypes, which teaches NumPy names such as "bfloat16".
    return np.dtype(object if name == "string" else name)
