"""Compile jobs: when one is queued, and what its outcome does to a version."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec

from app.compiler.options import CompileOptions
from app.compiler.source import ModelFiles, model_digest
from app.errors import GraphkilnError
from app.integrity import DamagedFileError
from app.runtime.jit import GraphSource, Product
from app.services import base_rules, job_table, placing
from app.services.catalog import Catalog, Edit, deleted
from app.services.errors import CompileError, ConflictError
from app.services.job_table import Job, JobKind, JobState, stored_form
from app.services.jobs import ActiveJob, Jobs
from app.services.records import Build, FailedBuild, Failure, Graph, Version
from app.store import Store
from app.workers.cluster import Cluster, Device, all_down, first_healthy
from app.workers.compilers import Lane, ProgressHandler
from app.workers.device_names import AUTO
from app.workers.errors import DeviceDownError, DiskFullError
from app.workers.messages import Compile, Compiled
from models.tables import VersionRow


def compile_arguments(version: Version) -> dict[str, Any]:
    return {**stored_form(version.options.compile), "device": version.wanted.device}


def queue_compile(edit: Edit, version: Version) -> Job:
    """The job that compiles a version with its present options: a new one unless one is on it."""
    job = job_table.unfinished_compile(edit.db, version, compile_arguments(version))
    if job is None:
        job = job_table.insert(edit.db, JobKind.COMPILE, version, compile_arguments(version))
        edit.new_jobs.append(job)
    return job


def rebuild_if_stale(edit: Edit, graph: Graph) -> None:
    """Catch up the version that serves and those to come, unless they were only ever added."""
    for version in graph.versions.values():
        if version.number < graph.serving.number or version.error or not version.rebuild_reason:
            continue
        if version.build or version.failed_build or job_table.last_compiles(edit.db, [version.id]):
            queue_compile(edit, version)


def raise_unless_compiled(job: Job) -> None:
    for kind in (DamagedFileError, DeviceDownError, DiskFullError):
        if job.error and job.error.code == kind.code:
            raise kind(job.error.detail)
    if job.error:
        raise CompileError(f"The compile failed: {job.error.detail}", job.error.code)
    if job.state is not JobState.SUCCEEDED:
        raise ConflictError(f"The compile job {job.id} was cancelled.", "compile_cancelled")


def _folded_files(options: CompileOptions) -> set[str]:
    return {bound.value for bound in options.variables.values() if bound.value}


class Builds:
    def __init__(self, catalog: Catalog, jobs: Jobs, cluster: Cluster, store: Store) -> None:
        self._catalog = catalog
        self._jobs = jobs
        self._cluster = cluster
        self._store = store
        self._made_here: dict[int, CompileOptions] = {}

    def source(self, version: Version, options: CompileOptions) -> GraphSource:
        external = version.external_files
        files = ModelFiles(
            str(self._store.path(version.model_file)),
            {location: str(self._store.path(file)) for location, file in external.items()},
            model_digest(version.model_file, external),
        )
        values = {file: str(self._store.path(file)) for file in _folded_files(options)}
        return GraphSource(files, options, values, is_stored=True)

    def came_from_cache(self, version: Version, options: CompileOptions) -> bool:
        return self._made_here.get(version.id) != options

    async def start(self, version: Version) -> Job:
        def queue(edit: Edit) -> Job:
            row = edit.db.get(VersionRow, version.id)
            if row is None:
                raise deleted(version.graph, version.number)
            return queue_compile(edit, edit.read(row.graph).versions[row.number])

        return await self._catalog.edit(queue)

    async def ready(self, version: Version) -> Version:
        """The version once it has code that may answer, compiled now if need be."""
        while current := self._catalog.current(version):
            if current.serving_options is not None:
                return current
            if current.error:
                raise CompileError(
                    f"The compile of {current.label} failed: {current.error.detail}",
                    current.error.code,
                )
            job = await self._jobs.wait((await self.start(current)).id)
            latest = self._catalog.current(version)
            if latest and latest.wanted == current.wanted:
                raise_unless_compiled(job)
        raise deleted(version.graph, version.number)

    async def compile_for(
        self,
        source: GraphSource,
        tiers: Sequence[Sequence[Device]],
        on_progress: ProgressHandler | None = None,
    ) -> tuple[Device, Compiled]:
        """For the first healthy device, on its node. Others get their code when they load it."""
        for device in (each for tier in tiers for each in tier):
            if device.healthy:
                with suppress(DeviceDownError):
                    task = Compile(source, None, device.hardware.target)
                    return device, await device.node.compile(task, Lane.GRAPH, on_progress)
        raise all_down(tiers)

    def tiers(self, version: Version) -> list[list[Device]]:
        return placing.tiers(self._cluster, version)

    async def bring_home(self, version: Version) -> None:
        """Have the code of its last compile in the server's own cache."""
        assert version.build is not None
        devices = self._cluster.devices.values()
        if device := next((d for d in devices if d.target_digest == version.build.target), None):
            source = self.source(version, version.build.options)
            await self._cluster.home.fetch_code(source, device.hardware.target)

    def is_for_other_hardware(self, version: Version) -> bool:
        """Whether its devices have changed since it was compiled."""
        with suppress(GraphkilnError):
            targets = {device.target_digest for device in first_healthy(self.tiers(version))}
            return bool(targets and version.build and version.build.target not in targets)
        return False

    async def compile(self, active: ActiveJob) -> None:
        version, arguments = self._catalog.subject(active.job), active.job.arguments
        build = Build.here(
            msgspec.convert(arguments, CompileOptions), arguments.get("device", AUTO)
        )
        source = self.source(version, build.options)
        if _folded_files(build.options) != _folded_files(version.wanted.options):
            return  # The values have been replaced, which queued another job.
        if (build.device, build.options.precision) != (
            version.wanted.device,
            version.wanted.options.precision,
        ):
            return  # Likewise.
        tiers = self.tiers(version)
        try:
            with self._store.holding(source.values.keys()):
                device, done = await self.compile_for(source, tiers, active.report)
            if not done.cache_hit:
                self._made_here[version.id] = build.options
            await self._record(
                version, replace(build, target=device.target_digest), done.product, None
            )
        except (DamagedFileError, DiskFullError, DeviceDownError):
            raise  # No fault of the version's, so its next run tries again.
        except GraphkilnError as error:
            await self._record(version, build, None, Failure.of(error))
            raise

    async def _record(
        self, version: Version, build: Build, product: Product | None, error: Failure | None
    ) -> None:
        def record(edit: Edit) -> None:
            row = edit.db.get(VersionRow, version.id)
            before = row and edit.read(row.graph)
            if not row or not before or before.versions[row.number].wanted != build:
                return
            row.failure = stored_form(FailedBuild(build, error)) if error else None
            if not error:
                row.build, row.product = stored_form(build), stored_form(product)
            serving = edit.save(row.graph).serving
            if serving.id != before.serving.id:
                base_rules.check_usable(serving)  # So that the old version goes on serving.

        await self._catalog.edit(record)
