"""Verify jobs: a compile worker compares a version's compiled code with the host engine."""

from contextlib import ExitStack
from dataclasses import dataclass, replace

import msgspec

from app.compiler.options import CompileOptions
from app.runtime.findings import Verification
from app.services.builds import Builds
from app.services.catalog import Catalog
from app.services.job_files import JobFiles
from app.services.job_table import Job, JobKind
from app.services.jobs import ActiveJob, Jobs
from app.services.records import Version
from app.store import Store
from app.workers import messages
from app.workers.cluster import all_down, first_healthy
from app.workers.compilers import Lane
from app.workers.tensors import Tensor


@dataclass(frozen=True)
class _Arguments:
    options: CompileOptions
    tolerance: float | None


class Verifications:
    def __init__(self, catalog: Catalog, jobs: Jobs, builds: Builds, store: Store) -> None:
        self._catalog = catalog
        self._builds = builds
        self._store = store
        self._files = JobFiles(catalog, jobs, store)
        jobs.handle(JobKind.VERIFY, self._verify)

    async def submit(self, version: Version, inputs: list[Tensor], tolerance: float | None) -> Job:
        """`inputs` are the model's own, or none to have them generated."""
        arguments = _Arguments(_for_the_model_alone(version.options.compile), tolerance)
        with ExitStack() as held:
            return await self._files.queue(JobKind.VERIFY, version, arguments, inputs, held)

    async def report(self, job_id: str) -> Verification:
        found: Verification = await self._files.result(
            job_id, JobKind.VERIFY, Verification, "report"
        )
        return found

    async def _verify(self, active: ActiveJob) -> str:
        version = self._catalog.subject(active.job)
        arguments = msgspec.convert(active.job.arguments, _Arguments)
        tiers = self._builds.tiers(version)
        if (device := next(iter(first_healthy(tiers)), None)) is None:
            raise all_down(tiers)
        with self._store.holding(version.files), self._store.staging() as staging:
            task = messages.Verify(
                self._builds.source(version, arguments.options),
                await self._files.read(active.job.file, list[Tensor]),
                arguments.tolerance,
                str(staging.new_file().path.parent),
                device.hardware.target,
            )
            outcome = await device.node.compilers.perform(task, Lane.VERIFY, active.report)
        assert isinstance(outcome, messages.Verified)
        return await self._files.write(outcome.verification, active.resources)


def _for_the_model_alone(options: CompileOptions) -> CompileOptions:
    """The host engine has the file only, without variables or the preprocessing of images."""
    if options.variables or options.image_inputs:
        return CompileOptions(options.precision, specialize=options.specialize)
    return replace(options, state_outputs=())
