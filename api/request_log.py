"""Gives a request its id, which goes into the answer's headers and every line logged for it."""

import logging
import random
import re
import time

from starlette.types import Message, Scope, Send

from api.access import HEALTH_PATHS
from api.wire import Headers
from app import logs

REQUEST_ID = b"x-request-id"

_USABLE_ID = re.compile(rb"[\w.:=/+-]{1,128}")

logger = logging.getLogger("graphkiln")


def identify(headers: Headers) -> bytes:
    """The caller's id or a new one, which from now on marks the lines that this task logs."""
    identifier = headers.get(REQUEST_ID)
    if not (identifier and _USABLE_ID.fullmatch(identifier)):
        identifier = b"%016x" % random.getrandbits(64)
    logs.request_id.set(identifier.decode())
    return identifier


def follow(scope: Scope, identifier: bytes, send: Send, *, always_log: bool) -> Send:
    """A `send` that adds the id, and logs the answer if it is an error or `always_log` is set."""
    method, path, started = scope["method"], scope["path"], time.perf_counter()

    async def send_with_id(message: Message) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [*message.get("headers", ()), (REQUEST_ID, identifier)]
            status = message["status"]
            if always_log or (status >= 400 and path not in HEALTH_PATHS):
                took = round((time.perf_counter() - started) * 1e3, 2)
                fields = logs.with_fields(method=method, path=path, status=status, ms=took)
                level = logging.ERROR if status >= 500 else logging.INFO
                logger.log(level, "request", extra=fields)
        await send(message)

    return send_with_id
