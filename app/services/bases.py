"""Memory bases: where in the session's regions a graph keeps each kind of its memory."""

from dataclasses import dataclass

from app.errors import NotFoundError, OptionError
from app.services import base_rules, placing, rows
from app.services.catalog import Catalog, Edit
from app.services.deployments import Deployments
from app.services.errors import ConflictError
from app.services.holdings import BaseKind, Region, device_of
from app.services.queries import not_compiled
from app.services.records import Base, Failure, Version
from app.services.regions import Regions
from app.workers.cluster import Cluster, Device
from app.workers.wiring import Span
from models.tables import BaseRow

_PARTS_OF_FEATURE = {BaseKind.FIXED, BaseKind.REFRESHABLE}


@dataclass(frozen=True)
class BaseInfo:
    kind: BaseKind
    memory_type: str
    region: str
    offset: int
    bytes: int
    error: Failure | None
    """The rule that the graph's present sizes break. It does not run until that is mended."""

    @classmethod
    def of(cls, base: Base) -> "BaseInfo":
        start, end = base.whole.start, base.whole.end
        return cls(base.kind, base.memory_type, base.region, start, end - start, base.error)


@dataclass(frozen=True)
class MemoryBases:
    bases: list[BaseInfo]
    needs: dict[BaseKind, int] | None
    """The bytes that each kind takes, once the graph is compiled and bounded."""
    unbounded_reason: str | None


class Bases:
    def __init__(
        self, catalog: Catalog, deployments: Deployments, regions: Regions, cluster: Cluster
    ) -> None:
        self._cluster = cluster
        self._catalog = catalog
        self._deployments = deployments
        self._regions = regions

    def get(self, session: str, name: str) -> MemoryBases:
        version = self._catalog.graph(session, name).serving
        bases = [BaseInfo.of(base) for base in version.bases]
        needs = version.product.needs if version.product and not version.rebuild_reason else None
        if needs is None or needs.unbounded:
            return MemoryBases(bases, None, needs.unbounded if needs else None)
        return MemoryBases(bases, {k: sum(base_rules.sizes_of(k, needs)) for k in BaseKind}, None)

    async def set(
        self, session: str, name: str, kind: BaseKind, region: str, offset: int
    ) -> BaseInfo:
        target = self._catalog.holdings(session).region(region)
        loaded = self._deployments.is_loaded(self._catalog.graph(session, name).serving)
        tensors = [span for span in self._regions.tensors if span.region == target.id]

        def place(edit: Edit) -> Base:
            graph = rows.graph_row(edit.db, session, name)
            version = edit.read(graph).serving
            if version.product is None or version.rebuild_reason:
                raise not_compiled(version)
            _check_kinds(version, kind)
            device = self._device_for(
                version, kind, rows.read_holdings(graph.session).region(region)
            )
            home = next(row for row in graph.session.regions if row.name == region)
            row = next((row for row in graph.bases if row.kind == kind), None)
            if row is None:
                row = BaseRow(kind=kind, held_bytes=0, scratch_bytes=0)
            row.memory_type = "device" if device.is_gpu else "host"
            row.region, row.offset = home, offset
            base_rules.fit(row, graph, version.product.needs)
            graph.bases = [*(other for other in graph.bases if other is not row), row]
            placed = edit.save(graph).serving
            base = next(base for base in placed.bases if base.kind is kind)
            if loaded and base not in version.bases and not _can_move(base):
                raise _is_loaded(version, kind)
            _check_no_tensors(base, tensors)
            edit.refit_bases(graph.session)
            return base

        return BaseInfo.of(await self._catalog.edit(place))

    def _device_for(self, version: Version, kind: BaseKind, region: Region) -> Device:
        """The region's. The graph will run only there, with the sizes that it was compiled to."""
        device = self._cluster.device(device_of(region.device))
        where = f"The region {region.name!r} is on the device {device}"
        for other in version.bases:
            if other.kind is not kind and other.device != device.id:
                raise OptionError(
                    f"{where}, but the graph's {other.kind} memory is on {other.device}.",
                    "wrong_memory_type",
                )
        assert version.build is not None
        allowed = any(device in tier for tier in placing.allowed(self._cluster, version))
        if not allowed or version.build.target != device.target_digest:
            raise OptionError(
                f"{where}, but the graph was compiled for another. Use a region on the graph's "
                f'device, or set its option device to "{device.id}".',
                "wrong_memory_type",
            )
        return device

    async def delete(self, session: str, name: str, kind: BaseKind | None) -> None:
        """Give one kind of memory, or all, back to the device."""
        version = self._catalog.graph(session, name).serving
        doomed = [base for base in version.bases if kind in (None, base.kind)]
        if kind and not doomed:
            raise NotFoundError(f"The graph {name!r} has no {kind} memory base.", "base_not_found")
        for base in doomed:
            if self._deployments.is_loaded(version) and not _can_move(base):
                raise _is_loaded(version, base.kind)

        def delete(edit: Edit) -> None:
            graph = rows.graph_row(edit.db, session, name)
            graph.bases = [row for row in graph.bases if kind not in (None, row.kind)]
            edit.save(graph)
            edit.refit_bases(graph.session)

        await self._catalog.edit(delete)


def _check_kinds(version: Version, kind: BaseKind) -> None:
    for other in version.bases:
        pair = {kind, other.kind}
        if BaseKind.FEATURE in pair and pair & _PARTS_OF_FEATURE:
            raise ConflictError(
                f"The graph has a {other.kind} memory base, which excludes a {kind} one: feature "
                "memory is the fixed and the refreshable together. DELETE that one first.",
                "base_excluded",
            )


def _can_move(base: Base) -> bool:
    holds_nothing = base.held.start == base.held.end
    return holds_nothing and base.kind in (BaseKind.FEATURE, BaseKind.REFRESHABLE)


def _is_loaded(version: Version, kind: BaseKind) -> ConflictError:
    return ConflictError(
        f"The {kind} memory of the graph {version.graph!r} keeps its content from load to unload, "
        "so its base cannot change now. POST the graph's /unload first.",
        "graph_loaded",
    )


def _check_no_tensors(base: Base, tensors: list[Span]) -> None:
    for span in filter(base.whole.overlaps, tensors):
        raise ConflictError(
            f"The base ({base.whole}) overlaps a tensor ({span}) of a run that has not ended.",
            "overlap",
        )
