"""A flow's history: which version serves, and which are kept."""

from collections.abc import Callable

from app.errors import GraphkilnError
from app.services import flow_references, flow_rows, pruning, rows
from app.services.catalog import Catalog, Edit
from app.services.errors import ConflictError
from app.services.flow_builds import FlowBuilds, error_of
from app.services.flow_deployments import FlowDeployments
from app.services.flow_rows import Flow, FlowVersion
from app.services.job_table import JobKind
from models.tables import FlowVersionRow


class FlowVersions:
    def __init__(self, catalog: Catalog, builds: FlowBuilds, deployments: FlowDeployments) -> None:
        self._catalog = catalog
        self._builds = builds
        self._deployments = deployments

    async def pin(self, session: str, name: str, number: int | None) -> None:
        """Serve one version; None goes back to the newest. Refused if it cannot take over."""
        flow = self._catalog.flow(session, name)
        if number is None and not flow.pinned:
            return
        wanted = flow.newest_compiled.number if number is None else number
        resolution = await self._builds.ready(session, name, wanted)

        def pin(flow: Flow, stored: list[FlowVersionRow]) -> None:
            flow_references.check_targets_exist(stored[0].session, flow.version(wanted).definition)
            for row in stored:
                row.pinned = row.number == number

        async with self._deployments.standing_by(resolution):
            await self._change(session, name, pin)

    async def roll_back(self, session: str, name: str) -> None:
        """Pin the newest compiled version before the one that serves."""
        flow = self._catalog.flow(session, name)
        serving = flow.serving.number
        earlier = [each.number for each in flow.versions if each.build and each.number < serving]
        if not earlier:
            raise ConflictError(
                f"No compiled version comes before version {serving} of the flow {name!r}.",
                "no_earlier_version",
            )
        await self.pin(session, name, earlier[-1])

    async def delete(self, session: str, name: str, number: int, *, force: bool) -> None:
        def delete(flow: Flow, stored: list[FlowVersionRow]) -> None:
            version = flow.version(number)
            if len(stored) == 1:
                raise ConflictError("This is the only version. Delete the flow.", "only_version")
            if not force:
                flow_references.check_unpinned(stored[0].session, "flow", name, number)
            if version is flow.serving and not force:
                raise ConflictError(
                    f"Requests go to version {number}. Pin another, or add ?force=true.",
                    "version_in_use",
                )
            _remove([row for row in stored if row.number == number])

        await self._change(session, name, delete)

    async def prune(self, session: str, name: str, keep: int) -> None:
        """Keep the newest `keep` working versions, and any that serves, compiles or is pinned."""
        working_ids = {v.id for v in self._catalog.flow(session, name).versions if self._can_run(v)}

        def prune(flow: Flow, stored: list[FlowVersionRow]) -> None:
            owner = stored[0].session
            candidates = [
                pruning.PruneCandidate(
                    version.number,
                    has_compiled=bool(version.build),
                    is_failed=bool(version.build or version.failed_build)
                    and version.id not in working_ids,
                )
                for version in flow.versions
            ]
            kept = pruning.select_newest(candidates, keep) | {flow.serving.number}
            kept |= pruning.find_compiling_versions(owner, name, JobKind.COMPILE_FLOW)
            kept |= flow_references.find_pinned_versions(owner, "flow", name)
            _remove([row for row in stored if row.number not in kept])

        await self._change(session, name, prune)

    def _can_run(self, version: FlowVersion) -> bool:
        """Whether it has compiled, and still fits the graphs and functions that it uses."""
        try:
            return version.build is not None and error_of(self._builds.resolve(version)) is None
        except GraphkilnError:
            return False

    async def _change(
        self, session: str, name: str, change: Callable[[Flow, list[FlowVersionRow]], None]
    ) -> None:
        def apply(edit: Edit) -> None:
            owner = rows.session_row(edit.db, session)
            flow = flow_rows.read_flow(owner, name)
            if flow is None:
                raise flow_rows.no_flow(session, name)
            stored = flow_rows.rows_of(owner, name)
            last = flow_rows.last_number(stored)
            change(flow, stored)
            flow_rows.rows_of(owner, name)[-1].last_number = last
            edit.save_flow(owner, name)

        await self._catalog.edit(apply)


def _remove(stored: list[FlowVersionRow]) -> None:
    for row in stored:
        row.session.flows.remove(row)
