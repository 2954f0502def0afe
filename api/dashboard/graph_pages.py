"""The pages of one graph. They describe the version that serves."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, Path, Response

from api.context import ServicesDep, new_router
from api.dashboard.dependencies import RECENT, DefaultOptionsDep, TrafficDep
from api.dashboard.memory_plot import plots_of
from api.dashboard.option_form import option_fields
from api.dashboard.picture import draw
from api.dashboard.region_map import region_maps
from api.dashboard.rendering import page
from api.dashboard.try_form import input_fields
from api.rest.paths import GRAPH, VersionDep
from api.rest.queries import FlagsDep
from api.rest.schemas import LARGEST_NUMBER
from app.errors import GraphkilnError
from app.runtime.reports import DebugFlag, TaskReport
from app.services.graphs import GraphStatus
from app.services.holdings import BaseKind
from app.services.job_table import JobFilter, JobKind
from app.services.profiles import PLAIN_LOOPS
from app.services.records import Window

router = new_router("dashboard", GRAPH)

_LARGEST_TENSORS = 10
_ALL = Window(0, LARGEST_NUMBER)


class _Pages:
    """Renders the tabs of one graph under its heading."""

    def __init__(self, status: GraphStatus) -> None:
        self.version = status.graph.serving
        self._status = status

    @property
    def is_compiled(self) -> bool:
        return self.version.serving_options is not None

    def show(self, tab: str, **values: Any) -> Response:
        job = self._status.job
        # While the epoch stays the same, what a tab shows of the compiled code still holds.
        ended = job.id if job and job.finished else ""
        epoch = f"{self.version.id} {self.is_compiled} {ended}"
        return page(
            f"graph/{tab}.html", status=self._status, version=self.version, epoch=epoch, **values
        )

    def uncompiled(self, trouble: str | None = None) -> Response:
        return self.show("uncompiled", trouble=trouble)


async def _pages(session: str, graph: str, services: ServicesDep) -> _Pages:
    return _Pages(await services.graphs.status(session, graph))


_PagesDep = Annotated[_Pages, Depends(_pages)]


@router.get("/live")
async def live(pages: _PagesDep, traffic: TrafficDep) -> Response:
    return pages.show("live", load=traffic(pages.version))


@router.get("")
async def summary(pages: _PagesDep, services: ServicesDep, traffic: TrafficDep) -> Response:
    version = pages.version
    if not pages.is_compiled:
        return pages.uncompiled()
    try:
        found = await services.queries.summary(version)
    except GraphkilnError as error:
        return pages.uncompiled(error.detail)
    jobs = await services.jobs.page(JobFilter(version.session, version.graph), RECENT)
    return pages.show("summary", summary=found, jobs=jobs, load=traffic(version))


@router.get("/picture")
async def picture(pages: _PagesDep, services: ServicesDep) -> Response:
    if not pages.is_compiled:
        return pages.uncompiled()
    flags = frozenset({DebugFlag.TASKS, DebugFlag.KERNELS})
    dump = await services.queries.debug(pages.version, flags)
    heavy = {kernel.id for kernel in dump.kernels or () if kernel.kind != PLAIN_LOOPS}
    # Thousands of boxes take long enough to hold up the runs on the event loop.
    return await asyncio.to_thread(
        lambda: pages.show("picture", picture=draw(dump.tasks or (), heavy))
    )


@router.get("/tasks/{number}")
async def task(
    number: Annotated[int, Path(ge=0, le=LARGEST_NUMBER)],
    version: VersionDep,
    services: ServicesDep,
) -> Response:
    return page("graph/task.html", task=await services.queries.task(version, number))


@router.get("/memory")
async def memory(pages: _PagesDep, services: ServicesDep, slice: int | None = None) -> Response:
    version = pages.version
    if not pages.is_compiled:
        return pages.uncompiled()
    dump = await services.queries.debug(version, frozenset({DebugFlag.PLAN}))
    plots = plots_of(dump)
    regions = services.regions.page(version.session, _ALL).items
    used = [region for region in regions if version.graph in region.used_by]
    return await asyncio.to_thread(
        pages.show,
        "memory",
        summary=await services.queries.summary(version),
        plots=plots,
        plot=max(plots, key=lambda plot: (plot.slice == slice, plot.planned), default=None),
        largest=sorted(dump.plan or (), key=lambda buffer: -buffer.bytes)[:_LARGEST_TENSORS],
        bases=services.bases.get(version.session, version.graph),
        regions=regions,
        devices=services.catalog.cluster.devices.values(),
        maps=region_maps(services, version.session, used),
        kinds=BaseKind,
    )


@dataclass(frozen=True)
class _Unfused:
    reason: str
    tasks: list[TaskReport]
    bytes: int


def _unfused(tasks: Iterable[TaskReport]) -> list[_Unfused]:
    """By reason, with what writes the most bytes first."""
    groups: defaultdict[str, list[TaskReport]] = defaultdict(list)
    for each in sorted(tasks, key=_written, reverse=True):
        if each.not_fused and each.frame == "main":
            groups[each.not_fused].append(each)
    found = (_Unfused(why, group, sum(map(_written, group))) for why, group in groups.items())
    return sorted(found, key=lambda group: -group.bytes)


def _written(report: TaskReport) -> int:
    return sum(buffer.bytes for buffer in report.writes)


@router.get("/compiler")
async def compiler(pages: _PagesDep, services: ServicesDep) -> Response:
    if not pages.is_compiled:
        return pages.uncompiled()
    dump = await services.queries.debug(pages.version, frozenset({DebugFlag.TASKS}))
    found = await services.queries.summary(pages.version)
    return pages.show("compiler", summary=found, unfused=_unfused(dump.tasks or ()))


@router.get("/profile")
async def profile(pages: _PagesDep) -> Response:
    return pages.show("profile") if pages.is_compiled else pages.uncompiled()


@router.post("/profile")
async def profiled(
    version: VersionDep, services: ServicesDep, measure_device: bool = False
) -> Response:
    found = await services.profiles.profile(version, measure_device=measure_device)
    return page("graph/profiled.html", version=version, profile=found)


@router.get("/verify")
async def verify(pages: _PagesDep, services: ServicesDep, job: str | None = None) -> Response:
    wanted = JobFilter(pages.version.session, pages.version.graph, JobKind.VERIFY)
    jobs = await services.jobs.page(wanted, RECENT)
    shown = await services.jobs.get(job) if job else next(iter(jobs.items), None)
    report, trouble = None, None
    try:
        if shown and shown.finished:
            report = await services.verifications.report(shown.id)
    except GraphkilnError as error:
        trouble = shown.error.detail if shown and shown.error else error.detail
    return pages.show("verify", jobs=jobs, job=shown, report=report, trouble=trouble)


@router.get("/try")
async def try_it(pages: _PagesDep) -> Response:
    options = pages.version.options.values
    needs_sequence = bool(options.write_variables) and options.state == "sequence"
    return pages.show("try", fields=input_fields(pages.version), needs_sequence=needs_sequence)


@router.get("/debug")
async def debug(pages: _PagesDep, flags: FlagsDep) -> Response:
    if not pages.is_compiled:
        return pages.uncompiled()
    return pages.show("debug", flags=flags, all_flags=DebugFlag)


@router.get("/settings")
async def settings(
    pages: _PagesDep, services: ServicesDep, defaults: DefaultOptionsDep
) -> Response:
    inherited = defaults | services.catalog.session(pages.version.session).options
    return pages.show("settings", fields=option_fields(pages.version.own_options, inherited))
