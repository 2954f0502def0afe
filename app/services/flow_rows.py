"""Snapshots of flows, and the rows that they are read from."""

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

import msgspec

from app.errors import NotFoundError
from app.flow.definition import Definition
from app.services.database import Transaction
from app.services.errors import ConflictError
from app.services.records import Failure
from app.services.rows import moment
from models.tables import FlowVersionRow, SessionRow


@dataclass(frozen=True)
class FlowBuild:
    uses: dict[str, str]
    """A fingerprint of each graph, flow and function that it was compiled against."""
    compiled: tuple[str, ...] = ()
    """The stages that were not in the cache."""


@dataclass(frozen=True)
class FailedFlowBuild:
    uses: dict[str, str]
    error: Failure


@dataclass(frozen=True)
class FlowVersion:
    id: int
    session: str
    name: str
    number: int
    definition: Definition
    files: dict[str, str]
    build: FlowBuild | None
    failed_build: FailedFlowBuild | None
    created_at: datetime
    pinned: bool = False
    """Whether it serves whatever is uploaded later."""


@dataclass(frozen=True)
class Flow:
    versions: list[FlowVersion]
    """Oldest first. Never empty."""

    @property
    def latest(self) -> FlowVersion:
        return self.versions[-1]

    @cached_property
    def pinned(self) -> FlowVersion | None:
        return next((each for each in self.versions if each.pinned), None)

    @cached_property
    def serving(self) -> FlowVersion:
        return self.pinned or self.newest_compiled

    @property
    def newest_compiled(self) -> FlowVersion:
        """The latest, while none has compiled."""
        return next((each for each in reversed(self.versions) if each.build), self.latest)

    @property
    def in_use(self) -> list[FlowVersion]:
        """The version that serves, and those that may follow it."""
        later = (each for each in self.versions if each.number > self.serving.number)
        return [self.serving, *(each for each in later if each.build or not each.failed_build)]

    def version(self, number: int | None) -> FlowVersion:
        if number is None:
            return self.serving
        by_number = {each.number: each for each in self.versions}
        if number not in by_number:
            raise NotFoundError(
                f"The flow {self.latest.name!r} has no version {number}. It has {list(by_number)}.",
                "version_not_found",
            )
        return by_number[number]


def no_flow(session: str, name: str) -> NotFoundError:
    return NotFoundError(
        f"The session {session!r} has no flow {name!r:.140}. PUT a definition to add it.",
        "flow_not_found",
    )


def rows_of(owner: SessionRow, name: str) -> list[FlowVersionRow]:
    return [row for row in owner.flows if row.name == name]


def last_number(stored: list[FlowVersionRow]) -> int:
    return max((max(row.number, row.last_number) for row in stored), default=0)


def version_row(db: Transaction, version: FlowVersion) -> FlowVersionRow:
    row = db.get(FlowVersionRow, version.id)
    if row is None:
        detail = f"Version {version.number} of the flow {version.name!r} was deleted."
        raise NotFoundError(detail, "flow_not_found")
    return row


def read_version(row: FlowVersionRow) -> FlowVersion:
    return FlowVersion(
        id=row.id,
        session=row.session.name,
        name=row.name,
        number=row.number,
        definition=msgspec.convert(row.definition, Definition),
        files=row.files,
        build=msgspec.convert(row.build, FlowBuild | None),
        failed_build=msgspec.convert(row.failure, FailedFlowBuild | None),
        created_at=moment(row.created_at),
        pinned=row.pinned,
    )


def read_flow(owner: SessionRow, name: str) -> Flow | None:
    versions = list(map(read_version, rows_of(owner, name)))
    return Flow(versions) if versions else None


def name_taken(kind: str, name: str) -> ConflictError:
    return ConflictError(
        f"The session has a {kind} named {name!r}. Graphs and flows are both models, so they "
        "cannot share a name.",
        "name_taken",
    )
