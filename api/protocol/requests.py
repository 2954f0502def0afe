"""Reads an inference request: JSON, then the bytes of its binary tensors."""

import math
from functools import lru_cache
from typing import Annotated, Any

import msgspec

from api.formats.json_body import JsonBody
from api.formats.json_tensors import read_values
from api.formats.run_body import LONGEST_TIMEOUT_SECONDS, SequenceId
from api.protocol.datatypes import DTYPES, unpack_strings
from app.compiler.signature import Signature
from app.errors import InputError
from app.services.errors import RequestError
from app.services.run_requests import RunRequest, Shape
from app.workers.messages import DEFAULT_PRIORITY
from app.workers.tensors import Tensor, element_type, is_container

HEADER_LENGTH = b"inference-header-content-length"

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class TensorParameters(msgspec.Struct, frozen=True, gc=False):
    binary_data_size: _Count | None = None
    binary_data: bool | None = None
    classification: _Count = 0
    shared_memory_region: str | None = None


class InferInput(msgspec.Struct, frozen=True, gc=False):
    name: str
    datatype: str
    shape: Shape
    data: Any = None
    parameters: TensorParameters | None = None


class InferOutput(msgspec.Struct, frozen=True, gc=False):
    name: str
    parameters: TensorParameters | None = None


class InferParameters(msgspec.Struct, frozen=True, gc=False):
    binary_data_output: bool = False
    priority: _Count = 0
    timeout: _Count = 0
    """In microseconds; 0 is none."""
    sequence_id: SequenceId = 0
    """0 and "" are none."""
    sequence_start: bool = False
    sequence_end: bool = False


class InferRequest(msgspec.Struct, frozen=True, gc=False, forbid_unknown_fields=True):
    inputs: list[InferInput]
    outputs: list[InferOutput] | None = None
    id: str | None = None
    parameters: InferParameters | None = None
    model_name: str | None = None
    """Sent by KServe's client. The path selects the model."""


_DOCUMENT = JsonBody(InferRequest, "an inference request in JSON")
_RAW_DOCUMENT = InferRequest([], parameters=InferParameters(binary_data_output=True))
_NO_PARAMETERS = InferParameters()
_MAX_CACHED_HEADER_BYTES = 2048
# A client that sends binary tensors repeats the same JSON header.
_parse_header = lru_cache(maxsize=256)(_DOCUMENT.parse)


def read_request(
    body: bytes, header_length: bytes | None, signature: Signature
) -> tuple[InferRequest, RunRequest]:
    length = len(body) if header_length is None else _header_length(header_length, len(body))
    if header_length is not None and not length:
        return _RAW_DOCUMENT, RunRequest([_raw_input(memoryview(body), signature)])
    is_cacheable = length < len(body) and length <= _MAX_CACHED_HEADER_BYTES
    document = (_parse_header if is_cacheable else _DOCUMENT.parse)(body[:length])
    parameters = document.parameters or _NO_PARAMETERS
    outputs = None
    if document.outputs:
        outputs = [output.name for output in document.outputs]
        for output in document.outputs:
            _refuse_shared_memory(output.parameters)
    return document, RunRequest(
        _inputs(document.inputs, memoryview(body)[length:]),
        outputs,
        parameters.priority or DEFAULT_PRIORITY,
        min(parameters.timeout / 1e6, LONGEST_TIMEOUT_SECONDS) or None,
        str(parameters.sequence_id) if parameters.sequence_id else None,
        parameters.sequence_start,
        parameters.sequence_end,
    )


def _header_length(text: bytes, available: int) -> int:
    if text.isdigit() and len(text) < 20 and int(text) <= available:
        return int(text)
    raise RequestError(
        f"Inference-Header-Content-Length is {text.decode('latin-1')!r:.40}, but the body has "
        f"{available} bytes."
    )


def _inputs(given: list[InferInput], binary: memoryview) -> list[Tensor]:
    tensors: dict[str, Tensor] = {}
    for each in given:
        name, dtype = each.name, DTYPES.get(each.datatype)
        if dtype is None:
            raise InputError(
                f"Input {name!r} has the datatype {each.datatype!r:.40}, not one of {list(DTYPES)}."
            )
        if name in tensors:
            raise InputError(f"Input {name!r} is given twice.")
        _refuse_shared_memory(each.parameters)
        size = each.parameters.binary_data_size if each.parameters else None
        if (size is None) == (each.data is None):
            raise InputError(f"Input {name!r} needs either data or parameters.binary_data_size.")
        if size is None:
            tensors[name] = read_values(name, dtype, each.data, each.shape)
            continue
        if size > len(binary):
            raise InputError(f"Input {name!r} claims {size} bytes, but only {len(binary)} remain.")
        tensors[name], binary = _binary_input(name, dtype, each.shape, binary[:size]), binary[size:]
    if binary:
        raise InputError(f"The body has {len(binary)} bytes that belong to no input.")
    return list(tensors.values())


def _refuse_shared_memory(parameters: TensorParameters | None) -> None:
    if parameters and parameters.shared_memory_region is not None:
        raise RequestError("Shared-memory regions are not supported. Send tensors in the body.")


def _binary_input(name: str, dtype: str, shape: tuple[int, ...], content: memoryview) -> Tensor:
    data = unpack_strings(name, content) if dtype == "string" else content
    needed = math.prod(shape) * (1 if dtype == "string" else element_type(dtype).itemsize)
    if len(data) != needed:
        raise InputError(
            f"Input {name!r} of {dtype} in the shape {list(shape)} takes {needed} "
            f"{'strings' if dtype == 'string' else 'bytes'}, but has {len(data)}."
        )
    return Tensor(name, dtype, shape, data)


def _raw_input(body: memoryview, signature: Signature) -> Tensor:
    """The body is the bytes of the model's only input, whose one dynamic size follows from them."""
    spec = signature.inputs[0] if len(signature.inputs) == 1 else None
    fixed = [size for size in (spec.shape or ()) if isinstance(size, int)] if spec else []
    if (
        not spec
        or spec.shape is None
        or len(spec.shape) - len(fixed) > 1
        or is_container(spec.dtype)
    ):
        raise InputError("A raw body needs a model with one input and at most one dynamic size.")
    if spec.dtype == "string":
        whole = memoryview(len(body).to_bytes(4, "little") + body)
        return _binary_input(spec.name, spec.dtype, (1,) * len(spec.shape), whole)
    dynamic = len(body) // max(1, math.prod(fixed) * element_type(spec.dtype).itemsize)
    shape = tuple(size if isinstance(size, int) else dynamic for size in spec.shape)
    return _binary_input(spec.name, spec.dtype, shape, body)
