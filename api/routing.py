"""The class of every route. It refuses any part of a request that the route does not declare."""

from collections import Counter
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, get_args, get_origin

from fastapi import Request, Response, params
from fastapi.dependencies.utils import get_flat_params
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.types import Message

from api.formats.json_body import check_unique_keys
from api.wire import JSON, SizeLimit, read_body
from app.services.errors import TooLargeError

_DOCUMENT_LIMIT = SizeLimit(1 << 20, "the limit for a JSON document that has no tensors")
_EMPTY_DOCUMENTS = (b"", b"{}", b"null")
"""What some clients send with every POST or PUT."""


class StrictRoute(APIRoute):
    """A route that parses its own query or body declares them in `openapi_extra`.

    A body that is declared as a parameter is parsed as JSON whatever its Content-Type, since
    curl's default is a form.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        parameters = self._get_query_parameters()
        reads_own_body = "requestBody" in (self.openapi_extra or {})

        async def handle_strictly(request: Request) -> Response:
            if request.scope["query_string"]:
                _check_query(request, parameters)
            if self.body_field:
                request = await _read_json_request(request)
            elif not reads_own_body:
                await _check_no_body(request)
            return await handle(request)

        return handle_strictly

    def _get_query_parameters(self) -> dict[str, bool]:
        """For each query parameter's name, whether it may be repeated."""
        parameters = {
            field.alias: _is_list(field.field_info.annotation)
            for field in get_flat_params(self.dependant)
            if isinstance(field.field_info, params.Query)
        }
        for parameter in (self.openapi_extra or {}).get("parameters", ()):
            if parameter["in"] == "query":
                parameters[parameter["name"]] = parameter["schema"].get("type") == "array"
        return parameters


def _is_list(annotation: Any) -> bool:
    return any(get_origin(member) is list for member in (annotation, *get_args(annotation)))


def _check_query(request: Request, parameters: Mapping[str, bool]) -> None:
    query = request.query_params
    if len(query) == len(query.multi_items()) and query.keys() <= parameters.keys():
        return
    for name, count in Counter(name for name, _ in query.multi_items()).items():
        if name not in parameters:
            accepted = ", ".join(parameters) or "none"
            detail = f"Unknown query parameter {name!r:.80}. This route takes {accepted}."
            raise _build_error("query", detail)
        if count > 1 and not parameters[name]:
            raise _build_error("query", f"The parameter {name!r} takes one value, but has {count}.")


async def _check_no_body(request: Request) -> None:
    headers = dict(request.scope["headers"])
    if headers.get(b"content-length", b"0") == b"0" and b"transfer-encoding" not in headers:
        return
    try:
        body = await read_body(request.receive, headers, _DOCUMENT_LIMIT)
        is_empty = b"".join(body.split()) in _EMPTY_DOCUMENTS
    except TooLargeError:
        is_empty = False
    if not is_empty:
        raise _build_error("body", "This route takes no request body.")


async def _read_json_request(request: Request) -> Request:
    """A copy of `request` that has its decompressed body and the Content-Type of JSON."""
    headers = dict(request.scope["headers"])
    body = await read_body(request.receive, headers, _DOCUMENT_LIMIT)
    check_unique_keys(body)

    async def replay() -> Message:
        return {"type": "http.request", "body": body}

    request.scope["headers"] = list((headers | {b"content-type": JSON}).items())
    return Request(request.scope, replay)


def _build_error(location: str, detail: str) -> RequestValidationError:
    return RequestValidationError([{"type": "value_error", "loc": (location,), "msg": detail}])
