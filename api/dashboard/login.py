"""Trades the token for a cookie, so that a browser can use the dashboard."""

import re
from urllib.parse import parse_qsl

from fastapi import Request, Response
from fastapi.responses import RedirectResponse

from api import openapi
from api.access import COOKIE, COOKIE_SECONDS, LOGIN_PATH
from api.context import ContextDep, new_router
from api.dashboard.rendering import render, url
from api.wire import SizeLimit, read_body

router = new_router("dashboard")

_FORM_LIMIT = SizeLimit(8192, "the limit for the login form")
_OWN_PAGE = re.compile(r"(/[\w.-]+)+", re.ASCII)


@router.get(LOGIN_PATH)
async def login_form(context: ContextDep) -> Response:
    if not context.access.needs_token:
        return RedirectResponse(url("/"), 303)
    return render("login.html", destination="/", refused=False).response()


@router.post(LOGIN_PATH, openapi_extra=openapi.BYTES_REQUEST)
async def log_in(request: Request, context: ContextDep) -> Response:
    body = await read_body(request.receive, dict(request.scope["headers"]), _FORM_LIMIT)
    form = dict(parse_qsl(body.decode(errors="replace")))
    destination = form.get("destination", "")
    if not _OWN_PAGE.fullmatch(destination):
        destination = "/"
    if not context.access.is_token(form.get("token", "").encode()):
        return render("login.html", 401, destination=destination, refused=True).response()
    response = RedirectResponse(url(destination), 303)
    secure = request.headers.get("origin", "").startswith("https:")
    cookie = context.access.new_cookie()
    path = url("") or "/"
    response.set_cookie(COOKIE, cookie, COOKIE_SECONDS, path=path, secure=secure, httponly=True)
    return response


@router.post("/logout")
async def log_out() -> Response:
    response = RedirectResponse(url("/"), 303)
    response.delete_cookie(COOKIE, url("") or "/")
    return response
