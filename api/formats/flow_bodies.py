"""The bodies of `F/feed` and `F/fetch`."""

import re
from typing import Annotated, Any

import msgspec
import orjson

from api.formats import npz, pictures, run_form
from api.formats.json_body import JsonBody
from api.formats.json_tensors import write_values
from api.formats.run_body import LONGEST_TIMEOUT_SECONDS, read_input
from api.wire import Headers, Reply
from app.compiler.signature import Signature
from app.errors import InputError
from app.flow.mailbox import Result
from app.services.errors import RequestError
from app.services.flow_runs import Feed
from app.services.records import Failure
from app.workers.tensors import Tensor

_Timeout = Annotated[float, msgspec.Meta(ge=0, le=LONGEST_TIMEOUT_SECONDS)]


class FetchBody(msgspec.Struct, forbid_unknown_fields=True):
    transaction_id: int | str | None = None
    timeout_seconds: _Timeout = 30


class FeedBody(FetchBody):
    inputs: dict[str, Any] = {}
    timestamp: Annotated[float, msgspec.Meta(ge=-1e12, le=1e12)] | None = None
    partial: bool = False
    end_of_stream: bool = False


class Accepted(msgspec.Struct):
    transaction_id: str


class Fetched(msgspec.Struct, omit_defaults=True):
    """Has `outputs`, or else `error`."""

    transaction_id: str
    timestamp: float
    last: bool
    end_of_stream: bool
    outputs: dict[str, Any] | None = None
    error: Failure | None = None


_FEED = JsonBody(FeedBody, 'a .npz file, or JSON like {"inputs": {"x": [[1, 2]]}}')
_FETCH = JsonBody(FetchBody, 'JSON like {"transaction_id": "a", "timeout_seconds": 5}')


def _with_query(document: FetchBody, query: dict[str, str]) -> Any:
    """Fields may also be query parameters, since other bodies than JSON have no place for them."""
    try:
        given = msgspec.convert(query, type(document), strict=False)
    except msgspec.ValidationError as error:
        raise RequestError(f"The query is not valid: {error!s:.200}.") from None
    return msgspec.structs.replace(document, **{name: getattr(given, name) for name in query})


def _transaction_id(document: FetchBody) -> str | None:
    name = None if document.transaction_id is None else str(document.transaction_id)
    if name is not None and not re.fullmatch(r"[!-~]{1,128}", name):
        raise RequestError("A transaction_id is 1 to 128 ASCII characters, without spaces.")
    return name


def is_json(headers: Headers, body: bytes) -> bool:
    is_form = headers.get(b"content-type", b"").lower().startswith(run_form.FORM)
    return not (
        is_form
        or body.startswith((npz.NPZ_MAGIC, npz.NPY_MAGIC))
        or body.startswith(pictures.MAGIC)
    )


def read_json_feed(body: bytes, signature: Signature) -> tuple[FeedBody, list[Tensor]]:
    document = _FEED.parse(body) if body else FeedBody()
    specs = {spec.name: spec for spec in signature.inputs}
    if unknown := [name for name in document.inputs if name not in specs]:
        detail = f"The flow has no input {unknown[0]!r:.80}. It takes {list(specs)}."
        raise InputError(detail, "unknown_input")
    return document, [read_input(specs[name], values) for name, values in document.inputs.items()]


def feed_of(document: FeedBody, query: dict[str, str], inputs: list[Tensor]) -> Feed:
    fields: FeedBody = _with_query(document, query) if query else document
    return Feed(
        inputs,
        _transaction_id(fields),
        fields.timestamp,
        fields.timeout_seconds,
        fields.partial,
        fields.end_of_stream,
    )


def read_fetch(body: bytes, query: dict[str, str]) -> tuple[str | None, float]:
    """The transaction, if one is named, and the timeout."""
    document: FetchBody = _with_query(_FETCH.parse(body) if body else FetchBody(), query)
    return _transaction_id(document), document.timeout_seconds


def write_result(result: Result, as_npz: bool) -> Reply:
    """With .npz the other fields are a header. A result without outputs is always JSON."""
    fetched = Fetched(result.transaction_id, result.timestamp, result.last, result.end_of_stream)
    if as_npz and result.outputs:
        header = b"graphkiln-result", msgspec.json.encode(fetched)
        return Reply(npz.write_npz(result.outputs), npz.NPZ, 200, [header])
    fetched.error = Failure.of(result.error) if result.error else None
    document = msgspec.to_builtins(fetched)
    if not result.error:
        document["outputs"] = {each.name: write_values(each, flat=False) for each in result.outputs}
    return Reply(orjson.dumps(document))
