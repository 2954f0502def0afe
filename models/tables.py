"""The tables. Times are seconds since the epoch, and a file is named by its digest in the store.

A column that names files must be listed in `app.services.file_references`.
"""

import time
from typing import Any

from sqlalchemy import JSON, BigInteger, ForeignKey, Index, MetaData, UniqueConstraint, text
from sqlalchemy.orm import DeclarativeBase, Mapped, declared_attr, mapped_column, relationship

_NEVER_REUSE_IDS = {"sqlite_autoincrement": True}


class Base(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        }
    )
    type_annotation_map = {dict[str, Any]: JSON(none_as_null=True)}  # noqa: RUF012


class SessionRow(Base):
    __tablename__ = "sessions"
    __table_args__ = (_NEVER_REUSE_IDS,)

    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(unique=True)
    options: Mapped[dict[str, Any]]
    created_at: Mapped[float] = mapped_column(default=time.time)

    graphs: Mapped[list["GraphRow"]] = relationship(
        back_populates="session", cascade="all, delete-orphan"
    )
    variables: Mapped[list["VariableRow"]] = relationship(cascade="all, delete-orphan")
    regions: Mapped[list["RegionRow"]] = relationship(cascade="all, delete-orphan")
    streams: Mapped[list["StreamRow"]] = relationship(cascade="all, delete-orphan")
    flows: Mapped[list["FlowVersionRow"]] = relationship(
        back_populates="session", cascade="all, delete-orphan", order_by="FlowVersionRow.number"
    )


class _InSession:
    """Something that has a name in a session."""

    id: Mapped[int] = mapped_column(primary_key=True, sort_order=-1)
    session_id: Mapped[int] = mapped_column(
        ForeignKey("sessions.id", ondelete="CASCADE"), sort_order=-1
    )
    name: Mapped[str] = mapped_column(sort_order=-1)
    created_at: Mapped[float] = mapped_column(default=time.time)

    @declared_attr.directive
    @classmethod
    def __table_args__(cls) -> tuple[Any, ...]:
        return UniqueConstraint("session_id", "name"), _NEVER_REUSE_IDS


class VariableRow(_InSession, Base):
    __tablename__ = "variables"

    dtype: Mapped[str]
    shape: Mapped[list[int]] = mapped_column(JSON)
    file: Mapped[str]
    """The elements: little-endian, in C order."""
    revision: Mapped[int]
    updated_at: Mapped[float]


class RegionRow(_InSession, Base):
    __tablename__ = "regions"

    bytes: Mapped[int] = mapped_column(BigInteger)
    device: Mapped[str]


class StreamRow(_InSession, Base):
    __tablename__ = "streams"


class GraphRow(_InSession, Base):
    __tablename__ = "graphs"

    last_number: Mapped[int]
    """The highest version number ever given, so that none is given twice."""
    pinned_number: Mapped[int | None]

    session: Mapped[SessionRow] = relationship(back_populates="graphs")
    versions: Mapped[list["VersionRow"]] = relationship(
        back_populates="graph", cascade="all, delete-orphan", order_by="VersionRow.number"
    )
    bases: Mapped[list["BaseRow"]] = relationship(cascade="all, delete-orphan")


class BaseRow(Base):
    """A memory base."""

    __tablename__ = "bases"

    graph_id: Mapped[int] = mapped_column(
        ForeignKey("graphs.id", ondelete="CASCADE"), primary_key=True
    )
    kind: Mapped[str] = mapped_column(primary_key=True)
    memory_type: Mapped[str] = mapped_column(primary_key=True)
    region_id: Mapped[int] = mapped_column(ForeignKey("regions.id", ondelete="CASCADE"), index=True)
    offset: Mapped[int] = mapped_column(BigInteger)
    held_bytes: Mapped[int] = mapped_column(BigInteger)
    """From the offset on, these hold weights or fixed memory. As they last passed the rules."""
    scratch_bytes: Mapped[int] = mapped_column(BigInteger)
    """These follow them."""
    error: Mapped[dict[str, Any] | None]
    """The rule that the graph's present sizes break."""

    region: Mapped[RegionRow] = relationship()


