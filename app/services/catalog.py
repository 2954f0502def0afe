"""Every session and graph, in memory, so that a run never touches the database.

All changes go through `Catalog.edit`, which commits them and then updates the copy in memory.
"""

import asyncio
from collections.abc import Callable

from sqlalchemy import select
from sqlalchemy.orm import selectinload

from app.errors import GraphkilnError, NotFoundError
from app.services import base_rules, flow_rows, options, placing, rows
from app.services.database import Database, Transaction
from app.services.flow_rows import Flow
from app.services.holdings import Holdings
from app.services.job_table import Job
from app.services.options import OptionValues
from app.services.records import Graph, Session, Version
from app.workers.cluster import Cluster
from app.workers.errors import WorkerError, explained
from models.tables import GraphRow, SessionRow


class Edit:
    """One transaction, and what it changed."""

    def __init__(self, db: Transaction, defaults: OptionValues, cluster: Cluster) -> None:
        self.db = db
        self._cluster = cluster
        self._defaults = defaults
        self.sessions: dict[str, Session | None] = {}
        self.holdings: dict[str, Holdings | None] = {}
        self.graphs: dict[tuple[str, str], Graph | None] = {}
        self.flows: dict[tuple[str, str], Flow | None] = {}
        self.new_jobs: list[Job] = []

    def read(self, row: GraphRow) -> Graph:
        return rows.read_graph(row, self._defaults)

    def save(self, row: GraphRow) -> Graph:
        """Publish a changed graph. Raises OptionError if its options no longer fit it."""
        self.db.flush()
        if row.bases:
            base_rules.refit(row, self.read(row).serving)
        graph = self.graphs[row.session.name, row.name] = self.read(row)
        return graph

    def check_devices(self, changes: OptionValues, *subjects: Version | Session) -> None:
        """Only a change is held to the devices of today, so that a lost GPU blocks nothing else."""
        for subject in subjects if changes.keys() & {"device", "precision"} else ():
            if isinstance(subject, Version):
                placing.tiers(self._cluster, subject)
            else:
                values = options.check(self._defaults | subject.options)
                self._cluster.tiers(values.device, values.precision)

    def delete(self, row: GraphRow) -> None:
        self.graphs[row.session.name, row.name] = None
        row.session.graphs.remove(row)

    def save_flow(self, owner: SessionRow, name: str) -> None:
        """Publish a flow that has changed, or is gone."""
        self.db.flush()
        self.flows[owner.name, name] = flow_rows.read_flow(owner, name)

    def refit_bases(self, session: SessionRow) -> None:
        """After bytes came free: a base that its graph had outgrown may fit now."""
        for graph in session.graphs:
            if any(base.error for base in graph.bases):
                self.save(graph)

    def save_session(self, row: SessionRow) -> Session:
        self.db.flush()
        self.holdings[row.name] = rows.read_holdings(row)
        session = self.sessions[row.name] = rows.read_session(row)
        return session

    def delete_session(self, row: SessionRow) -> None:
        for graph in list(row.graphs):
            self.delete(graph)
        self.db.flush()
        self.flows.update(((row.name, flow.name), None) for flow in row.flows)
        self.sessions[row.name] = self.holdings[row.name] = None
        self.db.delete(row)


