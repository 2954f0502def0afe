"""What the runtime asks of a GPU, or of the interpreter that stands in for one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from app.compiler.dtypes import Array
from app.engines.cuda.images import Candidate


class GpuBytes:
    """A run of device memory. A slice keeps the whole alive."""

    __slots__ = ("__weakref__", "_gpu", "_size", "_whole", "address")

    def __init__(self, gpu: Gpu, whole: torch.Tensor | GpuBytes, address: int, size: int) -> None:
        self._gpu, self._whole, self.address, self._size = gpu, whole, address, size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, part: slice) -> GpuBytes:
        start, stop, _ = part.indices(self._size)
        return GpuBytes(self._gpu, self, self.address + start, max(stop - start, 0))

    def tensor(self) -> torch.Tensor:
        whole = self._whole.tensor() if isinstance(self._whole, GpuBytes) else self._whole
        return whole[self.address - whole.data_ptr() :][: self._size]

    def read(self) -> Array:
        content = np.empty(self._size, np.uint8)
        self._gpu.copy(Copy(self.address, content.ctypes.data, self._size, to_device=False))
        return content

    def write(self, content: Array) -> None:
        content = np.ascontiguousarray(content)
        assert content.nbytes == self._size
        self._gpu.copy(Copy(self.address, content.ctypes.data, self._size, to_device=True))


class Copy(NamedTuple):
    device: int
    host: int
    bytes: int
    to_device: bool


class KernelRun(NamedTuple):
    candidate: Candidate
    function: Any
    """What `Gpu.load` gave."""
    programs: int
    pointers: Sequence[GpuBytes]
    sizes: Sequence[int]


@dataclass(frozen=True, slots=True)
class Step:
    work: Copy | KernelRun | None
    stream: int = 0
    after: tuple[int, ...] = ()
    """The steps on other streams for which it waits."""


Replay = Callable[[], None]


class Queue(ABC):
    """The streams of one run in flight. All steps have ended when a method returns."""

    @abstractmethod
    def play(self, steps: Sequence[Step]) -> None: ...

    @abstractmethod
    def capture(self, steps: Sequence[Step]) -> Replay:
        """Steps that this thread has just played, as one graph. It holds their addresses."""

    @abstractmethod
    def time(self, kernel: KernelRun) -> float:
        """Seconds."""


class Gpu(ABC):
    """Its methods raise LimitError when memory runs out, and DeviceLostError after a crash."""

    def allocate(self, size: int) -> GpuBytes:
        tensor = self._zeros(max(size, 1))
        return GpuBytes(self, tensor, tensor.data_ptr(), size)

    @abstractmethod
    def _zeros(self, size: int) -> torch.Tensor: ...

    @abstractmethod
    def pinned(self, size: int) -> Array:
        """Bytes of the host that a copy can use while kernels run."""

    @abstractmethod
    def copy(self, copy: Copy) -> None: ...

    @abstractmethod
    def load(self, candidate: Candidate) -> Any:
        """The code stays loaded until the result is dropped."""

    @abstractmethod
    def queue(self) -> Queue: ...

    def return_memory(self) -> None:  # noqa: B027
        """Let other processes have the memory that was dropped."""
