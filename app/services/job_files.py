"""A job's file in the store: what it is given until it ends, and its result for a while after."""

import asyncio
from contextlib import ExitStack
from typing import Any

import msgspec

from app.errors import NotFoundError
from app.integrity import DamagedFileError
from app.services import job_table
from app.services.catalog import Catalog, Edit, deleted
from app.services.errors import ConflictError
from app.services.job_table import Job, JobKind, JobState
from app.services.jobs import Jobs
from app.services.records import Version
from app.store import Store
from models.tables import VersionRow


class JobFiles:
    def __init__(self, catalog: Catalog, jobs: Jobs, store: Store) -> None:
        self._catalog = catalog
        self._jobs = jobs
        self._store = store

    async def queue(
        self, kind: JobKind, version: Version, arguments: object, given: object, held: ExitStack
    ) -> Job:
        """What `held` holds is released when the job ends."""
        file = await self.write(given, held)

        def queue(edit: Edit) -> Job:
            if edit.db.get(VersionRow, version.id) is None:
                raise deleted(version.graph, version.number)
            edit.new_jobs.append(job_table.insert(edit.db, kind, version, arguments, file))
            return edit.new_jobs[0]

        job = await self._catalog.edit(queue)
        self._jobs.hand_over(job.id, held.pop_all())
        return job

    async def result(self, job_id: str, kind: JobKind, form: Any, noun: str) -> Any:
        job = await self._jobs.get(job_id)
        if job.kind is not kind:
            raise ConflictError(f"A {job.kind} job has no {noun}.", "no_outputs")
        if job.state is not JobState.SUCCEEDED:
            advice = "" if job.finished else "GET it with ?wait=true to await its end."
            cause = job.error.detail if job.error else advice
            raise ConflictError(
                f"The job is {job.state}, so it has no {noun}. {cause}", "no_outputs"
            )
        if job.file:
            try:
                return await self.read(job.file, form, noun)
            except DamagedFileError:
                if (await self._jobs.get(job_id)).file:  # Otherwise it expired meanwhile.
                    raise
        raise NotFoundError(
            "The job's results have expired (GRAPHKILN_KEEP_RESULTS_SECONDS).", "outputs_expired"
        )

    async def write(self, value: object, held: ExitStack) -> str:
        with self._store.staging() as staging:
            file = staging.new_file()
            await asyncio.to_thread(file.append, msgspec.msgpack.encode(value))
            held.enter_context(self._store.holding([file.digest]))
            await asyncio.to_thread(self._store.keep, [file])
        return file.digest

    async def read(self, file: str | None, form: Any, noun: str = "inputs") -> Any:
        assert file is not None
        content = await asyncio.to_thread(self._store.read, file, f"the job's {noun}")
        return msgspec.msgpack.decode(content, type=form)