class Catalog:
    def __init__(self, database: Database, defaults: OptionValues, cluster: Cluster) -> None:
        self.cluster = cluster
        self._database = database
        self._defaults = defaults
        self._sessions: dict[str, Session] = {}
        self._holdings: dict[str, Holdings] = {}
        self._graphs: dict[tuple[str, str], Graph] = {}
        self._flows: dict[tuple[str, str], Flow] = {}
        self._listeners: list[Callable[[Edit], None]] = []

    def subscribe(self, listener: Callable[[Edit], None]) -> None:
        """Have `listener` called after each edit, in the same turn of the event loop."""
        self._listeners.append(listener)

    async def load(self) -> None:
        def read_all(edit: Edit) -> None:
            everything = selectinload(SessionRow.graphs).selectinload(GraphRow.versions)
            for session in edit.db.scalars(select(SessionRow).options(everything)).all():
                edit.save_session(session)
                for graph in session.graphs:
                    edit.save(graph)
                for name in {flow.name for flow in session.flows}:
                    edit.save_flow(session, name)

        await self.edit(read_all)

    async def edit[Result](self, change: Callable[[Edit], Result]) -> Result:
        """Run `change` on the database's thread. It takes effect even if the caller leaves.

        Raises `change_not_applied` if it was committed, but a listener failed.
        """
        listener_errors: list[GraphkilnError] = []

        def transact(db: Transaction) -> tuple[Edit, Result]:
            edit = Edit(db, self._defaults, self.cluster)
            return edit, change(edit)

        def apply(done: asyncio.Future[tuple[Edit, Result]]) -> None:
            if done.exception() is None:
                listener_errors.extend(self._apply(done.result()[0]))

        committed = self._database.run(transact)
        committed.add_done_callback(apply)
        _, result = await asyncio.shield(committed)
        if listener_errors:
            raise WorkerError(
                "The change was stored, but could not take full effect; it will when the server "
                f"restarts. {listener_errors[0].detail}",
                "change_not_applied",
            )
        return result

    def _apply(self, edit: Edit) -> list[GraphkilnError]:
        """Publish `edit`, call every listener, and return the errors of those that failed."""
        _merge(self._sessions, edit.sessions)
        _merge(self._holdings, edit.holdings)
        _merge(self._graphs, edit.graphs)
        _merge(self._flows, edit.flows)
        errors = []
        for listener in self._listeners:
            try:
                listener(edit)
            except Exception as error:
                errors.append(explained(error))
        return errors

    def sessions(self) -> list[Session]:
        return [self._sessions[name] for name in sorted(self._sessions)]

    def session(self, name: str) -> Session:
        if name not in self._sessions:
            raise rows.no_session(name)
        return self._sessions[name]

    def holdings(self, session: str) -> Holdings:
        return self._holdings[self.session(session).name]

    def graphs(self, session: str | None = None) -> list[Graph]:
        return [self._graphs[key] for key in sorted(self._graphs) if session in (None, key[0])]

    def graph(self, session: str, name: str) -> Graph:
        graph = self._graphs.get((session, name))
        if graph is None:
            self.session(session)
            raise rows.no_graph(session, name)
        return graph

    def flows(self, session: str | None = None) -> list[Flow]:
        return [self._flows[key] for key in sorted(self._flows) if session in (None, key[0])]

    def session_options(self, name: str) -> options.Options:
        return options.check(self._defaults | self.session(name).options)

    def find_flow(self, session: str, name: str) -> Flow | None:
        return self._flows.get((session, name))

    def flow(self, session: str, name: str) -> Flow:
        flow = self.find_flow(session, name)
        if flow is None:
            self.session(session)
            raise flow_rows.no_flow(session, name)
        return flow

    def find(self, session: str, graph: str, number: int, version_id: int | None) -> Version | None:
        """A version as it is now, unless it was deleted (another may have its names since)."""
        owner = self._graphs.get((session, graph))
        version = owner.versions.get(number) if owner else None
        return version if version and version.id == version_id else None

    def current(self, version: Version) -> Version | None:
        return self.find(version.session, version.graph, version.number, version.id)

    def subject(self, job: Job) -> Version:
        version = self.find(job.session, job.graph, job.version, job.version_id)
        if version is None:
            raise deleted(job.graph, job.version)
        return version


def deleted(graph: str, number: int) -> NotFoundError:
    return NotFoundError(f"Version {number} of the graph {graph!r} was deleted.", "graph_not_found")


def _merge[Key, Result](known: dict[Key, Result], changes: dict[Key, Result | None]) -> None:
    for key, value in changes.items():
        if value is None:
            known.pop(key, None)
        else:
            known[key] = value
