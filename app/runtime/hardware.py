"""A machine's devices, as plain data that the server and its workers exchange."""

from dataclasses import dataclass

from app.engines.cpu.target import Target as CpuTarget
from app.engines.cuda.target import GpuTarget

type Target = CpuTarget | GpuTarget
"""All that a compile needs to know of a device. Equal targets share their code."""


@dataclass(frozen=True)
class Hardware:
    name: str
    """`cpu` or `cuda:N`."""
    description: str
    memory_bytes: int
    target: Target


@dataclass(frozen=True)
class Inventory:
    devices: tuple[Hardware, ...]
    """The CPU, then each usable GPU."""
    why_no_gpu: str | None
    """Why there is no GPU among them, or why one is left out."""
