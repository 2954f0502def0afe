"""The CPU as a device: one thread pool, and scratch that all graphs share."""

import contextlib
from collections.abc import Iterable, Sequence

import numpy as np

from app.compiler.dtypes import Array
from app.engines.cpu.backend import Library, compile_module, host_target, kernel_name
from app.engines.cpu.pool import ThreadPool
from app.engines.cpu.scheduler import scheduler_module
from app.engines.cpu.target import Target
from app.runtime.cache import CompileCache
from app.runtime.cpu.binding import CpuBinding, ScratchPool
from app.runtime.device import Device
from app.runtime.jit import compiler_digest, digest_of
from app.runtime.loaded import Binding, LoadedVariant
from app.runtime.records import WeightFile
from app.system import map_memory, usable_cores, usable_memory

_PAGE, _HUGE_PAGE = 4 << 10, 2 << 20


class CpuDevice(Device):
    name = engine = "cpu"
    memory_type = "host"

    def __init__(
        self,
        cache: CompileCache,
        threads: int | None = None,
        max_run_bytes: int | None = None,
        target: Target | None = None,
        budget_bytes: int | None = None,
    ) -> None:
        memory = usable_memory()
        super().__init__(cache, max_run_bytes or memory // 2, budget_bytes or memory)
        self.target = target = target or host_target()
        self.threads = threads or usable_cores()
        self.description = target.description
        self.pool = ThreadPool(_scheduler_code(cache), self.threads)
        self.scratch = ScratchPool(self.allocate)

    @property
    def scratch_bytes(self) -> int:
        return self.scratch.idle_bytes

    def release_scratch(self) -> None:
        self.scratch.release()

    def allocate(self, size: int) -> Array:
        unit = _PAGE if size < _HUGE_PAGE // 2 else _HUGE_PAGE
        rounded = max(-(-size // unit), 1) * unit
        return self.budget.hold(rounded, lambda: np.frombuffer(map_memory(rounded), np.uint8))

    def link(self, code: bytes, kernels: Iterable[int]) -> Library:
        return Library(code, map(kernel_name, kernels))

    def bind(self, loaded: LoadedVariant, sizes: Sequence[int], is_main: bool) -> Binding:
        return CpuBinding(loaded, sizes, is_main, self.pool, self.scratch)

    def _bring(self, file: WeightFile) -> Array:
        return self.budget.hold(file.bytes, lambda: self.read_weights(file))

    def close(self) -> None:
        self.pool.close()
        super().close()


def _scheduler_code(cache: CompileCache) -> bytes:
    name = "schedulers/" + digest_of(compiler_digest(), host_target())
    code = cache.read(name, bytes)
    if code is None:
        code = compile_module(scheduler_module(host_target()), host_target())
        with contextlib.suppress(OSError):  # a full disk must not keep loaded graphs from running
            cache.write(name, code)
    return code
