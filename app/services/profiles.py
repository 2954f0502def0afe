"""A graph's time per kernel, set against the device's measured ceilings."""

import asyncio
from dataclasses import dataclass
from typing import Literal

from app.runtime.findings import Ceilings
from app.runtime.reports import DebugDump, DebugFlag, TaskProfile
from app.services.queries import Queries
from app.services.records import Version
from app.workers import messages
from app.workers.compilers import Lane

PLAIN_LOOPS = "loops"
"""The kind of a kernel whose count of operations is only an estimate for the scheduler."""

_FLAGS = frozenset({DebugFlag.TASKS, DebugFlag.KERNELS, DebugFlag.PROFILE})

Ceiling = Literal["compute", "memory", "cache"]


@dataclass(frozen=True)
class KernelProfile:
    task: int
    label: str
    kind: str
    """Such as `matmul`, `loops`, or `host` for nodes that the host engine runs."""
    nodes: tuple[str, ...]
    seconds: float
    share: float
    gflops: float | None
    gbps: float
    """The sizes of its tensors over its time."""
    ceiling: Ceiling
    """The one that it comes closest to."""
    of_ceiling: float


@dataclass(frozen=True)
class Profile:
    """At the shapes of the last run. The slowest kernel comes first."""

    seconds: float
    gflops: float
    ceilings: Ceilings
    kernels: list[KernelProfile]
    untimed_tasks: int
    """Loops, whose bodies count once, and host tasks that refuse the made-up values."""


class Profiles:
    def __init__(self, queries: Queries) -> None:
        self._queries = queries
        self._alone = asyncio.Lock()
        """Two measurements at once would spoil each other."""

    async def profile(self, version: Version, *, measure_device: bool = False) -> Profile:
        async with self._alone:
            device = await self._queries.last_device(version)
            dump = await self._queries.debug(version, _FLAGS)
            task = messages.MeasureDevice(measure_device, device.hardware.target)
            measured = await device.node.compilers.perform(task, Lane.UPLOAD, None)
        assert isinstance(measured, messages.Measured)
        return against_ceilings(dump, measured.ceilings)


def against_ceilings(dump: DebugDump, ceilings: Ceilings) -> Profile:
    tasks = {task.id: task for task in dump.tasks or ()}
    kinds: dict[int | None, str] = {kernel.id: kernel.kind for kernel in dump.kernels or ()}
    timed = sorted((t for t in dump.profile or () if t.seconds), key=lambda t: -t.seconds)
    total = sum(each.seconds for each in timed)

    def describe(timing: TaskProfile) -> KernelProfile:
        task = tasks[timing.task]
        kind, gbps = kinds.get(task.kernel, task.kind), timing.bytes / timing.seconds / 1e9
        gflops = None if kind in (PLAIN_LOOPS, "host") else timing.flops / timing.seconds / 1e9
        return KernelProfile(
            *(task.id, task.label, kind, task.nodes),
            *(timing.seconds, timing.seconds / total, gflops, gbps),
            *_nearest(gflops or 0, gbps, ceilings),
        )

    kernels = [describe(each) for each in timed]
    others = {task.id for task in tasks.values() if task.kind in ("host", "loop")}
    return Profile(
        seconds=total,
        gflops=sum((kernel.gflops or 0) * kernel.share for kernel in kernels),
        ceilings=ceilings,
        kernels=kernels,
        untimed_tasks=len(others - {each.task for each in timed}),
    )


def _nearest(gflops: float, gbps: float, ceilings: Ceilings) -> tuple[Ceiling, float]:
    """A kernel that reads faster than memory can deliver must have had its data in a cache."""
    reading: tuple[Ceiling, float] = ("memory", gbps / ceilings.memory_gbps)
    if gbps > ceilings.memory_gbps:
        reading = ("cache", gbps / ceilings.cache_gbps)
    computing = gflops / ceilings.gflops
    return ("compute", computing) if computing > reading[1] else reading
