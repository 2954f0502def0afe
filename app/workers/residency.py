"""In the executor: what all programs share, and which of them must unload to make room."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from app.errors import GraphkilnError
from app.runtime.budget import Budget, BudgetFullError
from app.runtime.cache import CompileCache
from app.runtime.device import Device
from app.workers.messages import OpenRegion
from app.workers.ranges import RangeHeldError, Ranges
from app.workers.state import States

SHORTAGES = (BudgetFullError, RangeHeldError)


class Resident(Protocol):
    users: int
    last_used: int
    device: Device

    def unload(self) -> None:
        """Waits for its users to finish."""


class Residency:
    def __init__(self, cache: CompileCache, device: Device) -> None:
        self.cache, self.device = cache, device
        self.ranges = Ranges(device.allocate)
        self.states = States(device.budget)
        self.loaded: set[Resident] = set()
        self._budget_bytes = device.budget.limit
        self._making_room = threading.Lock()

    @property
    def mapped_bytes(self) -> int:
        """Of the server's regions, which count against the CPU's budget."""
        return self.ranges.mapped_bytes if self.device.name == "cpu" else 0

    def open_region(self, opened: OpenRegion) -> None:
        self.ranges.open(opened)
        self.device.budget.limit = self._budget_bytes - self.mapped_bytes

    def close_region(self, region: int) -> None:
        self.ranges.close(region)
        self.device.budget.limit = self._budget_bytes - self.mapped_bytes

    def make_room_for_regions(self) -> None:
        """Unload until what is loaded fits beside them."""
        with suppress(GraphkilnError, MemoryError):  # Whoever uses the region gets the error.
            self.with_room(self.ranges.allocate_all, None)
        budget = self.device.budget
        with self._making_room:
            if budget.used > budget.limit:
                self.device.release_scratch()
            while budget.used > budget.limit and self._unload_one(self.loaded.copy(), None):
                pass

    def with_room[Result](self, work: Callable[[], Result], worker: Resident | None) -> Result:
        """Do `work`, again after each unload that it needs. Call this with no program entered."""
        if not self._making_room.locked():
            try:
                return work()
            except SHORTAGES:
                pass
        # New work queues up behind this lock, so the room that is made here is not taken.
        with self._making_room:
            tries_alone = 0
            while True:
                loaded = self.loaded.copy()
                try:
                    return work()
                except RangeHeldError as held:
                    held.unload()
                except BudgetFullError as full:
                    tries_alone += self._holders(loaded, full.budget) <= {worker}
                    # The first try alone unloads the worker, and so waits for its other runs.
                    if tries_alone > 1:
                        raise
                    self._unload_one(self._holders(self.loaded.copy(), full.budget), worker)

    def _holders(self, loaded: set[Resident], budget: Budget) -> set[Resident]:
        whole = budget is self.device.budget
        return {each for each in loaded if whole or each.device.budget is budget}

    def _unload_one(self, among: set[Resident], spared: Resident | None) -> bool:
        """The idle one that was used least recently; failing that a busy one, and `spared` last."""
        victim = min(among, key=lambda r: (r is spared, r.users > 0, r.last_used), default=None)
        if victim:
            victim.unload()
        return victim is not None
