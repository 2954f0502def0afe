"""Renders templates, and chooses between a page and JSON for an error."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jinja2
from starlette.responses import Response

from api.access import is_page
from api.dashboard.filters import FILTERS
from api.problems import error_reply, problem_of
from api.wire import Headers, Reply
from app.paths import STATIC, TEMPLATES

_POLICY = (
    b"default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
    b"form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
)
_HEADERS = [
    (b"content-security-policy", _POLICY),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-store"),
]


@dataclass(frozen=True)
class Visit:
    """What every page needs to know of the request that it answers."""

    prefix: str
    path: str
    needs_token: bool


visit: ContextVar[Visit] = ContextVar("visit")


def url(path: str) -> str:
    """The address at which a browser reaches one of this server's paths."""
    return visit.get().prefix + path


_environment = jinja2.Environment(
    loader=jinja2.FileSystemLoader([TEMPLATES, STATIC]),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.filters |= FILTERS
_environment.globals |= {"url": url, "visit": visit.get}


def render(template: str, status: int = 200, /, **values: Any) -> Reply:
    text = _environment.get_template(template).render(values)
    return Reply(text.encode(errors="replace"), b"text/html; charset=utf-8", status, _HEADERS)


def page(template: str, /, **values: Any) -> Response:
    return render(template, **values).response()


def error_reply_for(path: str, headers: Headers, error: Exception) -> Reply:
    if not (is_page(path) and b"text/html" in headers.get(b"accept", b"")):
        return error_reply(path, error)
    problem = problem_of(error)
    if problem.status == 401:
        return render("login.html", 401, destination=path, refused=False)
    return render("error.html", problem.status, problem=problem)
