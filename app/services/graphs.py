"""A graph's life after its upload: options, versions, compiling, loading and removal."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

from app.services import flow_references, options, pruning, rows
from app.services.builds import Builds, rebuild_if_stale
from app.services.catalog import Catalog, Edit
from app.services.deployments import Deployments
from app.services.errors import ConflictError
from app.services.job_table import Job, JobKind
from app.services.jobs import Jobs
from app.services.options import OptionValues
from app.services.records import Graph, Page, Version, Window
from models.tables import GraphRow


class GraphState(StrEnum):
    ADDED = "added"
    COMPILING = "compiling"
    COMPILED = "compiled"
    LOADED = "loaded"
    FAILED = "failed"


@dataclass(frozen=True)
class GraphStatus:
    graph: Graph
    states: dict[int, GraphState]
    """By version number."""
    job: Job | None
    """The graph's last compile job."""
    devices: list[str]
    """Those on which the version that serves is loaded."""

    @property
    def state(self) -> GraphState:
        return self.states[self.graph.serving.number]


class Graphs:
    def __init__(
        self, catalog: Catalog, jobs: Jobs, builds: Builds, deployments: Deployments
    ) -> None:
        self._catalog = catalog
        self._jobs = jobs
        self._builds = builds
        self._deployments = deployments

    async def status(self, session: str, name: str) -> GraphStatus:
        return (await self._statuses([self._catalog.graph(session, name)]))[0]

    async def page(self, session: str | None, window: Window, named: str = "") -> Page[GraphStatus]:
        """Those that have `named` in their name."""
        if session is not None:
            self._catalog.session(session)
        graphs = [g for g in self._catalog.graphs(session) if named.lower() in g.name.lower()]
        return Page(await self._statuses(window.of(graphs)), len(graphs))

    async def _statuses(self, graphs: list[Graph]) -> list[GraphStatus]:
        compiling = {job.version_id for job in self._jobs.active(JobKind.COMPILE)}
        states = [
            {number: self._state(v, v.id in compiling) for number, v in graph.versions.items()}
            for graph in graphs
        ]
        last = await self._jobs.last_compiles([v.id for g in graphs for v in g.versions.values()])
        statuses = []
        for graph, state in zip(graphs, states, strict=True):
            jobs = [last[version.id] for version in graph.versions.values() if version.id in last]
            newest = max(jobs, key=lambda job: job.created_at, default=None)
            devices = self._deployments.loaded_on(graph.serving)
            statuses.append(GraphStatus(graph, state, newest, devices))
        return statuses

    def _state(self, version: Version, compiling: bool) -> GraphState:
        if version.serving_options is not None:
            loaded = self._deployments.is_loaded(version)
            return GraphState.LOADED if loaded else GraphState.COMPILED
        if compiling:
            return GraphState.COMPILING
        return GraphState.FAILED if version.error else GraphState.ADDED

    async def update(
        self, session: str, name: str, changes: OptionValues, number: int | None = None
    ) -> None:
        """Change the options of the version that serves, and of those that will follow it.

        Raises ConflictError if the caller meant version `number`, and that is an earlier one.
        """

        def update(row: GraphRow, graph: Graph) -> None:
            if graph.version(number).number < graph.serving.number:
                raise ConflictError(
                    f"Options would change {graph.serving.label}, which serves, and not version "
                    f"{number}. Pin version {number} first, or send no options.",
                    "version_not_serving",
                )
            for each in row.versions:
                version = graph.versions[each.number]
                upcoming = each.number > graph.serving.number and not version.error
                if upcoming or version is graph.serving:
                    each.options = options.patched(each.options, changes)

        await self._change(session, name, update, changes)

    async def pin(self, session: str, name: str, number: int | None) -> None:
        """Serve one version whatever is uploaded later; None goes back to the newest."""

        def pin(row: GraphRow, graph: Graph) -> None:
            version = graph.version(number)
            if number is not None and version.error and version.serving_options is None:
                raise ConflictError(
                    f"Cannot serve {version.label}, whose compile failed: {version.error.detail}",
                    "compile_failed",
                )
            row.pinned_number = number

        await self._change(session, name, pin)

    async def roll_back(self, session: str, name: str) -> None:
        """Pin the newest compiled version before the one that serves."""

        def roll_back(row: GraphRow, graph: Graph) -> None:
            earlier = [n for n, v in graph.versions.items() if v.build and n < graph.serving.number]
            if not earlier:
                raise ConflictError(
                    f"No compiled version comes before {graph.serving.label}.", "no_earlier_version"
                )
            row.pinned_number = earlier[-1]

        await self._change(session, name, roll_back)

    async def delete_version(self, session: str, name: str, number: int, *, force: bool) -> None:
        def delete(row: GraphRow, graph: Graph) -> None:
            version = graph.version(number)
            if len(graph.versions) == 1:
                raise ConflictError("This is the only version. Delete the graph.", "only_version")
            if not force:
                flow_references.check_unpinned(row.session, "graph", name, number)
            if version is graph.serving and not force:
                raise ConflictError(
                    f"Requests go to {version.label}. Pin another, or add ?force=true.",
                    "version_in_use",
                )
            row.versions = [each for each in row.versions if each.number != number]
            if row.pinned_number == number:
                row.pinned_number = None

        await self._change(session, name, delete)

    async def prune(self, session: str, name: str, keep: int) -> None:
        """Keep the newest `keep` working versions, and any that serves, compiles or is pinned."""

        def prune(row: GraphRow, graph: Graph) -> None:
            candidates = [
                pruning.PruneCandidate(number, bool(version.build), _is_failed(version))
                for number, version in graph.versions.items()
            ]
            kept = pruning.select_newest(candidates, keep) | {graph.serving.number}
            kept |= pruning.find_compiling_versions(row.session, name, JobKind.COMPILE)
            kept |= flow_references.find_pinned_versions(row.session, "graph", name)
            row.versions = [each for each in row.versions if each.number in kept]

        await self._change(session, name, prune)

    async def _change(
        self,
        session: str,
        name: str,
        change: Callable[[GraphRow, Graph], None],
        changed_options: OptionValues | None = None,
    ) -> None:
        def apply(edit: Edit) -> None:
            row = rows.graph_row(edit.db, session, name)
            change(row, edit.read(row))
            graph = edit.save(row)
            edit.check_devices(changed_options or {}, graph.serving)
            rebuild_if_stale(edit, graph)

        await self._catalog.edit(apply)

    async def delete(self, session: str, name: str, *, force: bool) -> None:
        def delete(edit: Edit) -> None:
            row = rows.graph_row(edit.db, session, name)
            if not force:
                flow_references.check_unused(row.session, "graph", name)
            edit.delete(row)
            edit.refit_bases(rows.session_row(edit.db, session))

        await self._catalog.edit(delete)

    def to_compile(self, session: str, name: str, number: int | None) -> Version:
        """The named version, else the pinned one, else the latest."""
        graph = self._catalog.graph(session, name)
        return _select_version(graph, number, graph.latest)

    async def compile(self, session: str, name: str, number: int | None) -> Job:
        return await self._builds.start(self.to_compile(session, name, number))

    async def load(self, session: str, name: str, number: int | None = None) -> None:
        """Load the named version, else the pinned one, else the newest that has not failed."""
        graph = self._catalog.graph(session, name)
        await self._deployments.load(_select_version(graph, number, graph.newest_sound))

    async def unload(self, session: str, name: str) -> None:
        for version in self._catalog.graph(session, name).versions.values():
            await self._deployments.unload(version)

    async def rebuild_stale(self) -> None:
        """Queue a compile for what an upgrade, other hardware or new defaults have made stale."""
        for graph in self._catalog.graphs():
            version = graph.serving
            stale = version.rebuild_reason or self._builds.is_for_other_hardware(version)
            if version.build and stale and not version.error:
                await self._builds.start(version)


def _is_failed(version: Version) -> bool:
    return version.error is not None and version.serving_options is None


def _select_version(graph: Graph, number: int | None, default: Version) -> Version:
    """Version `number`, else the pinned one, else `default`."""
    return default if number is None and graph.pinned is None else graph.version(number)
