"""Matrix products and convolutions in one form: batches of rows, summed against columns."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from app.compiler.dtypes import INT32, Array
from app.compiler.expressions import Expression, Load, Loop, Reduction, counter, reindex
from app.compiler.kernel import Kernel, element
from app.compiler.primitives.base import RecordingReader, TensorType
from app.compiler.primitives.windows import Convolution
from app.compiler.sizes import Shape, Size, row_major_strides, static
from app.engines.cuda.adaptation import TiledProduct


@dataclass(frozen=True)
class Contraction:
    batch: tuple[Loop, ...]
    rows: tuple[Loop, ...]
    columns: tuple[Loop, ...]
    depth: tuple[Loop, ...]
    left: Expression
    """A load, which may be padded with zeros."""
    right: Expression
    target: Load
    value: Expression
    is_integer: bool


class _CoreReader(RecordingReader):
    """Gives a primitive's own loop body the core's operands."""

    def __init__(self, kernel: Kernel) -> None:
        assert kernel.core is not None
        self._kernel, self._operands = kernel, kernel.core.operands
        super().__init__([TensorType(kernel.operands[x.operand], x.shape) for x in self._operands])

    def read(self, position: int, index: Shape) -> Expression:
        return element(self._kernel, self._operands[position], index)

    def loop(self, extent: Size) -> Loop:
        self.extents.append(extent)
        return counter(f"depth{len(self.extents)}", extent)


def contraction(kernel: Kernel, product: TiledProduct) -> Contraction:
    loops, operation = list(kernel.loops), product.operation
    index: list[Size] = [loop.index for loop in loops]
    if isinstance(operation, Convolution):
        group = counter("group", operation.groups)
        column = counter("filter", loops[1].extent // operation.groups)
        index[1], loops[1] = group.index * column.extent + column.index, group
    else:
        column = loops.pop()
    body, depth = operation.body(_CoreReader(kernel), tuple(index)), tuple[Loop, ...]()
    if isinstance(body, Reduction):
        depth, body = body.loops, body.arguments[0]
    left, right = body.arguments
    both = Expression(kernel.value.dtype, (kernel.target, kernel.value), ())
    target, value = reindex(
        both, {loop.name: at for loop, at in zip(kernel.loops, index, strict=True)}
    ).arguments
    assert isinstance(target, Load)
    # Where the right-hand matrix stays the same, a batch is just more rows.
    batch = tuple(loop for loop in loops if loop.name in right.free)
    rows = tuple(loop for loop in loops if loop not in batch)
    return Contraction(
        batch, rows, (column,), depth, left, right, target, value, product.dtype == INT32
    )


def with_packed_weights(
    kernel: Kernel, product: TiledProduct, constants: Mapping[int, Array], for_tensor_cores: bool
) -> tuple[Kernel, dict[int, Array]]:
    """Tensor cores read constant weights along the sum, and plain multipliers across it."""
    assert kernel.core is not None
    left, right = kernel.core.operands
    layout = static((right.offset, *right.shape, *right.strides))
    if right.operand not in constants or layout is None:
        return kernel, {}
    rank, flat = len(right.shape), np.ascontiguousarray(constants[right.operand]).ravel()
    steps = [step * flat.itemsize for step in layout[1 + rank :]]
    weights = as_strided(flat[layout[0] :], layout[1 : 1 + rank], steps)
    if weights.size > flat.size:  # it is broadcast
        return kernel, {}
    if isinstance(product.operation, Convolution):
        taps = tuple(range(2, rank))
        order = (0, *taps, 1) if for_tensor_cores else (*taps, 1, 0)
    else:
        order = (*range(rank - 2), rank - 1, rank - 2) if for_tensor_cores else tuple(range(rank))
    packed = weights.transpose(order)
    dense = row_major_strides(packed.shape)
    strides = tuple(0 if n == 1 else dense[order.index(a)] for a, n in enumerate(right.shape))
    core = replace(kernel.core, operands=(left, replace(right, offset=0, strides=strides)))
    return replace(kernel, core=core), {right.operand: packed}
