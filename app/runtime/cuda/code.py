"""A variant's kernels on a GPU, and which candidate of each one runs."""

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from app.engines.cuda.images import Candidate, KernelImage
from app.engines.cuda.target import GpuTarget
from app.runtime.cuda.gpu import Gpu

_numbers = itertools.count()


class GpuCode:
    def __init__(self, code: bytes, gpu: Gpu, on_close: Callable[[int], None]) -> None:
        self.number = next(_numbers)
        self.images = msgspec.msgpack.decode(code, type=list[KernelImage])
        self._gpu, self._on_close = gpu, on_close
        self._functions: dict[tuple[int, int], Any] = {}
        self._lock = threading.Lock()
        self.measured: dict[int, int] = {}
        """The fastest candidate of each kernel that has been timed."""

    def candidate(self, kernel: int, number: int) -> tuple[Candidate, Any]:
        """With its function, which is loaded when it is first needed."""
        candidate = self.images[kernel].candidates[number]
        with self._lock:
            if (kernel, number) not in self._functions:
                self._functions[kernel, number] = self._gpu.load(candidate)
            return candidate, self._functions[kernel, number]

    def usual(self, kernel: int, extents: Sequence[int], target: GpuTarget) -> int:
        """Without a measurement: the largest tile that leaves no processor idle."""
        image = self.images[kernel]
        candidates = enumerate(image.candidates if image.tolerance is None else ())
        return max(
            (n for n, c in candidates if target.is_filled_by(c.programs(extents))), default=0
        )

    def close(self) -> None:
        self._on_close(self.number)
        self._functions = {}
