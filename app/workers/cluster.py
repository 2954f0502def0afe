"""Every device that the server can use, by its logical id, and which of them an option means."""

import asyncio
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from app.errors import OptionError
from app.runtime.hardware import Hardware
from app.runtime.jit import digest_of
from app.workers.device_names import AUTO, CPU, GPU, GPU_PRECISIONS, logical_id
from app.workers.errors import DeviceDownError
from app.workers.executors import Executor
from app.workers.nodes import Node

UNAVAILABLE = "device_unavailable"


@dataclass(eq=False)
class Device:
    """It stays, unhealthy, while its node is gone."""

    id: str
    node: Node
    hardware: Hardware
    executor: Executor

    @property
    def healthy(self) -> bool:
        return self.executor.failure is None

    @property
    def is_gpu(self) -> bool:
        return self.hardware.name != CPU

    @property
    def budget_bytes(self) -> int:
        return self.executor.config.budget_bytes or self.hardware.memory_bytes

    @property
    def target_digest(self) -> str:
        return digest_of(self.hardware.target)

    def __str__(self) -> str:
        return f"{self.id} ({self.hardware.name})"


class Cluster:
    def __init__(self) -> None:
        self.nodes: dict[int, Node] = {}
        self.devices: dict[str, Device] = {}
        """In the order of their ids. It is replaced, never changed, so any thread may read it."""
        self.next_id = itertools.count(1).__next__
        """Numbers programs and calls, on all devices alike."""
        self.epoch = 0
        """Grows whenever a device comes, fails or recovers."""
        self._listeners: list[Callable[[], None]] = []

    @property
    def home(self) -> Node:
        """The server's own machine."""
        return self.nodes[0]

    def subscribe(self, listener: Callable[[], None]) -> None:
        """Have `listener` called whenever the epoch has grown."""
        self._listeners.append(listener)

    def join(self, node: Node) -> None:
        """Take up a node whose inventory is known: a new one, or one that has come back."""
        self.nodes[node.number] = node
        devices = dict(self.devices)
        for hardware in node.inventory.devices:
            name = logical_id(node.number, hardware.name)
            config = replace(node.config, device=hardware.name)
            if hardware.name != CPU:
                config = replace(config, budget_bytes=int(hardware.memory_bytes * config.gpu_share))
            if name not in devices:
                executor = Executor(name, node, self.next_id, self._changed)
                devices[name] = Device(name, node, hardware, executor)
            devices[name].hardware = hardware
            devices[name].executor.start(config)
        self.devices = dict(sorted(devices.items(), key=lambda item: _numbers(item[0])))
        self._changed()

    def _changed(self) -> None:
        self.epoch += 1
        for listener in self._listeners:
            listener()

    async def close(self) -> None:
        await asyncio.gather(
            *(node.compilers.close() for node in self.nodes.values()),
            *(device.executor.stop() for device in self.devices.values()),
        )

    def device(self, name: str) -> Device:
        """By its logical id."""
        if name not in self.devices:
            raise self._missing(name)
        return self.devices[name]

    def tiers(self, option: str, precision: str = "fp32") -> list[list[Device]]:
        """The devices, healthy or not, that a value of the option `device` allows, best first."""
        allowed = [
            device
            for device in self.devices.values()
            if option in (AUTO, device.id, device.hardware.name)
            or (option == GPU and device.is_gpu)
        ]
        if not allowed:
            raise self._missing(option)
        if precision in GPU_PRECISIONS:
            allowed = [device for device in allowed if device.is_gpu]
            if not allowed:
                why = self._why_no_gpu() if option == AUTO else f"The device {option} is a CPU."
                raise OptionError(
                    f"The precision {precision} needs a GPU. {why} A CPU has fp32, strict and bf16."
                )

        def rank(device: Device) -> tuple[bool, bool]:
            return not device.node.takes_work, not device.is_gpu

        return [list(tier) for _, tier in itertools.groupby(sorted(allowed, key=rank), rank)]

    def _missing(self, name: str) -> OptionError:
        there = ", ".join(map(str, itertools.islice(self.devices.values(), 20)))
        return OptionError(
            f"This server has no device {name}. It has {there}. {self._why_no_gpu()}".strip(),
            UNAVAILABLE,
        )

    def _why_no_gpu(self) -> str:
        reasons: dict[str, int] = {}
        for number, node in sorted(self.nodes.items()):
            if node.inventory.why_no_gpu:
                reasons.setdefault(node.inventory.why_no_gpu.rstrip("."), number)
        return " ".join(f"Node {n} has no CUDA device to use: {why}." for why, n in reasons.items())


def first_healthy(tiers: Sequence[Sequence[Device]]) -> list[Device]:
    """The healthy devices of the first tier that has any."""
    return next(filter(None, ([d for d in tier if d.healthy] for tier in tiers)), [])


def all_down(tiers: Sequence[Sequence[Device]]) -> DeviceDownError:
    failures = [device.executor.failure for tier in tiers for device in tier]
    causes = " ".join([failure.detail for failure in failures if failure][:3])
    return DeviceDownError(f"No device that may do this is up. {causes}".strip())


def _numbers(name: str) -> list[int]:
    return [int(part) for part in name.split(":")]
