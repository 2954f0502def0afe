"""In the executor: the requests that wait for a thread, most urgent first."""

import threading
from collections import Counter
from collections.abc import Hashable

from app.workers.batches import Waiting, batch_length
from app.workers.slots import Slot


class RunQueue:
    """A batch is made of what already waits when a thread comes free, so none waits for one."""

    def __init__(self) -> None:
        self._groups: dict[Hashable, list[Waiting]] = {}
        self._changed = threading.Condition()
        self._free_threads = 0
        self._in_flight: Counter[Slot] = Counter()

    def put(self, requests: list[Waiting]) -> None:
        with self._changed:
            for request in requests:
                self._groups.setdefault(request.group, []).append(request)
            self._changed.notify(len(requests))

    def take(self) -> list[Waiting]:
        """The next batch, leaving a fair share for other free instances. Call `done` after it."""
        with self._changed:
            self._free_threads += 1
            ready = self._changed.wait_for(self._ready)
            group = min(ready, key=lambda g: (g[0].run.priority, g[0].arrived))
            sharers = min(self._free_threads, self._free_instances(group[0]))
            share = -(-sum(map(len, ready)) // sharers)
            self._free_threads -= 1
            self._in_flight[group[0].slot] += 1
            return self._remove(group, slice(batch_length(group[:share])))

    def done(self, batch: list[Waiting]) -> None:
        with self._changed:
            self._in_flight -= Counter([batch[0].slot])
            self._changed.notify(len(self._groups))

    def _ready(self) -> list[list[Waiting]]:
        return [group for group in self._groups.values() if self._free_instances(group[0]) > 0]

    def _free_instances(self, request: Waiting) -> int:
        if request.instances is None:
            return self._free_threads
        return request.instances - self._in_flight[request.slot]

    def cancel(self, call: int) -> bool:
        """Whether the run was still waiting."""
        with self._changed:
            for group in self._groups.values():
                for index, request in enumerate(group):
                    if request.run.id == call:
                        self._remove(group, slice(index, index + 1))
                        return True
        return False

    def _remove(self, group: list[Waiting], part: slice) -> list[Waiting]:
        removed = group[part]
        del group[part]
        if not group:
            del self._groups[removed[0].group]
        return removed
