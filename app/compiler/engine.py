"""What the compiler asks of a native engine. Fusion rules are shared; tiling is the engine's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from app.compiler.builder import Builder
from app.compiler.dtypes import Array
from app.compiler.graph import Node
from app.compiler.kernel import Kernel
from app.compiler.sizes import Size, symbol

THREADS = symbol("threads", 1, 4096)
"""Known only at load, so compiled code suits any number of cores."""


@dataclass(frozen=True)
class CoreLayout:
    """The axes whose elements must be adjacent in memory."""

    of_result: int
    of_first_input: int | None


@dataclass(frozen=True)
class Launch:
    """A kernel as an engine runs it."""

    code: int
    """Launches with equal numbers share their native code."""
    description: str
    units: Size
    """The work is this many pieces, which threads may take in any order."""
    flops: Size
    scratch: Size
    """Bytes for each thread."""
    packed: Mapping[int, Array]
    """Constant operands as the code wants them. Numbers past the kernel's own are added ones."""
    source: str
    """The generated code, to be read. Only the first launch of a number has it."""
    extents: tuple[Size, ...] = ()
    """On a GPU: the counts that it indexes through, from which its grid follows."""


class Engine(Protocol):
    """One instance compiles the kernels of one variant."""

    name: str
    streams: int
    """How many kernels it can run at once."""
    has_own_memory: bool
    """Whether inputs and outputs must be copied."""

    def adapt(self, builder: Builder, node: Node) -> Node | None:
        """A rule that rewrites nodes into what suits the device."""

    def core_layout(self, node: Node) -> CoreLayout | None:
        """None unless the engine tiles this node by itself, as a kernel's core."""

    def start_step(self, kernel: Kernel) -> int | None:
        """Kernels share code if they start a multiple of this many elements apart."""

    def schedule(self, kernel: Kernel, constants: Mapping[int, Array]) -> Launch: ...

    def object_code(self) -> bytes:
        """The code of all launches so far."""
