"""Routes for a graph's versions."""

from dataclasses import replace

from fastapi import Request, Response

from api import openapi
from api.context import ContextDep, ServicesDep, new_router
from api.rest.graphs import add_graph, get_graph
from api.rest.paths import GRAPH
from api.rest.schemas import GraphView, Pin, Prune, VersionView, WindowDep
from api.rest.upload_parameters import VersionInPath, VersionRequestDep, describe_unchanged
from app.services.records import Page

router = new_router("versions", GRAPH)


@router.get("/versions")
async def list_versions(
    session: str, graph: str, services: ServicesDep, window: WindowDep
) -> Page[VersionView]:
    status = await services.graphs.status(session, graph)
    versions = [VersionView.of(each, status) for each in status.graph.versions.values()]
    return Page(window.of(versions), len(versions))


@router.put(
    "/versions/{version}",
    status_code=201,
    responses=describe_unchanged(GraphView),
    openapi_extra=openapi.UPLOAD_REQUEST,
)
async def add_version(
    session: str,
    graph: str,
    version: VersionInPath,
    request: Request,
    response: Response,
    context: ContextDep,
    version_request: VersionRequestDep,
    wait: bool = False,
) -> GraphView:
    """Add the version with this number. If it exists, other content gets 409."""
    numbered = replace(version_request, number=version)
    return await add_graph(session, graph, request, response, context, numbered, wait)


@router.delete("/versions/{version}", status_code=204)
async def delete_version(
    session: str, graph: str, version: int, services: ServicesDep, force: bool = False
) -> None:
    """The version that serves, or one that a flow pins, needs `force`."""
    await services.graphs.delete_version(session, graph, version, force=force)


@router.put("/pin")
async def pin_version(session: str, graph: str, body: Pin, services: ServicesDep) -> GraphView:
    """Serve this version, whatever is uploaded later."""
    await services.graphs.pin(session, graph, body.version)
    return await get_graph(session, graph, services)


@router.delete("/pin")
async def unpin_version(session: str, graph: str, services: ServicesDep) -> GraphView:
    """Serve the newest compiled version again."""
    await services.graphs.pin(session, graph, None)
    return await get_graph(session, graph, services)


@router.post("/rollback")
async def roll_back(session: str, graph: str, services: ServicesDep) -> GraphView:
    """Pin the compiled version before the one that serves."""
    await services.graphs.roll_back(session, graph)
    return await get_graph(session, graph, services)


@router.post("/prune")
async def prune_versions(
    session: str, graph: str, services: ServicesDep, body: Prune | None = None
) -> GraphView:
    """Keep the newest working versions, the one that serves, and those that flows pin."""
    await services.graphs.prune(session, graph, (body or Prune(keep=1)).keep)
    return await get_graph(session, graph, services)
