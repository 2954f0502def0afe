"""Finds this machine's devices, and opens one."""

from dataclasses import replace

from app.engines.cpu.backend import host_target
from app.engines.cuda.target import GpuTarget
from app.errors import OptionError
from app.runtime.cache import CompileCache
from app.runtime.cpu.device import CpuDevice
from app.runtime.cuda.discovery import find_gpus
from app.runtime.device import Device
from app.runtime.hardware import Hardware, Inventory, Target
from app.system import usable_memory


def find_hardware() -> Inventory:
    target = host_target()
    cpu = Hardware("cpu", target.description, usable_memory(), target)
    gpus, why_not = find_gpus()
    return Inventory((cpu, *gpus), why_not)


def open_device(
    name: str,
    cache: CompileCache,
    threads: int | None = None,
    max_run_bytes: int | None = None,
    budget_bytes: int | None = None,
) -> Device:
    if name == "cpu":
        return CpuDevice(cache, threads, max_run_bytes, budget_bytes=budget_bytes)
    gpus, why_not = find_gpus()
    for gpu in gpus:
        if gpu.name == name:
            return _open_gpu(gpu, cache, max_run_bytes, budget_bytes)
    reason = why_not or f"the GPUs are {', '.join(gpu.name for gpu in gpus)}"
    raise OptionError(f"There is no device {name!r}: {reason}.", "device_unavailable")


def device_for(target: Target | None, cache: CompileCache, threads: int | None = None) -> Device:
    """One of this machine's devices that runs the code for `target`."""
    if not isinstance(target, GpuTarget):
        return CpuDevice(cache, threads, target=target)
    gpus, why_not = find_gpus()
    for gpu in gpus:
        if gpu.description == target.model:
            return _open_gpu(replace(gpu, target=target), cache)
    reason = why_not or "the GPUs are of other kinds"
    raise OptionError(f"There is no {target.model} here: {reason}.", "device_unavailable")


def _open_gpu(gpu: Hardware, cache: CompileCache, *limits: int | None) -> Device:
    from app.runtime.cuda.device import CudaDevice  # it needs the cuda extra

    return CudaDevice(gpu, cache, *limits)
