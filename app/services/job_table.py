"""Jobs as they are stored."""

import uuid
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Any

import msgspec
from sqlalchemy import Connection, delete, event, func, select, update

from app.errors import NotFoundError
from app.services.database import Transaction
from app.services.records import Failure, Page, Version, Window
from app.services.rows import moment
from models.tables import FlowVersionRow, JobRow, SessionRow


class JobKind(StrEnum):
    COMPILE = "compile"
    COMPILE_FLOW = "compile_flow"
    RUN = "run"
    VERIFY = "verify"


class JobState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


_UNFINISHED = (JobState.QUEUED, JobState.RUNNING)


@dataclass(frozen=True)
class Job:
    id: str
    kind: JobKind
    state: JobState
    session: str
    graph: str
    version: int
    version_id: int | None
    arguments: dict[str, Any]
    file: str | None
    progress: float
    stage: str | None
    error: Failure | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None

    @property
    def finished(self) -> bool:
        return self.state not in _UNFINISHED


@dataclass(frozen=True)
class JobFilter:
    session: str | None = None
    graph: str | None = None
    kind: JobKind | None = None
    state: JobState | None = None


def _read(row: JobRow) -> Job:
    return Job(
        id=row.id,
        kind=JobKind(row.kind),
        state=JobState(row.state),
        session=row.session,
        graph=row.graph,
        version=row.version,
        version_id=row.version_id,
        arguments=row.arguments,
        file=row.file,
        progress=float(row.state == JobState.SUCCEEDED),
        stage=None,
        error=msgspec.convert(row.error, Failure | None),
        created_at=moment(row.created_at),
        started_at=moment(row.started_at) if row.started_at else None,
        finished_at=moment(row.finished_at) if row.finished_at else None,
    )


def stored_form(value: object) -> dict[str, Any]:
    """A dataclass as it reads back from a JSON column."""
    return msgspec.json.decode(msgspec.json.encode(value), type=dict[str, Any])


def insert(
    db: Transaction, kind: JobKind, version: Version, arguments: object, file: str | None = None
) -> Job:
    row = JobRow(
        kind=kind,
        session=version.session,
        graph=version.graph,
        version=version.number,
        version_id=version.id,
        arguments=stored_form(arguments),
        file=file,
    )
    return _queued(db, row)


def insert_for_flow(db: Transaction, flow: FlowVersionRow) -> Job:
    """Its `graph` is the flow's name."""
    names = {"session": flow.session.name, "graph": flow.name, "version": flow.number}
    return _queued(db, JobRow(kind=JobKind.COMPILE_FLOW, arguments={"id": flow.id}, **names))


def _queued(db: Transaction, row: JobRow) -> Job:
    row.id, row.state = uuid.uuid4().hex, JobState.QUEUED
    db.add(row)
    db.flush()
    return _read(row)


def finish(db: Transaction, job: Job) -> None:
    db.execute(
        update(JobRow)
        .where(JobRow.id == job.id)
        .values(
            state=job.state,
            file=job.file,
            error=job.error and stored_form(job.error),
            started_at=job.started_at and job.started_at.timestamp(),
            finished_at=job.finished_at and job.finished_at.timestamp(),
        )
    )


def mark_running(db: Transaction, job_id: str) -> None:
    waiting = update(JobRow).where(JobRow.id == job_id, JobRow.state == JobState.QUEUED)
    db.execute(waiting.values(state=JobState.RUNNING))


def get(db: Transaction, job_id: str) -> Job:
    row = db.scalar(select(JobRow).where(JobRow.id == job_id))
    if row is None:
        raise NotFoundError(f"There is no job {job_id!r}; it may have expired.", "job_not_found")
    return _read(row)


def page(db: Transaction, wanted: JobFilter, window: Window) -> Page[Job]:
    """Newest first."""
    conditions = [getattr(JobRow, name) == value for name, value in vars(wanted).items() if value]
    query = select(JobRow).where(*conditions).order_by(JobRow.sequence.desc())
    found = db.scalars(query.offset(window.offset).limit(window.limit))
    total = db.scalar(select(func.count()).select_from(JobRow).where(*conditions))
    return Page([_read(row) for row in found], total or 0)


def requeue_interrupted(db: Transaction) -> list[Job]:
    interrupted = JobRow.state.in_(_UNFINISHED)
    db.execute(update(JobRow).where(interrupted).values(state=JobState.QUEUED))
    return [
        _read(row) for row in db.scalars(select(JobRow).where(interrupted).order_by("sequence"))
    ]


def unfinished_compile(db: Transaction, version: Version, arguments: object) -> Job | None:
    query = select(JobRow).where(
        JobRow.version_id == version.id,
        JobRow.kind == JobKind.COMPILE,
        JobRow.state.in_(_UNFINISHED),
    )
    wanted = stored_form(arguments)
    return next((_read(row) for row in db.scalars(query) if row.arguments == wanted), None)


def last_compiles(db: Transaction, version_ids: Collection[int]) -> dict[int | None, Job]:
    newest = (
        select(func.max(JobRow.sequence))
        .where(JobRow.version_id.in_(version_ids), JobRow.kind == JobKind.COMPILE)
        .group_by(JobRow.version_id)
    )
    found = db.scalars(select(JobRow).where(JobRow.sequence.in_(newest)))
    return {row.version_id: _read(row) for row in found}


def expire(db: Transaction, results_before: float, jobs_before: float) -> None:
    db.execute(delete(JobRow).where(JobRow.finished_at < jobs_before))
    expired = JobRow.file.is_not(None), JobRow.finished_at < results_before
    db.execute(update(JobRow).where(*expired).values(file=None))


@event.listens_for(SessionRow, "before_delete")
def _delete_session_jobs(_: object, connection: Connection, session: SessionRow) -> None:
    connection.execute(delete(JobRow).where(JobRow.session == session.name))
