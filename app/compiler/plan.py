"""The plan form: buffers with offsets, and the tasks of Init, Main and DeInit.

A plan is plain data. Each size in it is a slot of its `formulas`, which a request's sizes fill.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from app.compiler.formulas import Formula, Slot

Stage = Literal["first", "body", "last"]


class Memory(StrEnum):
    INPUT = "input"
    OUTPUT = "output"
    CONST = "const"
    FIXED = "fixed"
    REFRESHABLE = "refreshable"


class Action(StrEnum):
    LINK_CODE = "link code"
    UNLINK_CODE = "unlink code"
    MAP_WEIGHTS = "map weights"
    UNMAP_WEIGHTS = "unmap weights"
    ALLOCATE_FIXED = "allocate fixed memory"
    FREE_FIXED = "free fixed memory"
    BORROW_SCRATCH = "borrow scratch"
    RETURN_SCRATCH = "return scratch"
    COPY_IN = "copy to the device"
    KERNEL = "kernel"
    JOIN = "join streams"
    COPY_OUT = "copy to the host"


RELEASES: Mapping[Action, Action] = {
    Action.LINK_CODE: Action.UNLINK_CODE,
    Action.MAP_WEIGHTS: Action.UNMAP_WEIGHTS,
    Action.ALLOCATE_FIXED: Action.FREE_FIXED,
    Action.BORROW_SCRATCH: Action.RETURN_SCRATCH,
}


@dataclass(frozen=True)
class Buffer:
    name: str
    dtype: str
    shape: tuple[Slot, ...]
    bytes: Slot
    memory: Memory
    block: int
    """Which input, output or file of weights."""
    offset: Slot
    first: int
    last: int
    """The first task of Main that needs its content, and the last that may run while one does."""


@dataclass(frozen=True)
class KernelCall:
    code: int
    buffers: tuple[int, ...]
    """The first one is written."""
    symbols: tuple[Slot, ...]
    units: Slot
    flops: Slot
    scratch: Slot
    sites: tuple[int, ...]
    """The ONNX node to blame for an error at each site of the kernel."""
    nodes: tuple[int, ...]
    not_fused: str
    extents: tuple[Slot, ...] = ()


@dataclass(frozen=True)
class Task:
    action: Action
    stage: Stage
    label: str
    block: int = 0
    call: KernelCall | None = None
    stream: int = 0
    after: tuple[int, ...] = ()
    """The tasks of Main on other streams for whose events it waits."""


@dataclass(frozen=True)
class Output:
    name: str
    dtype: str
    shape: tuple[Slot, ...]


@dataclass(frozen=True)
class Plan:
    formulas: tuple[Formula, ...]
    buffers: tuple[Buffer, ...]
    outputs: tuple[Output, ...]
    init: tuple[Task, ...]
    main: tuple[Task, ...]
    deinit: tuple[Task, ...]
    fixed_bytes: Slot
    refreshable_bytes: Slot

    @property
    def streams(self) -> int:
        return 1 + max(task.stream for task in self.main)

    @property
    def events(self) -> int:
        return len({number for task in self.main for number in task.after})

    def check(self, sizes: Sequence[int]) -> None:
        """Raise AssertionError if, at these sizes, live buffers overlap or a resource leaks."""
        for tasks in ((*self.init, *self.deinit), self.main):
            held: list[tuple[Action, int]] = []
            for task in tasks:
                if task.action in RELEASES:
                    held.append((RELEASES[task.action], task.block))
                elif task.action in RELEASES.values():
                    assert held.pop() == (task.action, task.block), f"{task} is out of order"
            assert not held, f"nothing does {held}"
        for memory, limit in (
            (Memory.FIXED, self.fixed_bytes),
            (Memory.REFRESHABLE, self.refreshable_bytes),
        ):
            live: list[Buffer] = []
            for buffer in sorted(
                (b for b in self.buffers if b.memory == memory), key=lambda b: b.first
            ):
                start, end = sizes[buffer.offset], sizes[buffer.offset] + sizes[buffer.bytes]
                assert end <= sizes[limit], f"{buffer} ends outside its memory"
                live = [other for other in live if other.last >= buffer.first]
                for other in live:
                    apart = (
                        end <= sizes[other.offset]
                        or sizes[other.offset] + sizes[other.bytes] <= start
                    )
                    in_place = (
                        memory == Memory.REFRESHABLE
                        and other.last == buffer.first
                        and other.offset == buffer.offset
                    )
                    assert apart or in_place, f"{buffer} overlaps {other}"
                live.append(buffer)

    def lower_bound(self, sizes: Sequence[int]) -> int:
        """The most bytes of activations that are alive at once. An in-place result counts once."""
        changes = [0] * (len(self.main) + 2)
        scratch = [buffer for buffer in self.buffers if buffer.memory == Memory.REFRESHABLE]
        reused = {(buffer.first, buffer.offset) for buffer in scratch}
        for buffer in scratch:
            handed_on = buffer.last > buffer.first and (buffer.last, buffer.offset) in reused
            changes[buffer.first] += sizes[buffer.bytes]
            changes[buffer.last + (not handed_on)] -= sizes[buffer.bytes]
        return max(itertools.accumulate(changes))

    def __str__(self) -> str:
        frames = (("init", self.init), ("main", self.main), ("deinit", self.deinit))
        return "\n".join(
            f"{frame} {task.stage}: {task.label}" + (f" {task.call.buffers}" if task.call else "")
            for frame, tasks in frames
            for task in tasks
        )
