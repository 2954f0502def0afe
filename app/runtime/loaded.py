"""A variant in memory: runs its Init, binds its Main to a request's sizes, and runs its DeInit."""

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from app.compiler.dtypes import NATIVE, Array, DType
from app.compiler.engine import THREADS
from app.compiler.formulas import evaluate
from app.compiler.memory import ALIGNMENT
from app.compiler.plan import Action, Plan, Task
from app.engines.host.sessions import HostSession
from app.errors import InputError
from app.runtime.device import Linked
from app.runtime.placement import Placement, RunMemory
from app.runtime.records import VariantRecord
from app.runtime.spans import Bytes

_SMALL_OUTPUT_BYTES = 16 << 10
_NOTHING = np.zeros(1, np.uint8)

_Maker = Callable[[tuple[int, ...], DType], Array]


class KernelError(Exception):
    """A kernel met an index that is not below `limit`, or (if that is negative) a divisor of 0."""

    def __init__(self, node: int, value: int, limit: int) -> None:
        problem = f"the index {value} is outside an axis of size {limit}"
        super().__init__("an integer was divided by zero" if limit < 0 else problem)
        self.node = node


@dataclass
class _Resources:
    library: Linked | None = None
    fixed: Bytes = field(default_factory=lambda: _NOTHING)
    weights: dict[int, Bytes] = field(default_factory=dict)

    def release(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            if task.action == Action.UNLINK_CODE and self.library:
                self.library.close()
            elif task.action == Action.FREE_FIXED:
                self.fixed = _NOTHING
            elif task.action == Action.UNMAP_WEIGHTS:
                self.weights.pop(task.block, None)


class LoadedVariant:
    """DeInit runs when the last reference goes, so a run in flight always keeps its code."""

    def __init__(self, name: str, record: VariantRecord, placement: Placement) -> None:
        self._name, self._record, self._placement = name, record, placement
        self.device = device = placement.device
        self.variant = record.variant
        self.plan: Plan = record.variant.plan
        self.host = HostSession(record.host, device.threads) if record.host else None
        self._held = held = _Resources()
        weakref.finalize(self, held.release, self.plan.deinit).atexit = False
        sizes = evaluate(self.plan.formulas, {**record.variant.hints, str(THREADS): device.threads})
        for task in self.plan.init:
            self._acquire(task, sizes)
        self.library, self.fixed = held.library, held.fixed
        self.weights = tuple(held.weights[block] for block in sorted(held.weights))
        if any(task.call for task in self.plan.init):
            device.bind(self, sizes, is_main=False).run([], {})
        if not record.variant.symbols:
            device.prepare(self, sizes)

    def _acquire(self, task: Task, sizes: Sequence[int]) -> None:
        if task.action == Action.LINK_CODE:
            codes = {t.call.code for t in (*self.plan.init, *self.plan.main) if t.call}
            self._held.library = self.device.link(self._record.code, codes)
        elif task.action == Action.ALLOCATE_FIXED:
            self.device.check_run(sizes[self.plan.fixed_bytes])
            self._held.fixed = self._placement.fixed(self._name, sizes[self.plan.fixed_bytes])
        elif task.action == Action.MAP_WEIGHTS:
            self._held.weights[task.block] = self._placement.weights(
                self._record.weights[task.block]
            )

    def bind(self, sizes: Sequence[int]) -> "Binding":
        return self.device.bind(self, sizes, is_main=True)


class Binding(ABC):
    """A variant's Main or Init at one set of sizes: all that a run needs worked out, done once."""

    def __init__(self, loaded: LoadedVariant, sizes: Sequence[int], is_main: bool) -> None:
        plan = loaded.plan
        self.loaded = loaded
        self._tasks = plan.main if is_main else plan.init
        self.features = sizes[plan.refreshable_bytes] if is_main else 0
        """Bytes."""
        self._outputs: list[tuple[str, _Maker, tuple[int, ...], DType]] = []
        self._output_bytes = 0
        for output in plan.outputs if is_main else ():
            shape, dtype = tuple(sizes[slot] for slot in output.shape), NATIVE[output.dtype]
            size = math.prod(shape) * dtype.itemsize
            make = np.empty if size < _SMALL_OUTPUT_BYTES else _aligned_empty
            self._outputs.append((output.name, make, shape, dtype))
            self._output_bytes += size

    @abstractmethod
    def run(
        self, arrays: list[Array], values: dict[str, Any], memory: RunMemory | None = None
    ) -> None:
        """`arrays` has a C-contiguous one for each port. The outputs join `values`."""

    @abstractmethod
    def time_tasks(self, inputs: Sequence[Array]) -> list[float]:
        """The seconds that each kernel takes on its own. Errors are ignored."""


def _aligned_empty(shape: tuple[int, ...], dtype: DType) -> Array:
    """NumPy aligns to 16 bytes only, so that whole vectors would straddle cache lines."""
    room = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, room, -room.__array_interface__["data"][0] % ALIGNMENT)


def room_for[Room: Bytes](room: Room, name: str, shape: tuple[int, ...], dtype: DType) -> Room:
    """The start of the bytes that the caller gave for the output `name`."""
    size = math.prod(shape) * dtype.itemsize
    if size > len(room):
        raise InputError(
            f"The output {name!r} of {dtype}{list(shape)} takes {size:,} bytes, but was given "
            f"room for {len(room):,}.",
            "output_too_large",
        )
    return cast(Room, room[:size])


def view_of(room: Array, name: str, shape: tuple[int, ...], dtype: DType) -> Array:
    return room_for(room, name, shape, dtype).view(dtype).reshape(shape)
