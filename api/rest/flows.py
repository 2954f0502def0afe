"""Routes that add, compile, describe, load and remove flows."""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import msgspec
from fastapi import Request, Response

from api import openapi
from api.context import ContextDep, ServicesDep, new_router
from api.rest.paths import VersionNumber
from api.rest.schemas import JobView, Pin, Prune, WindowDep
from api.rest.upload_body import FormFields, read_upload
from api.rest.upload_parameters import VersionInPath, VersionRequestDep, describe_unchanged
from app.compiler.signature import TensorSpec
from app.flow.definition import Definition
from app.services.builds import raise_unless_compiled
from app.services.flow_summary import FlowSummary, summarize
from app.services.flows import FlowStatus
from app.services.graphs import GraphState
from app.services.job_table import Job
from app.services.records import Failure, Page

FLOWS = "/sessions/{session}/flows"
FLOW = FLOWS + "/{flow}"

router = new_router("flows")

_FORM = FormFields("definition", "files", None)


@dataclass(frozen=True)
class FlowView:
    """From `state` on it describes `version`, by default the one that answers requests."""

    name: str
    session: str
    version: int
    latest_version: int
    pinned_version: int | None
    job: JobView | None
    state: GraphState
    created_at: datetime
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    definition: dict[str, Any]
    files: list[str]
    needs_rebuild: bool
    rebuild_reason: str | None
    error: Failure | None

    @classmethod
    def of(cls, status: FlowStatus, job: Job | None) -> "FlowView":
        version, resolution = status.version, status.resolution
        return cls(
            name=version.name,
            session=version.session,
            version=version.number,
            latest_version=status.flow.latest.number,
            pinned_version=status.flow.pinned.number if status.flow.pinned else None,
            job=JobView.of(job) if job else None,
            state=status.state,
            created_at=version.created_at,
            inputs=resolution.plan.signature.inputs if resolution else (),
            outputs=resolution.plan.signature.outputs if resolution else (),
            definition=msgspec.to_builtins(version.definition),
            files=list(version.files),
            needs_rebuild=status.rebuild_reason is not None,
            rebuild_reason=status.rebuild_reason,
            error=status.error,
        )


@router.get(FLOWS)
async def list_flows(session: str, services: ServicesDep, window: WindowDep) -> Page[FlowView]:
    page = services.flows.page(session, window)
    jobs = [await services.flows.last_job(session, each.flow.latest.name) for each in page.items]
    return Page(list(map(FlowView.of, page.items, jobs)), page.total)


@router.put(FLOW, status_code=201, openapi_extra=openapi.flow_upload(Definition))
async def add_flow(
    session: str,
    flow: str,
    request: Request,
    response: Response,
    context: ContextDep,
    version_request: VersionRequestDep,
    wait: bool = False,
) -> FlowView:
    """Add a flow, or a new version of it. The old version serves until the new one is ready."""
    services = context.services
    services.flows.check_target(session, flow)
    with services.uploads.staging() as staging:
        form = await read_upload(request, staging, context.upload_limit, _FORM)
        is_new, job = await services.flows.add(
            session, flow, form.model, form.external, version_request
        )
    response.status_code = 201 if is_new else 200
    if job and wait:
        job = await services.jobs.wait(job.id)
        raise_unless_compiled(job)
    return FlowView.of(services.flows.status(services.catalog.flow(session, flow)), job)


@router.get(FLOW)
async def get_flow(
    session: str, flow: str, services: ServicesDep, version: VersionNumber = None
) -> FlowView:
    job = await services.flows.last_job(session, flow)
    return FlowView.of(services.flows.status(services.catalog.flow(session, flow), version), job)


@router.delete(FLOW, status_code=204)
async def delete_flow(session: str, flow: str, services: ServicesDep, force: bool = False) -> None:
    """Remove a flow. Transactions that are under way finish."""
    await services.flows.delete(session, flow, force=force)


