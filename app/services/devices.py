"""What there is to say of each device and its executor."""

import asyncio
import contextlib
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

import msgspec

from app.errors import GraphkilnError, OptionError
from app.services import placing
from app.services.records import Version
from app.workers import messages
from app.workers.cluster import Cluster, Device, all_down, first_healthy
from app.workers.messages import DeviceReport

_PATIENCE_SECONDS = 1.5


@dataclass(frozen=True)
class ExecutorInfo:
    pid: int
    resident_bytes: int
    restarts: int
    loaded_graphs: int
    open_calls: int
    runs: int
    """Since the server started."""


@dataclass(frozen=True)
class DeviceInfo:
    id: str
    """`node:device`."""
    name: str
    node: int
    node_name: str
    description: str
    healthy: bool
    error: str | None
    """Why it is not healthy."""
    why_no_gpu: str | None
    """With a CPU: why its node has no GPU, or why one is left out."""
    threads: int
    memory_bytes: int
    memory_in_use_bytes: int
    scratch_bytes: int
    budget_bytes: int
    budget_used_bytes: int
    """By regions, loaded graphs, scratch, variables and sequences."""
    executors: list[ExecutorInfo]


class Devices:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._reports: dict[Device, DeviceReport] = {}

    async def describe(self) -> list[DeviceInfo]:
        """An executor that does not answer in time shows its last figures."""
        return await asyncio.gather(*map(self._describe, self._cluster.devices.values()))

    def get_unready_reason(self, devices: Iterable[Device] | None = None) -> str | None:
        """Return why work on `devices` (by default, all) would fail or hang, or None."""
        devices = list(self._cluster.devices.values() if devices is None else devices)
        for device in devices:
            if device.executor.is_unresponsive:
                return f"The executor of the device {device.id} does not answer."
        return None if any(device.healthy for device in devices) else all_down([devices]).detail

    def get_version_unready_reason(self, version: Version) -> str | None:
        """The same for the devices that take the runs of `version`, without the final period."""
        try:
            tiers = placing.tiers(self._cluster, version)
        except OptionError as error:
            return error.detail.rstrip(".")
        reason = self.get_unready_reason(first_healthy(tiers) or chain.from_iterable(tiers))
        return reason and reason.rstrip(".")

    def executors(self) -> dict[str, ExecutorInfo]:
        """By device."""
        devices = self._cluster.devices.values()
        return {device.id: each for device in devices for each in _executors(device)}

    async def _describe(self, device: Device) -> DeviceInfo:
        with contextlib.suppress(TimeoutError, GraphkilnError):
            async with asyncio.timeout(_PATIENCE_SECONDS if device in self._reports else 10):
                answer = await device.executor.ask(messages.DescribeDevice)
            self._reports[device] = msgspec.convert(answer, DeviceReport)
        if not device.healthy:
            self._reports.pop(device, None)
        report = self._reports.setdefault(device, DeviceReport(0, 0, 0))
        executors, failure, node = _executors(device), device.executor.failure, device.node
        resident = sum(each.resident_bytes for each in executors)
        return DeviceInfo(
            id=device.id,
            name=device.hardware.name,
            node=node.number,
            node_name=node.name,
            description=device.hardware.description,
            healthy=device.healthy,
            error=failure.detail if failure else None,
            why_no_gpu=None if device.is_gpu else node.inventory.why_no_gpu,
            threads=report.threads,
            memory_bytes=device.hardware.memory_bytes,
            memory_in_use_bytes=report.budget_used_bytes if device.is_gpu else resident,
            scratch_bytes=report.scratch_bytes,
            budget_bytes=device.budget_bytes,
            budget_used_bytes=report.budget_used_bytes,
            executors=executors,
        )


def _executors(device: Device) -> list[ExecutorInfo]:
    executor, process = device.executor, device.executor.process
    if process is None or not process.pid:
        return []
    counts = executor.restarts, len(executor.loaded), executor.load, executor.runs
    return [ExecutorInfo(process.pid, process.resident_bytes(), *counts)]
