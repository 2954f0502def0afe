"""The threads that help with large tasks, and the entry into the native scheduler."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from app.compiler.dtypes import Array
from app.compiler.memory import ALIGNMENT
from app.engines.cpu import scheduler
from app.engines.cpu.backend import Library
from app.engines.cpu.emit.frame import SCRATCH_HEADER
from app.system import map_memory

_SHARED_FLOPS = 500_000
"""A smaller task is over before another core could make up for the meeting."""
_GRAIN_FLOPS = 100_000
_MOST_SHARED_UNITS = 2**31 - 1


class ThreadPool:
    """`run(regions)` releases the GIL, and may be called from several threads at once."""

    def __init__(self, scheduler_code: bytes, threads: int) -> None:
        self.threads = threads
        self._library = Library(scheduler_code, ("run", "help", "stop"))
        self._words = np.frombuffer(
            map_memory(8 * (scheduler.RANGES + scheduler.LINE * threads)), np.int64
        )
        self._words[scheduler.THREAD_COUNT] = threads
        self._address = ctypes.c_void_p(self._words.ctypes.data)
        self.run: Callable[[tuple[Array, ...]], int] = self._bound(
            "run", ctypes.c_int64, ctypes.py_object
        )
        serve = self._bound("help", None, ctypes.c_int64)
        self._helpers = [
            threading.Thread(target=serve, args=(number,), name=f"kernels-{number}", daemon=True)
            for number in range(1, threads)
        ]
        for helper in self._helpers:
            helper.start()

    def _bound(self, name: str, result: type | None, *parameters: type) -> Callable[..., int]:
        signature = ctypes.CFUNCTYPE(result, ctypes.c_void_p, *parameters)
        return partial(signature(self._library.addresses[name]), self._address)

    def task(self, kernel: int, units: int, flops: int, arguments: Sequence[int]) -> list[int]:
        """One task's words of a table."""
        shared = self.threads > 1 and flops >= _SHARED_FLOPS and 1 < units <= _MOST_SHARED_UNITS
        grain = max(1, units * _GRAIN_FLOPS // flops) if shared else 0
        return [kernel, units, grain, len(arguments), *arguments]

    def table(self, tasks: Sequence[Sequence[int]], scratch_bytes: int) -> tuple[Array, int]:
        """The table for these tasks, and the size of the workspace that they need."""
        stride = SCRATCH_HEADER + -(-scratch_bytes // ALIGNMENT) * ALIGNMENT
        words = np.array([len(tasks), stride, *(word for task in tasks for word in task)], np.int64)
        return words, scheduler.WORKSPACE_HEADER + stride * self.threads

    @staticmethod
    def split(table: Array) -> list[Array]:
        """A table of its own for each task."""
        tables, start = [], 2
        for _ in range(table[0]):
            end = start + 4 + table[start + 3]
            tables.append(np.concatenate([[1, table[1]], table[start:end]]))
            start = end
        return tables

    def close(self) -> None:
        """No run may be in flight."""
        self._bound("stop", None)()
        for helper in self._helpers:
            helper.join()
        self._library.close()
