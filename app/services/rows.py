"""Finds rows, and reads them into snapshots."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime

import msgspec
from sqlalchemy import select

from app.compiler.signature import Signature
from app.errors import NotFoundError, OptionError
from app.runtime.jit import Product
from app.services.database import Transaction
from app.services.holdings import (
    BaseKind,
    Holdings,
    Region,
    Stream,
    Variable,
    base_spans,
    device_of,
)
from app.services.options import OptionValues, resolve
from app.services.records import Base, Build, FailedBuild, Failure, Graph, Session, Version
from models.tables import BaseRow, GraphRow, SessionRow, VersionRow


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def no_session(name: str) -> NotFoundError:
    return NotFoundError(
        f"There is no session {name!r}. POST /api/v1/sessions creates one.", "session_not_found"
    )


def no_graph(session: str, name: str) -> NotFoundError:
    return NotFoundError(
        f"The session {session!r} has no graph {name!r}. PUT a model to add it.", "graph_not_found"
    )


def session_row(db: Transaction, name: str) -> SessionRow:
    row = db.scalar(select(SessionRow).where(SessionRow.name == name))
    if row is None:
        raise no_session(name)
    return row


def find_graph_row(db: Transaction, session: str, name: str) -> GraphRow | None:
    query = select(GraphRow).join(SessionRow)
    return db.scalar(query.where(SessionRow.name == session, GraphRow.name == name))


def graph_row(db: Transaction, session: str, name: str) -> GraphRow:
    row = find_graph_row(db, session, name)
    if row is None:
        session_row(db, session)
        raise no_graph(session, name)
    return row


def read_session(row: SessionRow) -> Session:
    return Session(row.name, row.options, moment(row.created_at))


def read_holdings(row: SessionRow) -> Holdings:
    regions = (Region(r.id, r.name, r.bytes, r.device, moment(r.created_at)) for r in row.regions)
    streams = (Stream(each.id, each.name, moment(each.created_at)) for each in row.streams)
    return Holdings(row.name, _read_variables(row), _by_name(regions), _by_name(streams))


def _read_variables(row: SessionRow) -> dict[str, Variable]:
    return _by_name(
        Variable(v.name, v.dtype, tuple(v.shape), v.file, v.revision, moment(v.updated_at))
        for v in row.variables
    )


def _by_name[Named: (Variable, Region, Stream)](items: Iterable[Named]) -> dict[str, Named]:
    return {item.name: item for item in sorted(items, key=lambda item: item.name)}


def read_base(row: BaseRow) -> Base:
    spans = base_spans(row.region.id, row.offset, row.held_bytes, row.scratch_bytes)
    error = msgspec.convert(row.error, Failure | None)
    device = device_of(row.region.device)
    return Base(BaseKind(row.kind), row.memory_type, row.region.name, device, *spans, error)


def read_graph(row: GraphRow, defaults: OptionValues) -> Graph:
    """Raises OptionError if the options in effect do not fit one of its versions."""
    variables = _read_variables(row.session)
    versions = {each.number: _read_version(each, defaults, variables) for each in row.versions}
    graph = Graph(row.session.name, row.name, versions, row.pinned_number, moment(row.created_at))
    bases = tuple(map(read_base, sorted(row.bases, key=lambda base: base.kind)))
    if bases:
        versions = {n: replace(each, anchor=bases[0].device) for n, each in versions.items()}
    serving = replace(versions[graph.serving.number], bases=bases)
    return replace(graph, versions=versions | {serving.number: serving})


def _read_version(
    row: VersionRow, defaults: OptionValues, variables: dict[str, Variable]
) -> Version:
    graph = row.graph
    signature = msgspec.convert(row.signature, Signature)
    try:
        options = resolve(defaults | graph.session.options | row.options, signature, variables)
    except OptionError as error:
        detail = f"{error.detail} (Version {row.number} of the graph {graph.name!r}.)"
        raise OptionError(detail, error.code) from None
    return Version(
        id=row.id,
        session=graph.session.name,
        graph=graph.name,
        number=row.number,
        model_file=row.model_file,
        external_files=row.external_files,
        size_bytes=row.size_bytes,
        signature=signature,
        own_options=row.options,
        options=options,
        build=msgspec.convert(row.build, Build | None),
        product=msgspec.convert(row.product, Product | None),
        failed_build=msgspec.convert(row.failure, FailedBuild | None),
        created_at=moment(row.created_at),
    )
