"""One Triton function while it is written: its parameters, its grid and its error records."""

from collections.abc import Sequence

from app.compiler.dtypes import INT64, DType
from app.compiler.expressions import Apply, CheckedIndex, Expression
from app.compiler.kernel import Kernel
from app.compiler.sizes import Size
from app.engines.cuda.emit.code import Code
from app.engines.cuda.emit.scalars import stored
from app.engines.cuda.images import ENTRY, Candidate, LibraryCall

_IMPORTS = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice as lib
"""
_MULTIPLY = """
@triton.jit
def multiply(a, b):
    return a * b
"""


def checks_of(kernel: Kernel) -> dict[Expression, int]:
    """The steps that can fail, each with its site."""
    return {
        step: step.site
        for step in kernel.expressions()
        if isinstance(step, CheckedIndex | Apply) and step.site >= 0
    }


class Frame:
    """The parameters are the operands, the error records and then the sizes, of 8 bytes each.

    A model's names for its sizes never reach the source.
    """

    def __init__(self, kernel: Kernel, extents: list[Size]) -> None:
        """It adds to `extents` each count that it indexes through. Candidates share that list."""
        self.code, self._extents = Code(), extents
        self._operands: Sequence[DType] = kernel.operands
        self.symbols = {
            name: self.code.let(f"tl.cast(s{number}, tl.int64)")
            for number, name in enumerate(kernel.symbols)
        }
        self.checks = {step: number for number, step in enumerate(checks_of(kernel))}
        self.grid: list[tuple[int, int]] = []

    def extent_number(self, extent: Size) -> int:
        if extent not in self._extents:
            self._extents.append(extent)
        return self._extents.index(extent)

    def finish(
        self, description: str, warps: int, stages: int = 1, library: LibraryCall | None = None
    ) -> Candidate:
        names = [f"m{number}" for number in range(len(self._operands))]
        names += ["errors", *(f"s{number}" for number in range(len(self.symbols)))]
        body = "\n".join(self.code.lines)
        helpers = _MULTIPLY if "multiply" in body else ""
        source = f"{_IMPORTS}{helpers}\n@triton.jit\ndef {ENTRY}({', '.join(names)}):\n{body}\n"
        pointers = tuple(stored(dtype).name for dtype in (*self._operands, INT64))
        sizes, grid = len(self.symbols), tuple(self.grid)
        return Candidate(description, source, pointers, sizes, grid, warps, stages, library)
