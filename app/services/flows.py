"""A flow's life: adding a definition, its state, and removing it."""

import asyncio
from dataclasses import dataclass
from datetime import UTC, datetime

from app.errors import GraphkilnError
from app.flow import definition
from app.flow.errors import FlowError
from app.services import flow_references, flow_rows, rows
from app.services.catalog import Edit
from app.services.flow_builds import FlowBuilds, FlowTools, error_of, queue_compile
from app.services.flow_deployments import FlowDeployments, LiveFlow
from app.services.flow_resolution import Resolution
from app.services.flow_rows import Flow, FlowVersion
from app.services.flow_runs import FlowRuns
from app.services.flow_versions import FlowVersions
from app.services.graphs import GraphState
from app.services.job_table import Job, JobFilter, JobKind, stored_form
from app.services.records import Failure, Page, Window, check_name
from app.services.version_requests import VersionRequest
from app.store import IncomingFile
from models.tables import FlowVersionRow


@dataclass(frozen=True)
class FlowStatus:
    flow: Flow
    version: FlowVersion
    live: LiveFlow
    state: GraphState
    resolution: Resolution | None
    """None if the definition no longer fits what it names."""
    rebuild_reason: str | None
    error: Failure | None


class Flows:
    def __init__(self, tools: FlowTools, max_transactions: int, max_bytes: int) -> None:
        self._tools = tools
        self._catalog = tools.catalog
        self._builds = FlowBuilds(tools)
        self.deployments = FlowDeployments(tools, self._builds, max_bytes)
        self.versions = FlowVersions(tools.catalog, self._builds, self.deployments)
        self.runs = FlowRuns(self.deployments, max_transactions, max_bytes)
        tools.catalog.subscribe(lambda edit: tools.wake_janitor() if edit.flows else None)

    def check_target(self, session: str, name: str) -> None:
        """The checks that need not wait for the body."""
        self._catalog.session(session)
        check_name("flow", name)

    async def add(
        self,
        session: str,
        name: str,
        text: IncomingFile,
        files: dict[str, IncomingFile],
        request: VersionRequest,
    ) -> tuple[bool, Job | None]:
        """Check a definition, and store it with the job that compiles it.

        Returns whether the version is new, and that job.
        """
        if text.size > definition.LARGEST_BYTES:
            raise FlowError(f"A definition may take up to {definition.LARGEST_BYTES:,} bytes.")
        parsed = definition.parse(text.path.read_bytes())
        earlier = self._catalog.find_flow(session, name)
        versions = earlier.versions if earlier else []
        same_number = [version for version in versions if version.number == request.number]
        inherited = (same_number or versions)[-1].files if versions else {}
        known = inherited | {n: f.digest for n, f in files.items()}
        named = {file for node in parsed.nodes.values() for file in node.files.values()}
        if unused := sorted(files.keys() - named):
            raise FlowError(
                f"No node takes the file {unused[0]!r:.200}. The nodes take {sorted(named)!r:.500}."
            )
        digests = {given: digest for given, digest in known.items() if given in named}
        now = datetime.now(UTC)
        self._builds.resolve(FlowVersion(0, session, name, 0, parsed, digests, None, None, now))

        def add(edit: Edit) -> tuple[bool, Job | None]:
            owner = rows.session_row(edit.db, session)
            if rows.find_graph_row(edit.db, session, name):
                raise flow_rows.name_taken("graph", name)
            flow_references.check_targets_exist(owner, parsed)
            stored = flow_rows.rows_of(owner, name)
            if row := next((row for row in stored if row.number == request.number), None):
                if (flow_rows.read_version(row).definition, row.files) != (parsed, digests):
                    raise request.build_content_conflict(name, "another definition or other files")
                return False, queue_compile(
                    edit, row
                ) if request.compile and not row.build else None
            request.check_source(name, stored)
            row = FlowVersionRow(
                name=name,
                number=request.choose_number(flow_rows.last_number(stored)),
                definition=stored_form(parsed),
                files=digests,
                source=request.source,
            )
            owner.flows.append(row)
            owner.flows.sort(key=lambda row: row.number)
            edit.save_flow(owner, name)
            return True, queue_compile(edit, row) if request.compile else None

        try:
            with self._tools.store.holding(set(digests.values())):
                await asyncio.to_thread(self._tools.store.keep, set(files.values()))
                return await self._catalog.edit(add)
        finally:
            self._tools.wake_janitor()

    async def delete(self, session: str, name: str, *, force: bool) -> None:
        def delete(edit: Edit) -> None:
            owner = rows.session_row(edit.db, session)
            if not flow_rows.rows_of(owner, name):
                raise flow_rows.no_flow(session, name)
            if not force:
                flow_references.check_unused(owner, "flow", name)
            owner.flows = [row for row in owner.flows if row.name != name]
            edit.save_flow(owner, name)

        await self._catalog.edit(delete)

    async def compile(self, session: str, name: str, number: int | None) -> Job:
        """Compile the named version, else the pinned one, else the latest, without loading it."""
        flow = self._catalog.flow(session, name)
        version = (flow.pinned or flow.latest) if number is None else flow.version(number)
        return await self._builds.start(version)

    def page(self, session: str | None, window: Window) -> Page[FlowStatus]:
        if session is not None:
            self._catalog.session(session)
        flows = self._catalog.flows(session)
        return Page([self.status(flow) for flow in window.of(flows)], len(flows))

    def status(self, flow: Flow, number: int | None = None) -> FlowStatus:
        version = flow.version(number)
        try:
            resolution = self._builds.resolve(version)
            reason, error = resolution.rebuild_reason, error_of(resolution)
        except GraphkilnError as broken:
            resolution, reason, error = None, "it no longer fits what it uses", Failure.of(broken)
        live = self.deployments.live_of(flow, number)
        if live.loaded:
            state = GraphState.LOADED
        elif reason and self._builds.job_on(version):
            state = GraphState.COMPILING
        elif error:
            state = GraphState.FAILED
        else:
            state = GraphState.COMPILED if version.build else GraphState.ADDED
        return FlowStatus(flow, version, live, state, resolution, reason, error)

    async def last_job(self, session: str, name: str) -> Job | None:
        wanted = JobFilter(session, name, JobKind.COMPILE_FLOW)
        return next(iter((await self._tools.jobs.page(wanted, Window(0, 1))).items), None)
