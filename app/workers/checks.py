"""A compile worker's tasks beside compiling: verifying a graph, and measuring the device."""

import contextlib
import tempfile
from collections.abc import Callable
from pathlib import Path

from app.engines.cpu.ceilings import measure
from app.engines.cuda.target import GpuTarget
from app.runtime.cache import CompileCache
from app.runtime.devices import device_for
from app.runtime.findings import Ceilings
from app.runtime.hardware import Target
from app.runtime.jit import compiler_digest, digest_of
from app.runtime.verification import Bench, verify
from app.workers.messages import Measured, MeasureDevice, Verified, Verify
from app.workers.tensors import value_of


def verified(task: Verify, threads: int, report: Callable[[float, str], None]) -> Verified:
    task.source.verify_files()
    inputs = {tensor.name: value_of(tensor) for tensor in task.inputs}
    with tempfile.TemporaryDirectory(dir=task.folder) as folder:
        bench = Bench(Path(folder), threads, task.tolerance, report, task.target)
        return Verified(verify(task.source.files, task.source.options, inputs, bench))


def measured(task: MeasureDevice, threads: int, cache: CompileCache) -> Measured:
    name = "ceilings/" + digest_of(compiler_digest(), task.target, threads)
    ceilings = None if task.again else cache.read(name, Ceilings)
    if ceilings is None:
        ceilings = _ceilings(task.target, threads, cache)
        if not ceilings.disturbed:
            with contextlib.suppress(OSError):
                cache.write(name, ceilings)
    return Measured(ceilings)


def _ceilings(target: Target, threads: int, cache: CompileCache) -> Ceilings:
    if isinstance(target, GpuTarget):
        from app.runtime.cuda import ceilings  # it needs the cuda extra

        with contextlib.closing(device_for(target, cache)) as device:
            return ceilings.measure(device)
    rates = measure(target, threads)
    flops, memory, cached = (rate.per_second / 1e9 for rate in rates)
    return Ceilings(threads, flops, memory, cached, any(rate.disturbed for rate in rates))
