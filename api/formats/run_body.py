"""The bodies of `G/run` and `G/runs`: JSON, .npz or .npy in, and JSON or .npz out."""

from typing import Annotated, Any

import msgspec
import numpy as np
import orjson

from api.formats import npz
from api.formats.json_body import JsonBody, convert_document
from api.formats.json_tensors import read_values, write_values
from api.wire import JSON, Headers, Reply, SizeLimit
from app.compiler.signature import Signature, TensorSpec
from app.errors import InputError
from app.services.run_requests import (
    LONGEST_SEQUENCE_ID,
    RegionInput,
    RegionOutput,
    RunRequest,
    Shape,
)
from app.workers.messages import DEFAULT_PRIORITY
from app.workers.tensors import Tensor, container_of, is_container, value_of

LOWEST_PRIORITY = 2**32
LONGEST_TIMEOUT_SECONDS = 10**7

SequenceId = int | Annotated[str, msgspec.Meta(max_length=LONGEST_SEQUENCE_ID)]


class RunBody(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """An input is a number, lists, `{"shape", "data"}` or `{"region", "offset", "shape"}`."""

    inputs: dict[str, Any] = {}
    outputs: list[str] | None = None
    priority: Annotated[int, msgspec.Meta(ge=1, le=LOWEST_PRIORITY)] = DEFAULT_PRIORITY
    timeout_seconds: Annotated[float, msgspec.Meta(gt=0, le=LONGEST_TIMEOUT_SECONDS)] | None = None
    sequence_id: SequenceId | None = None
    sequence_start: bool = False
    sequence_end: bool = False
    stream: str | None = None
    output_regions: dict[str, RegionOutput] | None = None


class _Shaped(msgspec.Struct, forbid_unknown_fields=True):
    shape: Shape
    data: Any


_RUN_BODY = JsonBody(RunBody, 'a .npz file, or JSON like {"inputs": {"x": [[1, 2]]}}')


def read_request(body: bytes, signature: Signature, limit: SizeLimit) -> RunRequest:
    if body.startswith(npz.NPZ_MAGIC):
        return RunRequest(npz.read_npz(body, signature, limit))
    if body.startswith(npz.NPY_MAGIC):
        return RunRequest(npz.read_npy(body, signature))
    document = _RUN_BODY.parse(body)
    given = document.inputs
    inputs, placed = [], {}
    specs = signature.inputs
    if signature.optional_inputs and given.keys() - {spec.name for spec in specs}:
        specs = signature.all_inputs
    for spec in specs:
        if spec.name in given:
            values = given[spec.name]
            if isinstance(values, dict) and "region" in values and not is_container(spec.dtype):
                placed[spec.name] = _converted(spec, values, RegionInput, "a region and an offset")
            else:
                inputs.append(read_input(spec, values))
    if len(inputs) + len(placed) != len(given):
        names = signature.describe_inputs()
        detail = f"The model takes the inputs {names}, but got {list(given)!r:.500}."
        raise InputError(detail, "unknown_input")
    return RunRequest(
        inputs,
        document.outputs,
        document.priority,
        document.timeout_seconds,
        None if document.sequence_id is None else str(document.sequence_id),
        document.sequence_start,
        document.sequence_end,
        document.stream,
        placed,
        document.output_regions,
    )


def _converted[Parsed](spec: TensorSpec, values: Any, kind: type[Parsed], parts: str) -> Parsed:
    try:
        return convert_document(values, kind)
    except (RecursionError, msgspec.ValidationError) as error:
        raise InputError(f"Input {spec.name!r} needs {parts}: {error}") from None


def read_input(spec: TensorSpec, values: Any) -> Tensor:
    if is_container(spec.dtype):
        typed = value_of(Tensor(spec.name, spec.dtype, (), [_as_lists(values)]))
        return container_of(spec.name, spec.dtype, typed)
    if isinstance(values, dict):
        shaped = _converted(spec, values, _Shaped, "a shape and data")
        return read_values(spec.name, spec.dtype, shaped.data, shaped.shape)
    tensor = read_values(spec.name, spec.dtype, values, None)
    if not tensor.data and spec.shape:
        # Lists end at the first size of 0, so the model supplies the sizes after it.
        rest = (size if isinstance(size, int) else 0 for size in spec.shape[len(tensor.shape) :])
        return Tensor(spec.name, spec.dtype, (*tensor.shape, *rest), tensor.data)
    return tensor


def _as_lists(values: Any) -> Any:
    return values.tolist() if isinstance(values, np.ndarray) else values


def wants_npz(headers: Headers, body: bytes = b"") -> bool:
    """As Accept says; where it does not say, in the form that the request came in."""
    accept = headers.get(b"accept", b"")
    if b"npz" in accept or b"application/octet-stream" in accept:
        return True
    return body.startswith((npz.NPZ_MAGIC, npz.NPY_MAGIC)) and JSON not in accept


def write_outputs(outputs: list[Tensor], as_npz: bool) -> Reply:
    if as_npz:
        return Reply(npz.write_npz(outputs), npz.NPZ)
    values = {tensor.name: write_values(tensor, flat=False) for tensor in outputs}
    return Reply(orjson.dumps({"outputs": values}))
