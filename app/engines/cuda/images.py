"""A variant's GPU code as the cache holds it: for each kernel, the ways in which it can run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

ENTRY = "kernel"
"""The name of every generated function."""
RECORD_WORDS = 2
"""An error record is the value at fault, then its limit plus `LIMIT_BIAS`, or 0 if all is well."""
LIMIT_BIAS = 2
LARGEST_EXTENT = 2**31 - 2**16
"""Indices have 32 bits, and a tile may reach past the end."""


@dataclass(frozen=True)
class LibraryOperand:
    operand: int
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Window:
    strides: tuple[int, ...]
    padding: tuple[int, ...]
    dilations: tuple[int, ...]
    groups: int


@dataclass(frozen=True)
class LibraryCall:
    """A product by cuBLAS or, with a window, a convolution by cuDNN.

    The result, with columns or channels last, replaces `left` for the kernel that follows.
    """

    left: LibraryOperand
    right: LibraryOperand
    window: Window | None
    tf32: bool


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    shared_bytes: int
    threads: int
    parameters: int
    """Triton appends some of its own."""


@dataclass(frozen=True)
class Candidate:
    description: str
    source: str
    pointers: tuple[str, ...]
    """The element type of each operand, and of the error records."""
    sizes: int
    grid: tuple[tuple[int, int], ...]
    """For each axis: which of the task's extents it divides, into tiles of what size."""
    warps: int
    stages: int
    library: LibraryCall | None = None
    binary: Binary | None = None
    """None for the interpreter."""

    def programs(self, extents: Sequence[int]) -> int:
        return math.prod(-(-extents[number] // tile) for number, tile in self.grid)


@dataclass(frozen=True)
class KernelImage:
    candidates: tuple[Candidate, ...]
    """The first is the plainest. Without a measurement, larger tiles follow it."""
    tolerance: float | None
    """If the fastest is found by timing them: how far one's result may be from the first's."""
    sites: tuple[int, ...]
    """The site of each error record."""
