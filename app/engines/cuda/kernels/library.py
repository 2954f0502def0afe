"""A product or convolution by NVIDIA's libraries, and then a kernel for what was fused to it."""

from dataclasses import replace

from app.compiler.dtypes import FLOAT32
from app.compiler.expressions import Apply, Expression, Load, Placeholder, rewrite
from app.compiler.kernel import Kernel, Strided
from app.compiler.primitives.base import known
from app.compiler.primitives.windows import Convolution
from app.compiler.sizes import dot, row_major_strides
from app.engines.cuda.adaptation import TiledProduct
from app.engines.cuda.images import Candidate, LibraryCall, LibraryOperand, Window
from app.engines.cuda.kernels.base import HALF_OF, Job
from app.engines.cuda.kernels.loops import elementwise

_MOST_AXES = 3


def library_call(kernel: Kernel, product: TiledProduct, job: Job) -> list[Candidate]:
    """For a kernel of fixed sizes. None where a library would round more, or pad otherwise."""
    assert kernel.core is not None
    left, right = (_operand(kernel, given) for given in kernel.core.operands)
    dtype, window, loops = kernel.operands[right.operand], None, kernel.loops
    if dtype != HALF_OF.get(job.precision, FLOAT32) or min(*left.strides, *right.strides) < 0:
        return []
    if isinstance(product.operation, Convolution):
        if (window := _window(product.operation, left.shape[2:])) is None:
            return []
        if job.precision == "fp32" and _allows_transforms(product.operation):
            return []
        loops = (loops[0], *loops[2:], loops[1])
    dense = row_major_strides(tuple(loop.extent for loop in loops))
    loaded = Load(dtype, (), (dot((loop.index for loop in loops), dense),), left.operand)
    result: Expression = Apply(FLOAT32, (loaded,), (), "cast")
    operands = tuple(dtype if n == left.operand else own for n, own in enumerate(kernel.operands))
    value = rewrite(kernel.value, lambda step: result if isinstance(step, Placeholder) else step)
    rest = elementwise(Kernel(operands, loops, kernel.target, value, None, len(loops)), job)
    call = LibraryCall(left, right, window, job.precision == "tf32")
    return [replace(rest, description="cuDNN" if window else "cuBLAS", library=call)]


def _operand(kernel: Kernel, given: Strided) -> LibraryOperand:
    (offset,), dtype = known([given.offset]), kernel.operands[given.operand].name
    return LibraryOperand(given.operand, dtype, offset, known(given.shape), known(given.strides))


def _allows_transforms(convolution: Convolution) -> bool:
    """Whether cuDNN may choose Winograd's method or an FFT, which need unit strides.

    Both spread a large value's rounding error to outputs that do not depend on it, unguarded.
    """
    geometry = convolution.geometry
    return max(geometry.strides) == 1 and max(geometry.taps) > 1


def _window(convolution: Convolution, sides: tuple[int, ...]) -> Window | None:
    """cuDNN pads both ends of an axis alike."""
    geometry = convolution.geometry
    padding = known(geometry.before)
    axes = zip(sides, padding, geometry.taps, geometry.dilations, geometry.strides, strict=True)
    output = tuple((n + 2 * pad - (taps - 1) * gap - 1) // by + 1 for n, pad, taps, gap, by in axes)
    if output != geometry.output or len(sides) > _MOST_AXES or min(padding) < 0:
        return None
    return Window(geometry.strides, padding, geometry.dilations, convolution.groups)
