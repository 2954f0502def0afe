"""Runs a variant's tasks on the CPU, in one native call."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from app.compiler.dtypes import Array
from app.compiler.plan import KernelCall, Memory
from app.engines.cpu.backend import Library, kernel_name
from app.engines.cpu.emit.frame import ERROR_WORDS
from app.engines.cpu.pool import ThreadPool
from app.runtime.loaded import Binding, KernelError, LoadedVariant, view_of
from app.runtime.placement import RunMemory

_FEATURES, _FIXED, _FIRST_WEIGHTS = 2, 3, 4
"""Regions. The task table and the workspace come first, and the inputs and outputs last."""


@dataclass(frozen=True, slots=True)
class Scratch:
    """What one run in flight needs: room for its activations, and for its threads to work."""

    features: Array
    workspace: Array


class ScratchPool:
    def __init__(self, allocate: Callable[[int], Array]) -> None:
        self._allocate = allocate
        self._idle: list[Scratch] = []
        self.give_back: Callable[[Scratch], None] = self._idle.append
        self.release: Callable[[], None] = self._idle.clear

    @property
    def idle_bytes(self) -> int:
        return sum(scratch.features.size + scratch.workspace.size for scratch in list(self._idle))

    def borrow(self, features: int, workspace: int) -> Scratch:
        try:
            scratch = self._idle.pop()
        except IndexError:
            return Scratch(self._allocate(features), self._allocate(workspace))
        if len(scratch.features) >= features and len(scratch.workspace) >= workspace:
            return scratch
        wanted = ((scratch.features, features), (scratch.workspace, workspace))
        parts = [part if len(part) >= size else size for part, size in wanted]
        del scratch, wanted  # so that the old and the new never exist together
        return Scratch(*(self._allocate(p) if isinstance(p, int) else p for p in parts))


class CpuBinding(Binding):
    """All the bytes that it is given are NumPy arrays."""

    def __init__(
        self,
        loaded: LoadedVariant,
        sizes: Sequence[int],
        is_main: bool,
        pool: ThreadPool,
        scratch: ScratchPool,
    ) -> None:
        super().__init__(loaded, sizes, is_main)
        self._pool, self._scratch = pool, scratch
        self._constants = cast(tuple[Array, ...], (loaded.fixed, *loaded.weights))
        self._calls = [task.call for task in self._tasks if task.call]
        each = max((sizes[call.scratch] for call in self._calls), default=0)
        loaded.device.check_run(self.features + self._output_bytes + each * pool.threads)
        words = [self._words(call, sizes) for call in self._calls]
        self._table, self._workspace = pool.table(words, each)

    def _words(self, call: KernelCall, sizes: Sequence[int]) -> list[int]:
        """A kernel task as the scheduler reads it."""
        loaded = self.loaded
        assert isinstance(loaded.library, Library)
        inputs = _FIRST_WEIGHTS + len(loaded.weights)
        firsts = {
            Memory.REFRESHABLE: _FEATURES,
            Memory.FIXED: _FIXED,
            Memory.CONST: _FIRST_WEIGHTS,
            Memory.INPUT: inputs,
            Memory.OUTPUT: inputs + len(loaded.variant.patterns),
        }
        arguments = [sizes[slot] for slot in call.symbols]
        for number in call.buffers:
            buffer = loaded.plan.buffers[number]
            arguments += (firsts[buffer.memory] + buffer.block, sizes[buffer.offset])
        address = loaded.library.addresses[kernel_name(call.code)]
        return self._pool.task(address, sizes[call.units], sizes[call.flops], arguments)

    def run(
        self, arrays: list[Array], values: dict[str, Any], memory: RunMemory | None = None
    ) -> None:
        for name, make, shape, dtype in self._outputs:
            if memory and isinstance(room := memory.outputs.get(name), np.ndarray):
                values[name] = output = view_of(room, name, shape, dtype)
            else:
                values[name] = output = make(shape, dtype)
            arrays.append(output)
        given = memory and memory.refreshable
        if isinstance(given, np.ndarray) and len(given) >= self.features:
            scratch, features = self._scratch.borrow(0, self._workspace), given
        else:
            scratch = self._scratch.borrow(self.features, self._workspace)
            features = scratch.features
        regions = (self._table, scratch.workspace, features, *self._constants, *arrays)
        if failed := self._pool.run(regions):
            site, value, limit = scratch.workspace[: 8 * ERROR_WORDS].view(np.int64).tolist()
            raise KernelError(self._calls[failed - 1].sites[site - 1], value, limit)
        self._scratch.give_back(scratch)

    def time_tasks(self, inputs: Sequence[Array]) -> list[float]:
        arrays = (*inputs, *(make(shape, dtype) for _, make, shape, dtype in self._outputs))
        scratch, times = self._scratch.borrow(self.features, self._workspace), []
        for table in self._pool.split(self._table):
            regions = (table, scratch.workspace, scratch.features, *self._constants, *arrays)
            started = time.perf_counter()
            self._pool.run(regions)
            times.append(time.perf_counter() - started)
        self._scratch.give_back(scratch)
        return times
