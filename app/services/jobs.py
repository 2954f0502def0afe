"""Carries out jobs, and lets callers watch, await and cancel them."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from app.services import job_table
from app.services.catalog import Catalog, Edit
from app.services.database import Database
from app.services.errors import ConflictError
from app.services.job_table import Job, JobFilter, JobKind, JobState
from app.services.records import Failure, Page, Window
from app.services.tasks import Background, logger
from app.workers.errors import explained

_RETRY_SECONDS = 5


class ActiveJob:
    """An unfinished job. Its progress lives here only, not in the database."""

    def __init__(self, job: Job, on_start: Callable[[Job], None]) -> None:
        self.job = job
        self.changed = asyncio.Event()
        self.cancelled = asyncio.Event()
        self.is_deleted = False
        """Whether its row was deleted with its session. It ends only some time after that."""
        self.resources = ExitStack()
        """Released once the job's outcome is stored."""
        self._on_start = on_start

    def report(self, progress: float, stage: str) -> None:
        if self.job.state is JobState.QUEUED:
            self.update(state=JobState.RUNNING, started_at=datetime.now(UTC))
            self._on_start(self.job)
        self.update(progress=max(progress, self.job.progress), stage=stage)

    def update(self, **changes: Any) -> None:
        self.job = replace(self.job, **changes)
        self.changed.set()
        self.changed = asyncio.Event()


Handler = Callable[[ActiveJob], Awaitable[str | None]]
"""Does a job of one kind, and returns the file that holds its result, if any."""


class Jobs:
    """A job that a stop or a crash interrupts stays unfinished in its table, and runs again."""

    def __init__(self, database: Database, catalog: Catalog, background: Background) -> None:
        self._database = database
        self._catalog = catalog
        self._background = background
        self._handlers: dict[JobKind, Handler] = {}
        self._active: dict[str, ActiveJob] = {}
        catalog.subscribe(self._follow)

    def handle(self, kind: JobKind, handler: Handler) -> None:
        self._handlers[kind] = handler

    async def resume(self) -> None:
        await self._catalog.edit(
            lambda edit: edit.new_jobs.extend(job_table.requeue_interrupted(edit.db))
        )

    def hand_over(self, job_id: str, resources: ExitStack) -> None:
        """Release `resources` when the job ends."""
        if active := self._active.get(job_id):
            active.resources.enter_context(resources)
        else:
            resources.close()

    def active(self, kind: JobKind) -> list[Job]:
        jobs = (each.job for each in self._active.values())
        return [job for job in jobs if job.kind is kind and not job.finished]

    async def get(self, job_id: str) -> Job:
        if (active := self._active.get(job_id)) and not active.is_deleted:
            return active.job
        return await self._database.run(lambda db: job_table.get(db, job_id))

    async def page(self, wanted: JobFilter, window: Window) -> Page[Job]:
        stored = await self._database.run(lambda db: job_table.page(db, wanted, window))
        return stored.map(self._freshest)

    async def last_compiles(self, version_ids: list[int]) -> dict[int | None, Job]:
        stored = await self._database.run(lambda db: job_table.last_compiles(db, version_ids))
        return {version: self._freshest(job) for version, job in stored.items()}

    async def watch(self, job_id: str) -> AsyncIterator[Job]:
        """The job now and after each change, until it has ended."""
        active = self._active.get(job_id)
        if active is None or active.is_deleted:
            yield await self.get(job_id)
            return
        while True:
            job, changed = active.job, active.changed
            yield job
            if job.finished:
                return
            await changed.wait()

    async def wait(self, job_id: str) -> Job:
        return [job async for job in self.watch(job_id)][-1]

    async def cancel(self, job_id: str) -> Job:
        if active := self._active.get(job_id):
            active.cancelled.set()
        job = await self.wait(job_id)
        if job.state is not JobState.CANCELLED:
            raise ConflictError(f"The job has already {job.state}.", "job_finished")
        return job

    def _freshest(self, job: Job) -> Job:
        return self._active[job.id].job if job.id in self._active else job

    def _follow(self, edit: Edit) -> None:
        for job in edit.new_jobs:
            active = self._active[job.id] = ActiveJob(job, self._mark_running)
            self._background.start(self._carry_out(active))
        deleted_sessions = {name for name, session in edit.sessions.items() if session is None}
        for active in self._active.values() if edit.sessions or edit.graphs or edit.flows else ():
            active.is_deleted |= active.job.session in deleted_sessions
            if active.is_deleted or self._is_orphaned_compile(active.job, edit):
                active.cancelled.set()

    def _is_orphaned_compile(self, job: Job, edit: Edit) -> bool:
        """Whether `job` compiles a graph's version or a flow that `edit` deleted."""
        if job.kind is JobKind.COMPILE_FLOW:
            key = job.session, job.graph
            return key in edit.flows and edit.flows[key] is None
        version = self._catalog.find(job.session, job.graph, job.version, job.version_id)
        return job.kind is JobKind.COMPILE and version is None

    def _mark_running(self, job: Job) -> None:
        async def mark() -> None:
            await self._database.run(lambda db: job_table.mark_running(db, job.id))

        self._background.start(mark())

    async def _carry_out(self, active: ActiveJob) -> None:
        with active.resources:
            outcome = await self._outcome(active)
            ended = replace(active.job, stage=None, finished_at=datetime.now(UTC), **outcome)
            while not await self._stored(ended):
                active.update(**vars(ended))  # Those who wait need not wait for the disk too.
                await asyncio.sleep(_RETRY_SECONDS)
        active.update(**vars(ended))
        del self._active[ended.id]

    async def _stored(self, ended: Job) -> bool:
        try:
            await self._database.run(lambda db: job_table.finish(db, ended))
        except Exception as error:
            logger.warning("Cannot store the job %s: %s", ended.id, explained(error).detail)
            return False
        return True

    async def _outcome(self, active: ActiveJob) -> dict[str, Any]:
        work = asyncio.ensure_future(self._handlers[active.job.kind](active))
        cancelled = asyncio.create_task(active.cancelled.wait())
        cancelled.add_done_callback(lambda _: work.cancel())
        try:
            return {"state": JobState.SUCCEEDED, "progress": 1.0, "file": await work}
        except asyncio.CancelledError:
            if not active.cancelled.is_set():
                raise
            return {"state": JobState.CANCELLED, "file": None}
        except Exception as error:
            return {"state": JobState.FAILED, "error": Failure.of(explained(error)), "file": None}
        finally:
            cancelled.cancel()
