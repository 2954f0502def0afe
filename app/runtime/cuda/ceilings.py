"""Measures the most that a GPU can multiply in float32 and read, by way of torch."""

import time
from collections.abc import Callable

import torch

from app.runtime.cuda.device import CudaDevice
from app.runtime.cuda.libraries import float32_precision
from app.runtime.device import Device
from app.runtime.findings import Ceilings

_ROUNDS, _TRIALS = 8, 4
_CACHED_BYTES = 4 << 20
"""The second-level cache of every supported GPU holds about as much, or more."""


def measure(device: Device) -> Ceilings:
    assert isinstance(device, CudaDevice)
    side = 256 if device.target.interpreted else 8192
    memory = device.gpu.allocate(4 * side * side).tensor().view(torch.float32).normal_()
    square, cached = memory.view(side, side), memory[: _CACHED_BYTES // 4].expand(64, -1)
    with float32_precision("matmul", tf32=False):
        flops = _rate(lambda: square @ square, 2 * side**3)
    streamed = _rate(memory.sum, memory.nbytes)
    from_cache = _rate(lambda: cached.sum(1), 4 * cached.numel())
    return Ceilings(device.target.processors, flops, streamed, from_cache, disturbed=False)


def _rate(work: Callable[[], torch.Tensor], amount: int) -> float:
    """Billions a second, in the best trial."""
    times = []
    for _ in range(_TRIALS):
        started = time.perf_counter()
        for _ in range(_ROUNDS):
            result = work()
        result.reshape(-1)[0].item()  # waits for the GPU
        times.append(time.perf_counter() - started)
    return _ROUNDS * amount / min(times) / 1e9
