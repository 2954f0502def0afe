"""The first thing that every request meets: its id, the access checks, and a short cut for runs.

FastAPI's work for each request costs more than a small model's run. So the routes that run
models are answered here, by the functions that their declared routes call too.
"""

import re

from starlette.types import ASGIApp, Receive, Scope, Send

from api import request_log
from api.connection import JOIN_WRITES
from api.context import Context
from api.dashboard.rendering import Visit, error_reply_for, visit
from api.protocol.routes import answer_infer
from api.rest.flow_runs import answer_flow_run
from api.rest.runs import answer_run
from api.wire import read_body
from app.settings import Settings

_RUN_PATHS = re.compile(
    r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer|/api/v1/sessions/([^/]+)/graphs/([^/]+)/run"
    r"|/api/v1/sessions/([^/]+)/flows/([^/]+)/run"
)
_ROUTINE_ENDINGS = ("/run", "/runs", "/infer", "/feed", "/fetch", "/data", "/synchronize", "/index")
"""Calls that are traffic, and no change to what the server holds."""


class Front:
    def __init__(self, app: ASGIApp, context: Context, settings: Settings) -> None:
        self._app = app
        self._context = context
        self._prefix = settings.path_prefix
        self._logged = settings.log_requests
        self._logs_all = settings.log_requests == "all"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._prefix:
            scope["path"] = self._without_prefix(scope["path"])
        context, method, path = self._context, scope["method"], scope["path"]
        headers = dict(scope["headers"])
        match = method == "POST" and not scope["query_string"] and _RUN_PATHS.fullmatch(path)
        identifier = request_log.identify(headers)
        # A run that succeeds leaves no line in the log, so nothing need watch its answer.
        followed = not match or self._logs_all
        if followed:
            send = self._follow(scope, identifier, send)
        try:
            context.access.check(method, path, headers)
            reply = None
            if match:
                model, version, session, graph, flow_session, flow = match.groups()
                body = await read_body(receive, headers, context.request_limit)
                if model:
                    reply = await answer_infer(context, headers, body, model, version)
                elif flow:
                    reply = await answer_flow_run(context, headers, body, flow_session, flow)
                else:
                    reply = await answer_run(context, headers, body, session, graph)
        except Exception as error:
            if not followed:
                followed, send = True, self._follow(scope, identifier, send)
            reply = error_reply_for(path, headers, error)
        if reply is None:
            return await self._app(scope, receive, send)
        if method == "POST":
            scope["state"][JOIN_WRITES]()
        if followed:
            return await reply.send(send)
        return await reply.send(send, (request_log.REQUEST_ID, identifier))

    def _without_prefix(self, path: str) -> str:
        """A proxy may pass the prefix on, or have taken it off already."""
        if not f"{path}/".startswith(f"{self._prefix}/"):
            return path
        return path.removeprefix(self._prefix) or "/"

    def _follow(self, scope: Scope, identifier: bytes, send: Send) -> Send:
        path = scope["path"]
        visit.set(Visit(self._prefix, path, self._context.access.needs_token))
        changes = scope["method"] not in ("GET", "HEAD") and not path.endswith(_ROUTINE_ENDINGS)
        always_log = self._logs_all or (changes and self._logged == "changes")
        return request_log.follow(scope, identifier, send, always_log=always_log)
