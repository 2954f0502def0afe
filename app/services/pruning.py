"""Which versions of a graph or flow a prune keeps."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy.orm import object_session

from app.services import job_table
from app.services.job_table import JobFilter, JobKind, JobState
from app.services.records import Window
from models.tables import SessionRow


class PruneCandidate(NamedTuple):
    number: int
    has_compiled: bool
    is_failed: bool


def select_newest(candidates: Sequence[PruneCandidate], keep: int) -> set[int]:
    """The numbers of the newest `keep` working versions. `candidates` are oldest first.

    A version that may yet work (it was only added, or only its rebuild failed) does not count
    toward `keep`, but stays while it is among the newest `keep` that work or may yet work.
    """
    working = [c.number for c in candidates if c.has_compiled and not c.is_failed]
    viable = [c.number for c in candidates if c.has_compiled or not c.is_failed]
    return {*working[-keep:], *viable[-keep:]}


def find_compiling_versions(owner: SessionRow, name: str, kind: JobKind) -> set[int]:
    db = object_session(owner)
    assert db is not None
    filters = [JobFilter(owner.name, name, kind, s) for s in (JobState.QUEUED, JobState.RUNNING)]
    pages = [job_table.page(db, job_filter, Window(0, sys.maxsize)) for job_filter in filters]
    return {job.version for page in pages for job in page.items}
