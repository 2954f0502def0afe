"""The graphs, flows and versions that a session's flows depend on, which must not be deleted.

Every function runs inside the transaction that makes the change, so no other change can come
between a check and its effect.
"""

from collections.abc import Iterator
from typing import Literal

from app.flow.definition import Definition, Target
from app.flow.errors import FlowError
from app.services import flow_rows
from app.services.errors import ConflictError
from app.services.flow_rows import FlowVersion
from models.tables import SessionRow

Kind = Literal["graph", "flow"]


def _get_targets(definition: Definition) -> list[Target]:
    nodes = definition.nodes.values()
    return [target for node in nodes for target in (node, *node.invokes.values())]


def _find_references(
    owner: SessionRow, kind: Kind, name: str
) -> Iterator[tuple[FlowVersion, int | None]]:
    """Each flow version that depends on the graph or flow `name`, and the version that it pins.

    All targets count for a flow version that serves, may serve next, or is pinned by another
    flow. For one that is only a rollback candidate, only the pinned targets count.
    """
    versions: dict[tuple[str | None, int | None], FlowVersion] = {}
    pending: list[tuple[FlowVersion, bool]] = []
    for flow_name in {row.name for row in owner.flows}:
        if flow := flow_rows.read_flow(owner, flow_name):
            versions |= {(flow_name, version.number): version for version in flow.versions}
            pending += [(version, True) for version in flow.in_use]
            pending += [(v, False) for v in flow.versions if v.build or not v.failed_build]
    visited = set()
    while pending:
        version, is_active = pending.pop()
        if (version.id, is_active) in visited:
            continue
        visited.add((version.id, is_active))
        for target in _get_targets(version.definition):
            if getattr(target, kind) == name and (is_active or target.version is not None):
                yield version, target.version
            if nested := versions.get((target.flow, target.version)):
                pending.append((nested, True))


def find_pinned_versions(owner: SessionRow, kind: Kind, name: str) -> set[int]:
    return {number for _, number in _find_references(owner, kind, name) if number is not None}


def check_unused(owner: SessionRow, kind: Kind, name: str) -> None:
    """Raise ConflictError if a flow depends on the graph or flow `name`."""
    if users := [user for user, _ in _find_references(owner, kind, name)]:
        raise _build_conflict(f"The {kind} {name!r} is used", users, f"{kind}_in_use")


def check_unpinned(owner: SessionRow, kind: Kind, name: str, number: int) -> None:
    """Raise ConflictError if a flow pins version `number` of the graph or flow `name`."""
    if users := [user for user, pinned in _find_references(owner, kind, name) if pinned == number]:
        subject = f"Version {number} of the {kind} {name!r} is pinned"
        raise _build_conflict(subject, users, "version_in_use")


def _build_conflict(subject: str, users: list[FlowVersion], code: str) -> ConflictError:
    labels = [f"{name!r} (version {n})" for name, n in sorted({(u.name, u.number) for u in users})]
    return ConflictError(
        f"{subject} by the flows {', '.join(labels):.500}. Delete those flows or versions first, "
        "or add ?force=true.",
        code,
    )


def check_targets_exist(owner: SessionRow, definition: Definition) -> None:
    """Raise FlowError if a target was deleted after `definition` was resolved."""
    for target in _get_targets(definition):
        if target.graph is not None:
            graphs = (graph for graph in owner.graphs if graph.name == target.graph)
            numbers = [row.number for graph in graphs for row in graph.versions]
        elif target.flow is not None:
            numbers = [row.number for row in flow_rows.rows_of(owner, target.flow)]
        else:
            continue
        if not numbers or target.version not in (None, *numbers):
            label = f"the graph {target.graph!r}" if target.graph else f"the flow {target.flow!r}"
            prefix = "" if target.version is None else f"version {target.version} of "
            raise FlowError(f"The flow uses {prefix}{label}, which has been deleted.")
