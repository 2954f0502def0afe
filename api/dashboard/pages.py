"""The pages about the whole server: the overview, the jobs and the API's documentation."""

from fastapi import Response

from api.context import ServicesDep, new_router
from api.dashboard.dependencies import RECENT, OriginDep, TrafficDep, WindowDep
from api.dashboard.rendering import page
from app.services.job_table import JobFilter, JobKind, JobState

router = new_router("dashboard")


@router.get("/")
async def overview(
    services: ServicesDep, window: WindowDep, traffic: TrafficDep, origin: OriginDep, name: str = ""
) -> Response:
    return page(
        "overview.html",
        devices=await services.devices.describe(),
        sessions=services.catalog.sessions(),
        graphs=await services.graphs.page(None, window, name.strip()),
        jobs=await services.jobs.page(JobFilter(), RECENT),
        traffic=traffic,
        window=window,
        name=name,
        origin=origin,
    )


@router.get("/jobs")
async def all_jobs(
    services: ServicesDep, window: WindowDep, graph: str = "", kind: str = "", state: str = ""
) -> Response:
    wanted = JobFilter(
        graph=graph.strip(),
        kind=next((each for each in JobKind if each == kind), None),
        state=next((each for each in JobState if each == state), None),
    )
    return page(
        "jobs.html",
        jobs=await services.jobs.page(wanted, window),
        window=window,
        query={"graph": graph, "kind": kind, "state": state},
        kinds=JobKind,
        states=JobState,
    )


@router.get("/docs")
async def api_docs() -> Response:
    return page("docs.html")
