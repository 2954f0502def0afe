"""Runs as jobs: their inputs are stored until they end, and their outputs for a while after."""

import uuid
from contextlib import ExitStack
from typing import NoReturn

from app.services.builds import Builds, compile_arguments
from app.services.errors import ConflictError
from app.services.job_files import JobFiles
from app.services.job_table import Job, JobKind
from app.services.jobs import ActiveJob, Jobs
from app.services.records import Failure, Version
from app.services.run_requests import RunRequest
from app.services.runs import Runs
from app.services.wired_runs import WiredRun, Wires, read_only_wiring
from app.workers import messages
from app.workers.tensors import Tensor


class QueuedRuns:
    def __init__(self, wires: Wires, jobs: Jobs, builds: Builds, runs: Runs) -> None:
        self._wires = wires
        self._catalog = wires.catalog
        self._files = JobFiles(wires.catalog, jobs, wires.store)
        self._builds = builds
        self._runs = runs
        self._wired: dict[str, WiredRun] = {}
        """By a token in the job's arguments, which no later server process knows."""
        jobs.handle(JobKind.RUN, self._run)
        jobs.handle(JobKind.COMPILE, self._compile)

    async def submit(self, version: Version, request: RunRequest, runner: str | None) -> Job:
        """`runner` stands for the run token that may read the job, if one has queued it."""
        with ExitStack() as held:
            wired = held.enter_context(self._runs.admit(version, request))
            arguments = {"runner": runner}
            if wired and (version.variables or request.is_wired):
                token = uuid.uuid4().hex
                self._wired[token] = wired
                arguments |= {"token": token, "stream": request.stream}
                held.callback(self._wired.pop, token)
            return await self._files.queue(JobKind.RUN, version, arguments, request, held)

    async def outputs(self, job_id: str) -> list[Tensor]:
        found: list[Tensor] = await self._files.result(job_id, JobKind.RUN, list[Tensor], "outputs")
        return found

    async def _run(self, active: ActiveJob) -> str:
        job = active.job
        token = job.arguments.get("token")
        if token is not None and token not in self._wired:
            self._interrupt(job)
        request = await self._files.read(job.file, RunRequest)
        active.report(0, "running")
        wired = self._wired.get(token or "")
        outputs = await self._runs.execute(self._catalog.subject(job), request, wired)
        return await self._files.write(outputs, active.resources)

    def _interrupt(self, job: Job) -> NoReturn:
        error = ConflictError(
            "The server stopped before this run ended. It used variables, regions or a stream, so "
            "it cannot safely run again.",
            "interrupted",
        )
        self._catalog.subject(job)
        if stream := self._catalog.holdings(job.session).streams.get(job.arguments["stream"]):
            self._wires.streams.fail(stream, Failure.of(error))
        raise error

    async def compile_with(self, version: Version, example: RunRequest) -> Job:
        """Compile, then run the example, so that all slices and variants that it needs exist."""
        # No other caller's compile joins this job, which may fail for its example alone.
        arguments = compile_arguments(version) | {"example": True}
        with ExitStack() as held:
            return await self._files.queue(JobKind.COMPILE, version, arguments, example, held)

    async def _compile(self, active: ActiveJob) -> None:
        await self._builds.compile(active)
        if active.job.file:
            active.report(0.9, "running the example")
            example = await self._files.read(active.job.file, RunRequest)
            deployment = await self._wires.deployments.get(self._catalog.subject(active.job))
            with ExitStack() as held:
                wiring = read_only_wiring(self._wires, deployment.version, example.inputs, held)
                await deployment.call(messages.Run, example.inputs, [], example.priority, wiring)
