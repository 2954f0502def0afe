"""Matrix products and convolutions in one form: batches of rows, summed against columns."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import as_strided

from app.compiler.dtypes import Array
from app.compiler.expressions import Loop, counter
from app.compiler.kernel import Kernel, start_of
from app.compiler.primitives.base import known
from app.compiler.primitives.windows import Convolution
from app.compiler.sizes import Size, product, static, stride_of, substitute, symbols
from app.engines.cpu.kernels.base import Epilogue, flattened


@dataclass(frozen=True)
class Sum:
    """One loop of the sum, and how far it steps through each operand."""

    count: Size
    left: Size
    right: Size


@dataclass(frozen=True)
class Contraction:
    """For each batch, row and column: the sum of `left[row, ...] * right[..., column]`."""

    batch: Loop
    row: Loop
    column: Loop
    sums: tuple[Sum, ...]
    left: int
    left_start: Size
    """Of a batch's row."""
    right: int
    right_start: Size
    """Of a batch's first column."""
    column_stride: Size
    epilogue: Epilogue

    @property
    def depth(self) -> Size:
        return product(run.count for run in self.sums)

    def left_runs(self) -> list[Sum]:
        """The sum's loops, joined where they walk the left operand as one."""
        joined = [self.sums[0]]
        for run in self.sums[1:]:
            if joined[-1].left == run.left * run.count:
                joined[-1] = Sum(joined[-1].count * run.count, run.left, run.right)
            else:
                joined.append(run)
        return joined

    def has_constant_right(self, constants: Mapping[int, Array]) -> bool:
        sizes = (self.batch.extent, self.depth, self.column.extent)
        return (
            self.right in constants
            and static(sizes) is not None
            and symbols(self.right_start) <= {self.batch.name}
        )

    def constant_right(self, constants: Mapping[int, Array]) -> Array:
        """The right-hand matrices as [batch, depth, columns]."""
        batch, *shape = known(
            (self.batch.extent, *(s.count for s in self.sums), self.column.extent)
        )
        flat = np.ascontiguousarray(constants[self.right]).ravel()
        steps = known((*(run.right for run in self.sums), self.column_stride))
        starts = known([substitute(self.right_start, {self.batch.name: n}) for n in range(batch)])
        matrices = [
            as_strided(flat[start:], shape, [n * flat.itemsize for n in steps]).reshape(
                -1, shape[-1]
            )
            for start in starts
        ]
        return matrices[0][None] if batch == 1 else np.stack(matrices)


def from_matmul(kernel: Kernel) -> Contraction:
    assert kernel.core is not None
    left, right = kernel.core.operands
    *outer, row, column = kernel.loops
    at = tuple(loop.variable for loop in outer)
    right_start = start_of(right, (*at, 0, 0))
    # Where the right-hand matrix stays the same, a batch is just more rows.
    batches = [loop for loop in outer if stride_of(right_start, loop.name) != 0]
    batch, of_batch = flattened("batch", batches)
    rows, of_row = flattened("row", [*(loop for loop in outer if loop not in batches), row])
    variables = of_batch | of_row
    return Contraction(
        batch,
        rows,
        column,
        (Sum(left.shape[-1], left.strides[-1], right.strides[-2]),),
        left.operand,
        substitute(start_of(left, (*at, row.variable, 0)), variables),
        right.operand,
        substitute(right_start, variables),
        right.strides[-1],
        Epilogue(kernel, variables),
    )


def from_convolution(kernel: Kernel, convolution: Convolution) -> Contraction:
    """For a convolution whose input is already padded. Each output position is a row."""
    assert kernel.core is not None
    x, weights = kernel.core.operands
    geometry, depth = convolution.geometry, weights.shape[1]
    image, filters, *positions = kernel.loops
    group, column = (
        counter("group", convolution.groups),
        counter("filter", filters.extent // convolution.groups),
    )
    rows, variables = flattened("row", [image, *positions])
    variables[filters.name] = group.index * column.extent + column.variable
    corner = geometry.source(tuple(loop.variable for loop in positions), (0,) * len(positions))
    steps = zip(geometry.taps, geometry.dilations, x.strides[2:], weights.strides[2:], strict=True)
    sums = [Sum(taps, dilation * left, right) for taps, dilation, left, right in steps]
    channels = Sum(depth, x.strides[1], weights.strides[1])
    sums = [*sums, channels] if channels.left == 1 else [channels, *sums]
    return Contraction(
        group,
        rows,
        column,
        tuple(run for run in sums if run.count != 1) or (channels,),
        x.operand,
        substitute(start_of(x, (image.variable, group.index * depth, *corner)), variables),
        weights.operand,
        weights.offset + group.index * column.extent * weights.strides[0],
        weights.strides[0],
        Epilogue(kernel, variables),
    )
