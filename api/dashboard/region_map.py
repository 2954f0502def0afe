"""Who uses which bytes of a session's regions."""

from collections import defaultdict
from dataclasses import dataclass

from app.services.assembly import Services
from app.services.bases import BaseInfo
from app.services.regions import RegionInfo


@dataclass(frozen=True)
class Use:
    graph: str
    base: BaseInfo
    row: int
    """Graphs may share bytes, such as scratch. Uses that overlap are in different rows."""


@dataclass(frozen=True)
class RegionMap:
    region: RegionInfo
    uses: list[Use]
    used_bytes: int


def region_maps(services: Services, session: str, regions: list[RegionInfo]) -> list[RegionMap]:
    bases: defaultdict[str, list[tuple[str, BaseInfo]]] = defaultdict(list)
    for graph in services.catalog.graphs(session):
        for base in graph.serving.bases:
            bases[base.region].append((graph.name, BaseInfo.of(base)))
    return [_map(region, bases[region.name]) for region in regions]


def _map(region: RegionInfo, bases: list[tuple[str, BaseInfo]]) -> RegionMap:
    uses, used = [], 0
    row_ends: list[int] = []
    for graph, base in sorted(bases, key=lambda pair: pair[1].offset):
        end = base.offset + base.bytes
        used += max(end - max([base.offset, *row_ends]), 0)
        row = next((n for n, taken in enumerate(row_ends) if taken <= base.offset), len(row_ends))
        row_ends[row : row + 1] = [end]
        uses.append(Use(graph, base, row))
    return RegionMap(region, uses, used)
