"""What a measurement of the device and a comparison with the host engine find."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Ceilings:
    """The most that the device was seen to do, with all its threads."""

    threads: int
    """On a GPU, its multiprocessors."""
    gflops: float
    """Multiply-adds in float32, each counted as two operations."""
    memory_gbps: float
    cache_gbps: float
    """Reads that the second-level cache answers."""
    disturbed: bool
    """Other work held cores meanwhile, so the figures are low. They are not kept."""


@dataclass(frozen=True)
class Comparison:
    """One tensor, as compiled code and as the host engine computed it."""

    tensor: str
    node: str | None
    op_type: str | None
    variant: Literal["first", "specialized"]
    """Which code gave the worse result: what answers first, or what a hot shape gets."""
    matches: bool
    error: float | None
    """The largest difference relative to its element's scale. None if no number expresses it."""
    tolerance: float
    detail: str


@dataclass(frozen=True)
class Verification:
    matches: bool
    generated_inputs: bool
    input_shapes: dict[str, tuple[int, ...]]
    outputs: tuple[Comparison, ...]
    first_difference: Comparison | None
    """The graph agrees up to the node before this tensor's, and differs once that is added."""
