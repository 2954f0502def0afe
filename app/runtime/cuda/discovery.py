"""Finds the GPUs that can be used, or says why there is none."""

import os
from importlib.metadata import PackageNotFoundError, version

from app.engines.cuda import driver
from app.engines.cuda.target import GpuTarget
from app.runtime.hardware import Hardware
from app.system import usable_memory

_LEAST_VERSIONS = {"torch": (2, 11), "triton": (3, 6)}
_LEAST_CAPABILITY = 80
"""The oldest that Triton supports."""


def _interpreted_target() -> GpuTarget:
    model = "Triton's interpreter, on the CPU"
    return GpuTarget(model, 90, 1, 227 << 10, version("triton"), interpreted=True)


def find_gpus() -> tuple[list[Hardware], str | None]:
    """Those that can be used, and why any other cannot."""
    if os.environ.get("TRITON_INTERPRET") == "1":
        if problem := _missing_package():
            return [], problem
        target = _interpreted_target()
        return [Hardware("cuda:0", target.model, usable_memory(), target)], None
    try:
        cards = driver.cards()
    except OSError:
        return [], "NVIDIA's driver (libcuda.so.1) is not installed"
    except driver.CudaError as error:
        return [], f"NVIDIA's driver has no GPU to offer: {error}"
    if problem := _missing_package() or _unfit_torch():
        return [], problem
    found, left_out = [], []
    for number, card in enumerate(cards):
        if card.capability < _LEAST_CAPABILITY:
            left_out.append(
                f"cuda:{number} ({card.model}) has compute capability {card.capability / 10}, "
                f"and {_LEAST_CAPABILITY / 10} is needed"
            )
            continue
        facts = card.model, card.capability, card.processors, card.shared_bytes
        target = GpuTarget(*facts, version("triton"))
        found.append(Hardware(f"cuda:{number}", card.model, card.memory_bytes, target))
    return found, "; ".join(left_out) or None


def _missing_package() -> str | None:
    for name, least in _LEAST_VERSIONS.items():
        try:
            installed = tuple(map(int, version(name).split(".")[:2]))
        except PackageNotFoundError:
            installed = ()
        if installed < least:
            return (
                f"{name} {least[0]}.{least[1]} or later is not installed (it is in the cuda extra)"
            )
    return None


def _unfit_torch() -> str | None:
    import torch

    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    if not torch.cuda.is_available():
        return f"torch was built for CUDA {torch.version.cuda}, which this driver does not support"
    return None