class VersionRow(Base):
    __tablename__ = "versions"
    __table_args__ = (UniqueConstraint("graph_id", "number"), _NEVER_REUSE_IDS)

    id: Mapped[int] = mapped_column(primary_key=True)
    graph_id: Mapped[int] = mapped_column(ForeignKey("graphs.id", ondelete="CASCADE"))
    number: Mapped[int]
    model_file: Mapped[str]
    external_files: Mapped[dict[str, Any]]
    """A file for each location that the model names."""
    size_bytes: Mapped[int]
    signature: Mapped[dict[str, Any]]
    options: Mapped[dict[str, Any]]
    """Only those set on the graph itself."""
    build: Mapped[dict[str, Any] | None]
    """What it was last compiled against."""
    product: Mapped[dict[str, Any] | None]
    """What that compile gave: the memory that it needs, and its files in the cache."""
    failure: Mapped[dict[str, Any] | None]
    """Why the last compile failed, and with which options."""
    source: Mapped[str | None]
    """The uploader's label for where the version came from, such as a file's path."""
    created_at: Mapped[float] = mapped_column(default=time.time)

    graph: Mapped[GraphRow] = relationship(back_populates="versions")


class FlowVersionRow(_InSession, Base):
    """A flow is the rows with its name."""

    __tablename__ = "flow_versions"
    __table_args__ = (UniqueConstraint("session_id", "name", "number"), _NEVER_REUSE_IDS)

    number: Mapped[int]
    definition: Mapped[dict[str, Any]]
    files: Mapped[dict[str, Any]]
    """By the name under which each was uploaded."""
    build: Mapped[dict[str, Any] | None]
    """What it was last compiled against."""
    failure: Mapped[dict[str, Any] | None]
    pinned: Mapped[bool] = mapped_column(default=False, server_default="0")
    last_number: Mapped[int] = mapped_column(default=0, server_default="0")
    """Of a later version that was deleted, so that no number is given twice."""
    source: Mapped[str | None]
    """The uploader's label for where the version came from, such as a file's path."""

    session: Mapped[SessionRow] = relationship(back_populates="flows")


class NodeRow(Base):
    """A machine of the cluster, other than the server's."""

    __tablename__ = "nodes"
    __table_args__ = (_NEVER_REUSE_IDS,)

    number: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(unique=True)
    inventory: Mapped[dict[str, Any] | None]
    """Its devices, which are listed as down while it is away."""
    seen_at: Mapped[float] = mapped_column(default=time.time)
    """When it last joined or left."""


class DataDirectoryRow(Base):
    """The only row has the id of the data directory that the database belongs to."""

    __tablename__ = "data_directory"

    id: Mapped[str] = mapped_column(primary_key=True)


class DeletedFileRow(Base):
    """A tombstone: the stored file has lost a reference, and is deleted unless it has another."""

    __tablename__ = "deleted_files"
    __table_args__ = ({"sqlite_with_rowid": False},)

    digest: Mapped[str] = mapped_column(primary_key=True)
    deleted_at: Mapped[float]


class JobRow(Base):
    """A job outlives its graph, though not its session, so it keeps the names too."""

    __tablename__ = "jobs"
    __table_args__ = (
        Index(None, "session", "graph"),
        Index(None, "version_id", "kind"),
        Index("ix_jobs_file", "file", sqlite_where=text("file IS NOT NULL")),
        _NEVER_REUSE_IDS,
    )

    sequence: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    kind: Mapped[str]
    state: Mapped[str] = mapped_column(index=True)
    session: Mapped[str]
    graph: Mapped[str]
    version: Mapped[int]
    version_id: Mapped[int | None] = mapped_column(ForeignKey("versions.id", ondelete="SET NULL"))
    arguments: Mapped[dict[str, Any]]
    file: Mapped[str | None]
    """A run's inputs until it ends, and then its outputs until they expire."""
    error: Mapped[dict[str, Any] | None]
    created_at: Mapped[float] = mapped_column(default=time.time)
    started_at: Mapped[float | None]
    finished_at: Mapped[float | None] = mapped_column(index=True)
