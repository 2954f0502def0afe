"""The pages about flows."""

from fastapi import Response

from api.context import ServicesDep, new_router
from api.dashboard.dependencies import RECENT, WindowDep
from api.dashboard.flow_picture import draw
from api.dashboard.rendering import page
from api.rest.flows import FLOW
from app.services.flow_summary import summarize
from app.services.job_table import JobFilter, JobKind

router = new_router("dashboard")


@router.get("/flows")
async def all_flows(services: ServicesDep, window: WindowDep) -> Response:
    flows = services.flows
    return page(
        "flows.html", flows=flows.page(None, window), live=flows.deployments.live, window=window
    )


@router.get(FLOW)
async def one_flow(session: str, flow: str, services: ServicesDep) -> Response:
    jobs = await services.jobs.page(JobFilter(session, flow, JobKind.COMPILE_FLOW), RECENT)
    status = services.flows.status(services.catalog.flow(session, flow))
    summary = summarize(status) if status.resolution or status.live.loaded else None
    recent = RECENT.of(status.flow.versions[::-1])
    return page(
        "flow.html",
        status=status,
        stats=status.live.stats,
        versions=[services.flows.status(status.flow, each.number) for each in recent],
        summary=summary,
        picture=draw(summary) if summary else None,
        jobs=jobs,
    )
