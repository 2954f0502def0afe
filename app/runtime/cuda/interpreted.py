"""Stands in for a GPU: the host's memory, and Triton's interpreter, one step after another."""

import ctypes
import time
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from app.compiler.dtypes import Array
from app.engines.cuda.images import Candidate
from app.engines.cuda.interpreter import Interpreted
from app.runtime.cuda.gpu import Copy, Gpu, KernelRun, Queue, Replay, Step
from app.runtime.cuda.libraries import arguments_of


class InterpretedGpu(Gpu, Queue):
    def _zeros(self, size: int) -> torch.Tensor:
        return torch.zeros(size, dtype=torch.uint8)

    def pinned(self, size: int) -> Array:
        return np.empty(size, np.uint8)

    def copy(self, copy: Copy) -> None:
        places = (copy.device, copy.host) if copy.to_device else (copy.host, copy.device)
        ctypes.memmove(*places, copy.bytes)

    def load(self, candidate: Candidate) -> Interpreted:
        return Interpreted(candidate)

    def queue(self) -> Queue:
        return self

    def play(self, steps: Sequence[Step]) -> None:
        for work in (step.work for step in steps):
            if isinstance(work, Copy):
                self.copy(work)
            elif work:
                self.launch(work)

    def launch(self, kernel: KernelRun) -> None:
        arguments, _product = arguments_of(kernel)
        kernel.function(kernel.programs, arguments)

    def capture(self, steps: Sequence[Step]) -> Replay:
        return partial(self.play, steps)

    def time(self, kernel: KernelRun) -> float:
        started = time.perf_counter()
        self.launch(kernel)
        return time.perf_counter() - started
