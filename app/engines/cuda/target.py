"""What the generators know of a GPU."""

from typing import NamedTuple


class GpuTarget(NamedTuple):
    model: str
    capability: int
    """90 for compute capability 9.0."""
    processors: int
    shared_bytes: int
    """The most shared memory that one block may ask for."""
    triton: str
    """The version that compiles for it."""
    interpreted: bool = False
    """Whether Triton's interpreter runs the kernels on the CPU, as in tests."""

    def is_filled_by(self, programs: int) -> bool:
        """Whether so many leave few processors idle."""
        return 8 * programs >= 7 * self.processors
