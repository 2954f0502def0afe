"""What the generators share."""

from collections.abc import Callable
from dataclasses import dataclass, field

from app.compiler.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from app.compiler.kernel import Kernel
from app.compiler.options import Precision
from app.compiler.sizes import Size
from app.engines.cuda.emit import scalars
from app.engines.cuda.emit.code import Code
from app.engines.cuda.emit.frame import Frame
from app.engines.cuda.target import GpuTarget

HALF_OF: dict[Precision, DType] = {"fp16": FLOAT16, "bf16": BFLOAT16}
LEAST_DOT_SIDE = 16


@dataclass(frozen=True)
class Job:
    """The writing of one kernel's candidates."""

    target: GpuTarget
    precision: Precision
    hint: Callable[[Size], int]
    is_measured: bool
    extents: list[Size] = field(default_factory=list)

    def frame(self, kernel: Kernel) -> Frame:
        return Frame(kernel, self.extents)

    def tile_for(self, extent: Size, most: int, least: int = 1) -> int:
        """A power of two that covers the extent, within bounds. An unknown one may be large."""
        expected = extent if isinstance(extent, int) else max(self.hint(extent), 64)
        return max(least, min(most, 1 << (expected - 1).bit_length()))

    def methods(self, dtype: DType, exact: bool = False) -> list["Method"]:
        """The ways to multiply by a right-hand side of this type, the plainest first."""
        if exact:
            return [Method(FLOAT32, "ieee")]
        dtype = HALF_OF.get(self.precision, FLOAT32) if dtype == FLOAT32 else dtype
        if dtype != FLOAT32 or self.precision == "tf32":
            return [Method(dtype, "tf32")]
        return [Method(FLOAT32, "ieee"), *[Method(FLOAT32, "bf16x6")] * self.is_measured]


@dataclass(frozen=True)
class Method:
    """How tiles are multiplied. Sums are always float32.

    `bf16x6` splits each float32 into three bfloat16s, which hold all of its 24 bits, and adds the
    six largest of their products on the tensor cores.
    """

    dtype: DType
    of_float32: str

    @property
    def uses_tensor_cores(self) -> bool:
        return self.of_float32 != "ieee"

    def narrowed(self, code: Code, tile: str, dtype: DType) -> str:
        return scalars.cast(code, tile, dtype, self.dtype)

    def dot(self, left: str, right: str, total: str) -> str:
        how = f", input_precision='{self.of_float32}'" if self.dtype == FLOAT32 else ""
        return f"tl.dot({left}, {right}, {total}{how})"

    def __str__(self) -> str:
        return self.of_float32 if self.dtype == FLOAT32 else self.dtype.name


def warps_for(elements: int, each: int) -> int:
    """So that a thread has about `each` elements."""
    return max(1, min(8, elements // (32 * each)))
