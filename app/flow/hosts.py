"""Chooses the node for each process of a flow's functions."""

from collections import Counter
from collections.abc import Sequence

from app.flow.placement import Site
from app.workers.cluster import Cluster, Device, all_down, first_healthy
from app.workers.device_names import CPU


class Hosts:
    """Spreads a stage's instances first, and then the stages."""

    def __init__(self, cluster: Cluster, sites: dict[str, Site]) -> None:
        self._cluster, self._sites = cluster, sites
        self._taken: dict[tuple[str, int], Device] = {}

    def _tiers(self, stage: str) -> Sequence[Sequence[Device]]:
        site = self._sites[stage]
        return site.tiers if site.named else self._cluster.tiers(CPU)

    def _best(self, stage: str) -> list[Device]:
        return first_healthy([[d for d in tier if d.node.alive] for tier in self._tiers(stage)])

    def choose(self, stage: str, instance: int) -> Device:
        """The CPU of a node. Raises DeviceDownError."""
        before = self._taken.pop((stage, instance), None)
        if not (best := self._best(stage)):
            raise all_down(self._tiers(stage))
        own = Counter(device for (name, _), device in self._taken.items() if name == stage)
        every = Counter(self._taken.values())
        chosen = min(best, key=lambda device: (own[device], device is not before, every[device]))
        self._taken[stage, instance] = chosen
        return chosen

    def is_relieved(self, stage: str, device: Device) -> bool:
        """Whether this is a spare, and a primary is healthy again."""
        site = self._sites[stage]
        primary = site.named and any(each in site.tiers[0] for each in self._best(stage))
        return primary and device not in site.tiers[0]
