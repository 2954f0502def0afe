"""Any error as an HTTP answer: problem JSON, or the inference protocol's own form under /v2."""

import json
from dataclasses import asdict, dataclass
from http import HTTPStatus

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from api.wire import JSON, Reply
from app.errors import (
    GraphkilnError,
    InputError,
    LimitError,
    ModelError,
    NotFoundError,
    OptionError,
    RunError,
)
from app.services import errors
from app.workers.errors import (
    DeviceDownError,
    DiskFullError,
    StateLostError,
    TransferError,
    explained,
)

PROBLEM_JSON = "application/problem+json"


class UnauthorizedError(GraphkilnError):
    code = "unauthorized"


class ForbiddenError(GraphkilnError):
    code = "forbidden"


_STATUSES: dict[type[GraphkilnError], int] = {
    InputError: 400,
    RunError: 400,
    errors.RequestError: 400,
    UnauthorizedError: 401,
    ForbiddenError: 403,
    NotFoundError: 404,
    errors.ConflictError: 409,
    StateLostError: 409,
    errors.TooLargeError: 413,
    ModelError: 422,
    OptionError: 422,
    LimitError: 422,
    errors.CompileError: 422,
    errors.BusyError: 429,
    DeviceDownError: 503,
    TransferError: 503,
    errors.DeadlineError: 504,
    DiskFullError: 507,
}
_HEADERS = {401: [(b"www-authenticate", b"Bearer")], 429: [(b"retry-after", b"1")]}


@dataclass(frozen=True)
class Problem:
    """RFC 9457. `code` is stable; `detail` names the cause and the remedy."""

    type: str
    title: str
    status: int
    code: str
    detail: str


def problem_of(error: Exception) -> Problem:
    status, code, detail = _classify(error)
    return Problem("about:blank", HTTPStatus(status).phrase, status, code, detail)


def _classify(error: Exception) -> tuple[int, str, str]:
    if isinstance(error, HTTPException):
        return error.status_code, HTTPStatus(error.status_code).name.lower(), error.detail
    if isinstance(error, RequestValidationError):
        causes = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:5])
        return 422, errors.RequestError.code, "; ".join(causes)
    if isinstance(error, ClientDisconnect):
        return 400, "cut_off", "The connection closed before the whole body had come."
    known = explained(error)
    status = next((s for kind, s in _STATUSES.items() if isinstance(known, kind)), 500)
    return status, known.code, known.detail


def error_reply(path: str, error: Exception) -> Reply:
    problem = problem_of(error)
    headers = list(_HEADERS.get(problem.status, []))
    if isinstance(error, HTTPException) and error.headers:
        headers += [(name.encode(), value.encode()) for name, value in error.headers.items()]
    if path == "/v2" or path.startswith("/v2/"):
        body = {"error": problem.detail, "code": problem.code}
        return Reply(json.dumps(body).encode(), JSON, problem.status, headers)
    return Reply(
        json.dumps(asdict(problem)).encode(), PROBLEM_JSON.encode(), problem.status, headers
    )
