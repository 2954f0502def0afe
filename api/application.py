"""Puts the routes together into one ASGI application."""

from importlib import metadata
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from api import metrics, openapi
from api.access import Access
from api.context import Context, new_router
from api.dashboard import flow_pages, graph_pages, login, pages, session_pages
from api.dashboard.rendering import error_reply_for
from api.dashboard.traffic import Traffic
from api.formats.run_body import RunBody
from api.formats.variable_body import VariableValues
from api.front import Front
from api.problems import Problem
from api.protocol import routes as protocol
from api.protocol.requests import InferRequest
from api.rest import (
    diagnostics,
    flow_runs,
    flows,
    graphs,
    jobs,
    memory,
    queries,
    runs,
    sessions,
    streams,
    variables,
    versions,
)
from api.routing import StrictRoute
from api.wire import Backlog, SizeLimit
from app.paths import STATIC
from app.services.assembly import Services
from app.settings import Settings

_OF_GRAPHS = (sessions, graphs, versions, runs, queries, diagnostics)

_document_router = new_router("operations")


@_document_router.get("/openapi.json")
async def get_openapi_document(request: Request) -> Response:
    return JSONResponse(request.app.openapi())


def create_app(settings: Settings, access: Access, services: Services) -> Front:
    app = FastAPI(
        title="Graphkiln",
        summary=metadata.metadata("graphkiln")["Summary"],
        version=metadata.version("graphkiln"),
        openapi_url=None,
        redirect_slashes=not settings.path_prefix,
        servers=[{"url": settings.path_prefix}] if settings.path_prefix else None,
        generate_unique_id_function=lambda route: route.name,
    )
    for module in (*_OF_GRAPHS, variables, memory, streams, flows, flow_runs, jobs):
        _include_router(app, module.router, prefix="/api/v1", responses=openapi.errors(Problem))
    _include_router(app, protocol.router, responses=openapi.errors(openapi.ProtocolError))
    _include_router(app, metrics.router, responses=openapi.errors(Problem))
    for module in (pages, session_pages, graph_pages, flow_pages, login):
        _include_router(app, module.router, include_in_schema=False)
    _include_router(app, _document_router, include_in_schema=False)
    app.mount("/static", _CheckedFiles(directory=STATIC))
    app.add_middleware(_answering_errors)
    for kind in (HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _answer_error)
    bodies: list[type] = [RunBody, InferRequest, VariableValues, *flow_runs.BODIES]
    example_url = f"localhost:8000{settings.path_prefix}"
    document = openapi.completed(app, bodies, access.needs_token, example_url)
    app.openapi = document  # type: ignore[method-assign]
    backlog = Backlog(settings.max_queued_bytes)
    app.state.context = Context(
        services,
        access,
        SizeLimit(
            settings.max_request_bytes,
            "GRAPHKILN_MAX_REQUEST_BYTES",
            backlog,
            settings.max_image_pixels,
        ),
        SizeLimit(settings.max_upload_bytes, "GRAPHKILN_MAX_UPLOAD_BYTES"),
    )
    app.state.traffic = Traffic()
    app.state.default_options = settings.default_options
    return Front(app, app.state.context, settings)


def _include_router(app: FastAPI, router: APIRouter, **settings: Any) -> None:
    assert router.route_class is StrictRoute, "Create a router with api.context.new_router."
    app.include_router(router, **settings)


class _CheckedFiles(StaticFiles):
    """A browser asks whether its copy is current, so an upgrade never meets an old script."""

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers["cache-control"] = "no-cache"
        return response


async def _answer_error(request: Request, error: Exception) -> Response:
    return error_reply_for(request.scope["path"], dict(request.scope["headers"]), error).response()


def _answering_errors(app: ASGIApp) -> ASGIApp:
    """Starlette's handler for any exception raises it again, which closes the connection."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def noting(message: Message) -> None:
            nonlocal started
            started = True
            await send(message)

        try:
            await app(scope, receive, noting)
        except Exception as error:
            if started:
                raise
            await error_reply_for(scope["path"], dict(scope["headers"]), error).send(send)

    return call
