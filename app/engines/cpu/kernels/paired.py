"""Matrix products with fewer multiplications, for processors whose adders would otherwise idle.

Winograd's inner-product identity trades one multiplication for two additions:

    a0*b0 + a1*b1 = (a0 + b1) * (a1 + b0) - a0*a1 - b0*b1

The corrections are one sum for each row and one for each column. Of a tile's vectors, one stays
plain, so that multipliers and adders are equally busy. Rows and columns are scaled by powers of two
to about 1, since the error follows the larger factor. Signs alternate, so that the corrections do
not grow with inputs that are all positive. A tile whose rows and panel are too great a risk
together uses plain sums on the same scaled numbers.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from app.compiler.dtypes import Array
from app.compiler.primitives.base import known
from app.compiler.sizes import Size, bounds
from app.engines.cpu.emit.function import Variable
from app.engines.cpu.emit.values import Integer, Type, Value
from app.engines.cpu.emit.vectors import vector_loop
from app.engines.cpu.kernels.base import once_per
from app.engines.cpu.kernels.contraction import Contraction, Sum
from app.engines.cpu.kernels.error_bound import (
    DENSITY_LEVELS,
    compute_histograms,
    compute_term_counts,
    tabulate_lower_bounds,
)
from app.engines.cpu.kernels.learned import has_repeated_values, is_coarse
from app.engines.cpu.kernels.matmul import MatrixProduct, Unit, stays_cached
from app.engines.cpu.kernels.paired_rows import (
    LARGEST_RISK,
    NORMAL_ENERGY,
    NOTES,
    RowPreparation,
    compute_energy,
    is_paired,
    signs,
)
from app.engines.cpu.kernels.paired_tiles import PairedTile, count_head_rows
from app.engines.cpu.kernels.panels import pack_constant
from app.engines.cpu.kernels.tiles import STEPS_PER_PASS, Prefetcher, Tile, for_each_tile
from app.engines.cpu.target import Target

_LEAST_ROWS, _LARGE_SIDE = 12, 256
_NORMAL_LEVEL = DENSITY_LEVELS - 3
"""The density level of a normally distributed row."""
_MAX_L2_NORMS = 2
_MIN_LOWER_BOUND = 1e-9
"""Stands for 0, and keeps the risks finite."""


def paired_tile(target: Target) -> Tile:
    """A pair of steps keeps two rows of the panel and two values of a row in registers."""
    return Tile(6, 3, target) if target.registers > 16 else Tile(5, 2, target)


def pays_to_pair(problem: Contraction, target: Target) -> bool:
    """For constant weights. Small products spend more on preparing rows than pairing saves."""
    depth, columns = known((problem.depth, problem.column.extent))
    least, most = bounds(problem.row.extent)
    if target.registers > 16:
        # Large weights are packed alike for any number of rows, so that variants share them.
        any_rows = not stays_cached(4 * depth * columns, target)
        rows = most if min(depth, columns) >= _LARGE_SIDE else least
        large = depth >= 64 and columns >= 96 and (any_rows or rows >= _LEAST_ROWS)
    else:  # only tiles of full height gain, so the rows must be many for certain
        large = min(depth, columns) >= _LARGE_SIDE and least >= 8 * _LEAST_ROWS
    return (
        target.spare_adders
        and large
        and -columns % target.lanes <= columns // 16
        and -depth % (2 * target.lanes) <= depth // 8
        and problem.left_runs()[-1].left == 1
    )


def paired_panels(matrices: Array, tile: Tile) -> Array | None:
    """The panels for [batch, depth, columns]. None unless most of them suit ordinary rows."""
    batch, depth, columns = matrices.shape
    lanes, chunks = tile.lanes, -(-depth // (2 * tile.lanes))
    means = np.abs(matrices).mean(axis=1)
    if not (np.isfinite(means).all() and means.any()):
        return None
    sizes = np.sqrt(np.einsum("bkf,bkf->bf", matrices, matrices, dtype=np.float64) / depth)
    scales = np.ldexp(np.float32(1), np.frexp(sizes * 2**-0.75)[1])
    scaled = np.zeros((batch, chunks * 2 * lanes, columns), np.float32)
    np.divide(matrices, scales[:, None], out=scaled[:, :depth])
    halves = scaled.reshape(batch, chunks, 2, lanes, columns)
    halves[:, :, 0] *= np.array(signs(tile), np.float32)[:, None]
    products = halves[:, :, 0] * halves[:, :, 1]
    paired = np.array([[is_paired(tile, p, v) for v in range(tile.vectors)] for p in range(lanes)])
    of_column = paired[:, np.arange(columns) // lanes % tile.vectors]
    products *= of_column
    remainders = products.sum(axis=2)[:, ::-1].cumsum(axis=1, dtype=np.float64)
    squared_products = np.einsum("bclf,bclf->bf", products, products)
    energies = compute_energy(np.square(remainders).max(axis=1), squared_products, depth, lanes)
    weakness = _compute_weakness(np.abs(matrices.swapaxes(1, 2) / scales[..., None], order="C"))
    starts = np.arange(0, columns, tile.width)
    risks = [np.maximum.reduceat(risk, starts, axis=2) for risk in (weakness, energies * weakness)]
    normal_risks = NORMAL_ENERGY * risks[0][_NORMAL_LEVEL] + risks[1][_NORMAL_LEVEL] / depth**2
    if np.mean(normal_risks < LARGEST_RISK) < 0.5:
        return None
    head = np.zeros((batch, count_head_rows(tile), columns), np.float32)
    # A column of zeros gets the scale 0, so that it stays exact.
    head[:, 0], head[:, 1] = -remainders[:, -1], scales * np.sign(means)
    rows = np.concatenate([head, halves.swapaxes(2, 3).reshape(scaled.shape)], axis=1)
    panels = pack_constant(rows, tile.width)
    table = np.transpose(risks, (2, 3, 1, 0)).reshape(batch, len(starts), -1)
    panels.reshape(batch, len(starts), -1)[..., 2 * tile.width :][..., : table.shape[-1]] = table
    return panels


def _compute_weakness(magnitudes: Array) -> Array:
    """Return [level, batch, column]: 1 over the squared lower bounds; 0 for a column of zeros.

    `magnitudes` is [batch, column, depth]. Integers and repeated values get no lower bound.
    """
    columns = magnitudes.reshape(-1, magnitudes.shape[-1])
    lower_bounds = tabulate_lower_bounds(compute_histograms(columns), columns.shape[1])
    lower_bounds[:, is_coarse(columns) | has_repeated_values(columns)] = 0
    # An output is typically about the row's L2 norm. Counting at most twice that also keeps errors
    # small relative to the outputs, whose terms cancel.
    lower_bounds = np.minimum(
        lower_bounds, compute_term_counts(columns.shape[1])[:, None] ** -0.5 * _MAX_L2_NORMS
    )
    weakness = columns.any(axis=1) / np.square(np.maximum(lower_bounds, _MIN_LOWER_BOUND))
    return np.asarray(weakness.reshape(-1, *magnitudes.shape[:2]))


class PairedProduct(MatrixProduct):
    """A tile's prepared rows are interleaved chunk by chunk, to be read as one stream."""

    def __init__(self, problem: Contraction, tile: Tile, panels: Array) -> None:
        self._packed = panels
        assert isinstance(problem.depth, int)
        self._chunk = 2 * tile.lanes
        self._chunks = -(-problem.depth // self._chunk)
        self._length = self._chunks * self._chunk
        super().__init__(problem, tile, prepacked=True)
        self.scratch = 4 * (self._length + (self._length + NOTES) * self.blocks.most_rows)
        self.description = f"paired products, {self.description}"

    def panel_rows(self) -> Size:
        return count_head_rows(self.tile) + self._length

    def outer_steps(self) -> Size:
        return self._chunks

    def pack(self, constants: Mapping[int, Array]) -> Mapping[int, Array]:
        return {self.problem.right: self._packed}

    def _prepared(self, unit: Unit, row: Value) -> Value:
        """The chunks of the tile that starts at `row`. Room to gather one row comes first."""
        return unit.scope.frame.scratch.offset((row - unit.first_row + 1) * self._length)

    def _notes(self, unit: Unit, row: Value) -> Value:
        start = (unit.scope.size(self.blocks.most_rows) + 1) * self._length
        return unit.scope.frame.scratch.offset((row - unit.first_row) * NOTES + start)

    def prepare(self, unit: Unit) -> None:
        function, depth = unit.scope.function, unit.scope.size(self.problem.depth)

        def prepare_tile(row: Value, height: Value) -> None:
            with function.loop(height) as n:
                source, spare = self._gathered(unit, row + n), unit.scope.frame.scratch
                chunks = self._prepared(unit, row).offset(n * self._chunk)
                notes = self._notes(unit, row + n)
                function.call_shared(
                    RowPreparation(self.tile),
                    source,
                    depth,
                    spare,
                    chunks,
                    height * self._chunk,
                    notes,
                )

        once_per(
            unit.scope.frame,
            unit.block,
            lambda: for_each_tile(function, self.tile, unit.first_row, unit.stop_row, prepare_tile),
        )

    def _gathered(self, unit: Unit, row: Value) -> Value:
        """The address of a row in one piece, with zeros up to a whole chunk."""
        function, size, kind = unit.scope.function, unit.scope.size, self.tile.type
        source, runs = self.left_row(unit.scope, row), self.problem.left_runs()
        if len(runs) == 1 and self.problem.depth == self._length:
            return source
        gathered = unit.scope.frame.scratch
        gathered.offset(self._length - self._chunk).store(
            function.constant(Type("float", self._chunk), 0)
        )
        written = Variable(gathered)

        def copy(start: Value, remaining: Sequence[Sum]) -> None:
            run, *inner = remaining
            if inner:
                with function.loop(size(run.count)) as index:
                    copy(start.offset(index * size(run.left)), inner)
                return

            def move(at: Integer, width: int, mask: Value | None) -> None:
                written.value.offset(at).store(
                    start.offset(at).load(Type("float", width), mask), mask
                )

            vector_loop(function, size(run.count), (4 * kind.lanes, kind.lanes), move)
            written.value = written.value.offset(size(run.count))

        copy(source, runs)
        return gathered

    def finishes_in_registers(self) -> bool:
        return False

    def add_up(self, unit: Unit, row: Value, height: int, spill: Value) -> None:
        function, tile, chunks = unit.scope.function, self.tile, self._chunks // self.parts
        prefetch = unit.prefetch_for(height) or Prefetcher(unit.panel, 0, 0)
        places = (self._prepared(unit, row), self._notes(unit, row), unit.panel)
        arguments = (*places, chunks, unit.part, spill, prefetch.next.value, prefetch.stride)

        def add(vectors: int) -> None:
            function.call_shared(PairedTile(tile, height, vectors, prefetch.requests), *arguments)

        (columns,) = known([self.problem.column.extent])
        last = -(-(columns % tile.width) // tile.lanes) or tile.vectors
        ends_early = last < tile.vectors and unit.first_column + tile.width > columns
        function.either(ends_early, lambda: add(last), lambda: add(tile.vectors))
        prefetch.skip(chunks * self._chunk // STEPS_PER_PASS)
