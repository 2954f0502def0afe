"""Routes that add, change, compile, load and remove graphs."""

from collections.abc import Iterator
from dataclasses import replace
from typing import IO

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from api import openapi
from api.context import ContextDep, ServicesDep, new_router
from api.formats.run_body import RunBody
from api.rest.paths import GRAPH, GRAPHS, VersionDep, VersionNumber
from api.rest.runs import read_run
from api.rest.schemas import GraphView, JobView, Load, OptionsUpdate, WindowDep
from api.rest.upload_body import read_upload
from api.rest.upload_parameters import VersionRequestDep
from app.services.builds import raise_unless_compiled
from app.services.records import Page
from app.services.run_requests import check_example

router = new_router("graphs")


@router.get(GRAPHS)
async def list_graphs(session: str, services: ServicesDep, window: WindowDep) -> Page[GraphView]:
    return (await services.graphs.page(session, window)).map(GraphView.of)


@router.put(GRAPH, status_code=201, openapi_extra=openapi.UPLOAD_REQUEST)
async def add_graph(
    session: str,
    graph: str,
    request: Request,
    response: Response,
    context: ContextDep,
    version_request: VersionRequestDep,
    wait: bool = False,
) -> GraphView:
    """Add a graph, or a new version of it. The old version serves until the new one is ready."""
    services = context.services
    services.uploads.check_target(session, graph)
    with services.uploads.staging() as staging:
        upload = await read_upload(request, staging, context.upload_limit)
        is_new, job = await services.uploads.add(session, graph, upload, version_request)
    response.status_code = 201 if is_new else 200
    if job and wait:
        job = await services.jobs.wait(job.id)
        raise_unless_compiled(job)
    return GraphView.of(replace(await services.graphs.status(session, graph), job=job))


@router.get(GRAPH)
async def get_graph(session: str, graph: str, services: ServicesDep) -> GraphView:
    return GraphView.of(await services.graphs.status(session, graph))


@router.patch(GRAPH)
async def update_graph(
    session: str, graph: str, body: OptionsUpdate, services: ServicesDep
) -> GraphView:
    """Change options. If the code depends on one, the graph is rebuilt in the background."""
    await services.graphs.update(session, graph, body.options)
    return await get_graph(session, graph, services)


@router.delete(GRAPH, status_code=204)
async def delete_graph(
    session: str, graph: str, services: ServicesDep, force: bool = False
) -> None:
    """Remove a graph and all its versions. Requests that are running finish."""
    await services.graphs.delete(session, graph, force=force)


@router.post(
    GRAPH + "/compile",
    status_code=202,
    responses={200: {"model": JobView, "description": "The job has succeeded, under `wait`."}},
    openapi_extra=openapi.run_request(RunBody, required=False),
)
async def compile_graph(
    session: str,
    graph: str,
    request: Request,
    response: Response,
    context: ContextDep,
    wait: bool = False,
    version: VersionNumber = None,
) -> JobView:
    """A body like a run's gives example inputs: what they need is compiled too."""
    services, headers = context.services, dict(request.scope["headers"])
    body = await context.body_of(request)
    subject = services.graphs.to_compile(session, graph, version)
    example = await read_run(headers, body, subject, context.request_limit) if body else None
    if example:
        check_example(example, subject.signature)
    if example and example.inputs:
        job = await services.queued_runs.compile_with(subject, example)
    else:
        job = await services.graphs.compile(session, graph, version)
    if wait:
        job = await services.jobs.wait(job.id)
        raise_unless_compiled(job)
        response.status_code = 200
    return JobView.of(job)


@router.post(GRAPH + "/load")
async def load_graph(
    session: str,
    graph: str,
    services: ServicesDep,
    body: Load | None = None,
    version: VersionNumber = None,
) -> GraphView:
    """Load the graph, compiling it if need be. Options given here are kept, as by PATCH."""
    async with services.streams.in_order(session, body.stream if body else None):
        if body and body.options:
            await services.graphs.update(session, graph, body.options, version)
        await services.graphs.load(session, graph, version)
    return await get_graph(session, graph, services)


@router.post(GRAPH + "/unload")
async def unload_graph(session: str, graph: str, services: ServicesDep) -> GraphView:
    await services.graphs.unload(session, graph)
    return await get_graph(session, graph, services)


@router.get(GRAPH + "/export", response_class=Response, responses=openapi.BYTES_RESPONSES)
async def export_graph(version: VersionDep, services: ServicesDep) -> Response:
    """A zip of the compiled graph with its model, for `graphkiln import` on another server."""
    file = await services.exports.export(version)
    headers = {"content-disposition": f'attachment; filename="{version.graph}.graphkiln"'}
    return StreamingResponse(_pieces(file), headers=headers, media_type=openapi.OCTETS)


def _pieces(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        yield from iter(lambda: file.read(1 << 20), b"")