@router.post(
    FLOW + "/compile",
    status_code=202,
    responses={200: {"model": JobView, "description": "The job has succeeded, under `wait`."}},
)
async def compile_flow(
    session: str,
    flow: str,
    response: Response,
    services: ServicesDep,
    wait: bool = False,
    version: VersionNumber = None,
) -> JobView:
    """Compile every stage that is not cached, without loading the flow."""
    job = await services.flows.compile(session, flow, version)
    if wait:
        job = await services.jobs.wait(job.id)
        raise_unless_compiled(job)
        response.status_code = 200
    return JobView.of(job)


@router.post(FLOW + "/load")
async def load_flow(
    session: str, flow: str, services: ServicesDep, version: VersionNumber = None
) -> FlowView:
    """Load the flow's graphs and start its functions, compiling first if need be."""
    deployments = services.flows.deployments
    await deployments.ready(deployments.live_of(services.catalog.flow(session, flow), version))
    return await get_flow(session, flow, services, version)


@router.post(FLOW + "/unload")
async def unload_flow(session: str, flow: str, services: ServicesDep) -> FlowView:
    """Flush the flow and stop its functions. Results can still be fetched."""
    await services.flows.deployments.unload(session, flow)
    return await get_flow(session, flow, services)


@router.get(FLOW + "/summary")
async def get_flow_summary(
    session: str, flow: str, services: ServicesDep, version: VersionNumber = None
) -> FlowSummary:
    return summarize(services.flows.status(services.catalog.flow(session, flow), version))


@dataclass(frozen=True)
class FlowVersionView:
    version: int
    state: GraphState
    serving: bool
    error: Failure | None
    created_at: datetime

    @classmethod
    def of(cls, status: FlowStatus) -> "FlowVersionView":
        version = status.version
        serving = version is status.flow.serving
        return cls(version.number, status.state, serving, status.error, version.created_at)


@router.get(FLOW + "/versions")
async def list_flow_versions(
    session: str, flow: str, services: ServicesDep, window: WindowDep
) -> Page[FlowVersionView]:
    found = services.catalog.flow(session, flow)
    statuses = [services.flows.status(found, each.number) for each in window.of(found.versions)]
    return Page(list(map(FlowVersionView.of, statuses)), len(found.versions))


@router.put(
    FLOW + "/versions/{version}",
    status_code=201,
    responses=describe_unchanged(FlowView),
    openapi_extra=openapi.flow_upload(Definition),
)
async def add_flow_version(
    session: str,
    flow: str,
    version: VersionInPath,
    request: Request,
    response: Response,
    context: ContextDep,
    version_request: VersionRequestDep,
    wait: bool = False,
) -> FlowView:
    """Add the version with this number. If it exists, other content gets 409."""
    numbered = replace(version_request, number=version)
    return await add_flow(session, flow, request, response, context, numbered, wait)


@router.delete(FLOW + "/versions/{version}", status_code=204)
async def delete_flow_version(
    session: str, flow: str, version: int, services: ServicesDep, force: bool = False
) -> None:
    """The version that serves, or one that a flow pins, needs `force`."""
    await services.flows.versions.delete(session, flow, version, force=force)


@router.put(FLOW + "/pin")
async def pin_flow(session: str, flow: str, body: Pin, services: ServicesDep) -> FlowView:
    """Serve this version, whatever is uploaded later. It is compiled first if need be."""
    await services.flows.versions.pin(session, flow, body.version)
    return await get_flow(session, flow, services)


@router.delete(FLOW + "/pin")
async def unpin_flow(session: str, flow: str, services: ServicesDep) -> FlowView:
    """Serve the newest compiled version again."""
    await services.flows.versions.pin(session, flow, None)
    return await get_flow(session, flow, services)


@router.post(FLOW + "/rollback")
async def roll_back_flow(session: str, flow: str, services: ServicesDep) -> FlowView:
    """Pin the compiled version before the one that serves."""
    await services.flows.versions.roll_back(session, flow)
    return await get_flow(session, flow, services)


@router.post(FLOW + "/prune")
async def prune_flow(
    session: str, flow: str, services: ServicesDep, body: Prune | None = None
) -> FlowView:
    """Keep the newest working versions, the one that serves, and those that flows pin."""
    await services.flows.versions.prune(session, flow, body.keep if body else 1)
    return await get_flow(session, flow, services)
