"""Routes for jobs."""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Depends, Request, Response
from fastapi.sse import EventSourceResponse

from api import openapi
from api.context import ContextDep, ServicesDep, new_router
from api.formats import run_body
from api.rest.schemas import JobView, WindowDep
from app.services.job_table import Job, JobFilter, JobKind, JobState
from app.services.records import Page

router = new_router("jobs", "/jobs")


async def _existing(job: str, request: Request, context: ContextDep) -> Job:
    found = await context.services.jobs.get(job)
    context.access.caller(dict(request.scope["headers"])).check_job(found)
    return found


JobDep = Annotated[Job, Depends(_existing)]


@router.get("")
async def list_jobs(
    services: ServicesDep,
    window: WindowDep,
    session: str | None = None,
    graph: str | None = None,
    kind: JobKind | None = None,
    state: JobState | None = None,
) -> Page[JobView]:
    """Newest first."""
    return (await services.jobs.page(JobFilter(session, graph, kind, state), window)).map(
        JobView.of
    )


@router.get("/{job}")
async def get_job(existing: JobDep, services: ServicesDep, wait: bool = False) -> JobView:
    return JobView.of(await services.jobs.wait(existing.id) if wait else existing)


@router.get("/{job}/events", response_class=EventSourceResponse)
async def watch_job(existing: JobDep, services: ServicesDep) -> AsyncIterator[JobView]:
    """Server-sent events: the job now and after each change, until it has ended."""
    async for job in services.jobs.watch(existing.id):
        yield JobView.of(job)


@router.post("/{job}/cancel")
async def cancel_job(existing: JobDep, services: ServicesDep) -> JobView:
    return JobView.of(await services.jobs.cancel(existing.id))


@router.get("/{job}/outputs", responses=openapi.RUN_RESPONSES)
async def get_job_outputs(
    existing: JobDep, request: Request, services: ServicesDep, wait: bool = False
) -> Response:
    """The outputs of a queued run, as JSON or, if Accept asks for it, as .npz."""
    if wait:
        await services.jobs.wait(existing.id)
    outputs = await services.queued_runs.outputs(existing.id)
    as_npz = run_body.wants_npz(dict(request.scope["headers"]))
    return run_body.write_outputs(outputs, as_npz).response()
