"""Compile jobs of flows: every stage at once, each cached by its content."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass

from app.errors import GraphkilnError
from app.flow.errors import FlowError, at_stage, combined
from app.flow.function_starts import check_function
from app.flow.hosts import Hosts
from app.flow.placement import Site
from app.flow.plan import GraphUse, Stage
from app.services import flow_resolution, flow_rows, job_table
from app.services.builds import Builds, raise_unless_compiled
from app.services.catalog import Catalog, Edit
from app.services.deployment import Workers
from app.services.errors import CompileError
from app.services.flow_resolution import Resolution
from app.services.flow_rows import FailedFlowBuild, FlowBuild, FlowVersion
from app.services.job_table import Job, JobKind, stored_form
from app.services.jobs import ActiveJob, Jobs
from app.services.records import Failure
from app.services.wired_runs import Wires
from app.store import Store
from app.workers.cluster import Device
from app.workers.function_messages import FunctionSpec
from models.tables import FlowVersionRow

_CHECKS_AT_ONCE = 4


@dataclass(frozen=True)
class FlowTools:
    """What compiling and loading a flow draw on."""

    wires: Wires
    jobs: Jobs
    builds: Builds
    workers: Workers
    functions_dir: str | None
    wake_janitor: Callable[[], None]

    @property
    def catalog(self) -> Catalog:
        return self.wires.catalog

    @property
    def store(self) -> Store:
        return self.wires.store


def queue_compile(edit: Edit, row: FlowVersionRow) -> Job:
    job = job_table.insert_for_flow(edit.db, row)
    edit.new_jobs.append(job)
    return job


class FlowBuilds:
    def __init__(self, tools: FlowTools) -> None:
        self._tools = tools
        self._catalog = tools.catalog
        self._checked: dict[FunctionSpec, int] = {}
        """The bytes that each needed to start."""
        self._checking = asyncio.Semaphore(_CHECKS_AT_ONCE)
        self.standing_by: Callable[[Resolution], AbstractAsyncContextManager[object]] = nullcontext
        """Entered around the moment at which a version becomes compiled."""
        tools.jobs.handle(JobKind.COMPILE_FLOW, self._compile)

    def resolve(self, version: FlowVersion) -> Resolution:
        tools = self._tools
        return flow_resolution.resolve(version, tools.catalog, tools.store, tools.functions_dir)

    def job_on(self, version: FlowVersion) -> Job | None:
        jobs = self._tools.jobs.active(JobKind.COMPILE_FLOW)
        return next((job for job in jobs if job.arguments["id"] == version.id), None)

    async def start(self, version: FlowVersion) -> Job:
        def queue(edit: Edit) -> Job:
            return queue_compile(edit, flow_rows.version_row(edit.db, version))

        return self.job_on(version) or await self._catalog.edit(queue)

    async def ready(self, session: str, name: str, number: int | None) -> Resolution:
        """A version, by default the one that serves, compiled now if what it uses has changed."""
        tried: tuple[Resolution, Job] | None = None
        while True:
            resolution = self.resolve(self._catalog.flow(session, name).version(number))
            if resolution.rebuild_reason is None:
                return resolution
            if error := error_of(resolution):
                raise CompileError(f"The flow's compile failed: {error.detail}", error.code)
            if tried and tried[0].identity == resolution.identity:
                raise_unless_compiled(tried[1])
            job = await self.start(resolution.version)
            tried = resolution, await self._tools.jobs.wait(job.id)

    async def _compile(self, active: ActiveJob) -> None:
        job = active.job
        active.report(0, "checking")
        versions = self._catalog.flow(job.session, job.graph).versions
        version = next((each for each in versions if each.id == job.arguments["id"]), None)
        if version is None:
            raise CompileError(f"Version {job.version} was deleted.", "version_not_found")
        resolution = self.resolve(version)
        held = {file for graph in resolution.graphs.values() for file in graph.files}
        try:
            with self._tools.store.holding(held | resolution.files):
                compiled = await self._compile_stages(resolution, active)
                async with self.standing_by(resolution):
                    await self._record(version, FlowBuild(resolution.uses, compiled))
        except FlowError as error:
            await self._record(version, FailedFlowBuild(resolution.uses, Failure.of(error)))
            raise

    async def _compile_stages(self, resolution: Resolution, active: ActiveJob) -> tuple[str, ...]:
        """The names of those that were not cached."""
        stages = list(resolution.plan.all_stages())
        sites = resolution.placement.sites
        keys = {stage.name: (stage.work, sites[stage.name].tiers) for stage in stages}
        distinct = {keys[stage.name]: stage for stage in stages}
        outcomes: dict[object, bool | Exception] = {}

        async def attempt(stage: Stage) -> None:
            try:
                outcomes[keys[stage.name]] = await self._compile_stage(stage, resolution)
            except GraphkilnError as error:
                outcomes[keys[stage.name]] = error
            active.report(len(outcomes) / len(distinct), stage.name)

        await asyncio.gather(*map(attempt, distinct.values()))
        errors = [
            at_stage(stage.name, outcome)
            for stage in stages
            if isinstance(outcome := outcomes[keys[stage.name]], Exception)
        ]
        if errors:
            raise combined(errors)
        return tuple(stage.name for stage in stages if not outcomes[keys[stage.name]])

    async def _compile_stage(self, stage: Stage, resolution: Resolution) -> bool:
        """Whether it was cached."""
        tools, work, site = self._tools, stage.work, resolution.placement.sites[stage.name]
        if isinstance(work, GraphUse):
            graph = resolution.graphs[work.key]
            source = tools.builds.source(graph, graph.options.compile)
            outcomes = [await tools.builds.compile_for(source, each) for each in _by_target(site)]
            return all(done.cache_hit for _, done in outcomes)
        cached = work in self._checked
        await self.function_bytes(stage, site)
        return cached

    async def function_bytes(self, stage: Stage, site: Site) -> int:
        """What a process needs to start. Raises whatever keeps it from starting."""
        assert isinstance(stage.work, FunctionSpec)
        if stage.work not in self._checked:
            hosts = Hosts(self._tools.workers.cluster, {stage.name: site})
            async with self._checking:
                size = await check_function(stage, hosts.choose(stage.name, 0).node)
            self._checked[stage.work] = size
        return self._checked[stage.work]

    async def _record(self, version: FlowVersion, outcome: FlowBuild | FailedFlowBuild) -> None:
        def record(edit: Edit) -> None:
            row = edit.db.get(FlowVersionRow, version.id)
            if row is None:
                return
            if isinstance(outcome, FlowBuild):
                row.build, row.failure = stored_form(outcome), None
            else:
                row.failure = stored_form(outcome)
            edit.save_flow(row.session, row.name)

        await self._catalog.edit(record)


def _by_target(site: Site) -> list[Sequence[Sequence[Device]]]:
    """Named devices all get their code now, so that a spare need not wait for a compile."""
    kinds: dict[str, list[Device]] = {}
    for device in site.devices:
        if site.named and device.healthy:
            kinds.setdefault(device.target_digest, []).append(device)
    return [[devices] for devices in kinds.values()] or [site.tiers]


def error_of(resolution: Resolution) -> Failure | None:
    """Why it cannot be compiled as things stand."""
    failed = resolution.version.failed_build
    return failed.error if failed and failed.uses == resolution.uses else None
