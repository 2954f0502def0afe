"""Routes that run a graph, at once or as a job."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated, Any

import msgspec
from fastapi import Depends, Query, Request, Response

from api import openapi
from api.context import Context, ContextDep, new_router
from api.formats import pictures, run_body, run_form
from api.rest.paths import GRAPH, VersionNumber
from api.rest.schemas import JobView
from api.wire import Headers, Reply, SizeLimit
from app.services.run_requests import LONGEST_SEQUENCE_ID, RunRequest
from app.system import usable_cores

router = new_router("runs", GRAPH)

_DECODERS = ThreadPoolExecutor(usable_cores(), "pictures")
"""A small file may decode to a large picture, so only as many do as there are cores."""
_REQUEST = openapi.run_request(run_body.RunBody)


async def _overrides(
    outputs: Annotated[list[str] | None, Query()] = None,
    priority: Annotated[int | None, Query(ge=1, le=run_body.LOWEST_PRIORITY)] = None,
    timeout_seconds: Annotated[
        float | None, Query(gt=0, le=run_body.LONGEST_TIMEOUT_SECONDS)
    ] = None,
    sequence_id: Annotated[str | None, Query(max_length=LONGEST_SEQUENCE_ID)] = None,
    sequence_start: bool | None = None,
    sequence_end: bool | None = None,
    stream: str | None = None,
) -> dict[str, Any]:
    """The fields of a JSON body that other bodies have no place for."""
    given = {
        "outputs": outputs,
        "priority": priority,
        "timeout_seconds": timeout_seconds,
        "sequence_id": sequence_id,
        "sequence_start": sequence_start,
        "sequence_end": sequence_end,
        "stream": stream,
    }
    return {name: value for name, value in given.items() if value is not None}


OverridesDep = Annotated[dict[str, Any], Depends(_overrides)]


async def read_run(
    headers: Headers, body: bytes, model: run_form.Takes, limit: SizeLimit
) -> RunRequest:
    """A run's body, in any of its forms."""
    content_type = headers.get(b"content-type", b"")
    if content_type[:19].lower() == run_form.FORM:
        decode = partial(run_form.read_form, body, content_type)
    elif body.startswith(pictures.MAGIC):
        decode = partial(run_form.read_picture, body)
    else:
        return run_body.read_request(body, model.interface, limit)
    with limit.backlog.share() as count:
        count(len(body))
        return await asyncio.get_running_loop().run_in_executor(_DECODERS, decode, model, limit)


@router.post("/run", openapi_extra=_REQUEST, responses=openapi.RUN_RESPONSES)
async def run_graph(
    session: str,
    graph: str,
    request: Request,
    context: ContextDep,
    overrides: OverridesDep,
    version: VersionNumber = None,
) -> Response:
    """Run the graph, loading and compiling it first if need be."""
    headers = dict(request.scope["headers"])
    body = await context.body_of(request)
    return (await answer_run(context, headers, body, session, graph, version, overrides)).response()


async def answer_run(
    context: Context,
    headers: Headers,
    body: bytes,
    session: str,
    graph: str,
    number: int | None = None,
    overrides: dict[str, Any] | None = None,
) -> Reply:
    version = context.services.catalog.graph(session, graph).version(number)
    request = await read_run(headers, body, version, context.request_limit)
    if overrides:
        request = msgspec.structs.replace(request, **overrides)
    outputs = await context.services.runs.run(
        version, context.access.caller(headers).confine(request)
    )
    return run_body.write_outputs(outputs, run_body.wants_npz(headers, body))


@router.post("/runs", status_code=202, openapi_extra=_REQUEST)
async def queue_run(
    session: str,
    graph: str,
    request: Request,
    context: ContextDep,
    overrides: OverridesDep,
    version: VersionNumber = None,
) -> JobView:
    """Queue a run. Its outputs are at `/jobs/{job}/outputs` once it has succeeded."""
    headers = dict(request.scope["headers"])
    body = await context.body_of(request)
    subject = context.services.catalog.graph(session, graph).version(version)
    run = await read_run(headers, body, subject, context.request_limit)
    caller = context.access.caller(headers)
    run = caller.confine(msgspec.structs.replace(run, **overrides))
    return JobView.of(await context.services.queued_runs.submit(subject, run, caller.runner))
