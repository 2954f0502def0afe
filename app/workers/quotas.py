"""In the executor: a second handle on the device for each quota, with a budget and scratch."""

import threading
from collections import Counter

from app.runtime.budget import PartOfBudget
from app.runtime.device import Device
from app.runtime.devices import open_device
from app.workers.messages import Quota


class Quotas:
    def __init__(self, whole: Device, name: str) -> None:
        self._whole, self._name = whole, name
        self._parts: dict[Quota, Device] = {}
        self._users: Counter[Quota] = Counter()
        self._lock = threading.Lock()

    def join(self, quota: Quota) -> Device:
        whole = self._whole
        with self._lock:
            if quota not in self._parts:
                part = self._parts[quota] = open_device(
                    self._name, whole.cache, whole.threads, whole.max_run_bytes, whole.budget.limit
                )
                part.budget = PartOfBudget(quota.bytes, part.release_scratch, whole.budget)
            self._users[quota] += 1
            return self._parts[quota]

    def leave(self, quota: Quota) -> None:
        """For a program that has been unloaded for good."""
        with self._lock:
            self._users -= Counter([quota])
            if quota not in self._users:
                self._parts.pop(quota).close()
