"""Prepares a row for paired products: scales it, sums its corrections and judges its risk.

The partial sums of a paired product carry `a0*a1` and `b0*b1`, which may dwarf a result. Each row
and each column has an energy, which bounds the sum of the squares of its share of the values that
are rounded. An element is within the tolerance of `error_bound` if its risk,

    (row_energy + column_energy) / lower_bound_on_its_sum_of_absolute_terms**2

is below `LARGEST_RISK`. A few outliers, such as transformers have, are taken out of a row and
multiplied on their own.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

from app.compiler.dtypes import Array
from app.engines.cpu.emit.function import Variable
from app.engines.cpu.emit.values import F32, I1, I32, I64, Type, Value
from app.engines.cpu.emit.vectors import fold_lanes
from app.engines.cpu.kernels.error_bound import (
    ROUNDING_VARIANCE,
    TOLERANCE,
    UNIT_ROUNDOFF,
    compute_density_level,
)
from app.engines.cpu.kernels.tiles import Tile

_STANDARD_DEVIATIONS = 6
LARGEST_RISK = (TOLERANCE / UNIT_ROUNDOFF / _STANDARD_DEVIATIONS) ** 2 / ROUNDING_VARIANCE
NORMAL_ENERGY = 1.25
"""The energy of normally distributed values of mean size 1, over their squared count."""
_MIN_TERM_COUNT = 4
"""A row with fewer significant values gets plain sums, which keep one-hot rows exact."""
_MIN_MEAN = 2.0**-55
"""A row with a smaller mean magnitude gets plain sums, since its squares underflow."""
_OUTLIER, _MOST_OUTLIERS = 12, 12
"""In mean sizes, and in a row."""
_LEAST_REMAINDER = 2.0**-20
"""Of a row's size. Outliers are scaled with the remainder, and must not overflow."""

NOTES = 8 + 2 * _MOST_OUTLIERS
RISKS, LEVEL, UNSCALE, OUTLIER_COUNT, CORRECTIONS, _OUTLIERS = 0, 2, 3, 4, 5, 8
"""The 32-bit words noted for a row. The risks are its energy and 1, over its squared L1 norm.

Each vector has a correction.
"""


def compute_energy[Number: (Value, Array)](
    peak: Number, squared_products: Number, depth: Number | int, lanes: int
) -> Number:
    """Return the energy of a row or column with these sums of its pairs' products.

    `peak` is the largest squared sum from the start of a chunk to the end. `squared_products`
    covers the partial sums within a chunk, and the rounding of the factors even if it is biased.
    """
    energy: Number = (peak + squared_products * 0.5) * depth * 0.5
    energy += squared_products * (lanes**2 / 8 + 8)
    return energy


def is_paired(tile: Tile, pair: int, vector: int) -> bool:
    """With two vectors they take turns, or the plain one's sums would wait on themselves."""
    return vector != (pair % 2 if tile.vectors == 2 else 0)


def signs(tile: Tile) -> list[int]:
    """Of the first value of each pair in a chunk."""
    return [1 - (pair & 2) for pair in range(tile.lanes)]


def for_each_outlier(notes: Value, body: Callable[[Value, Value], None]) -> None:
    """Call `body(step, value)`, with the step of the panel that the scaled value belongs to."""
    count = notes.offset(OUTLIER_COUNT).load(I32).convert("zext", "i64")
    scale = 1 / notes.offset(UNSCALE).load(F32)
    with notes.function.loop(count) as number:
        outlier = notes.offset(2 * number + _OUTLIERS)
        body(outlier.load(I32).convert("zext", "i64"), outlier.offset(1).load(F32) * scale)


@dataclass(frozen=True)
class RowPreparation:
    """A row is cut into chunks of two vectors, and each lane of a chunk is one pair."""

    tile: Tile

    @property
    def chunk(self) -> int:
        return 2 * self.tile.lanes

    def __call__(
        self, source: Value, depth: Value, spare: Value, chunks: Value, stride: Value, notes: Value
    ) -> None:
        """`source` is padded with zeros. `spare` has room for a row, and may be `source` itself."""
        function = source.function
        notes.offset(OUTLIER_COUNT).store(function.constant(I32, 0))
        row = Variable(source)
        mean, mean_square = map(Variable, self._compute_means(source, depth))
        with function.repeat() as leave_if:
            good = self._scale(
                row.value, depth, mean.value, mean_square.value, chunks, stride, notes
            )
            leave_if(good | (notes.offset(OUTLIER_COUNT).load(I32) > 0))
            count = self._take_outliers(source, depth, mean.value * _OUTLIER, spare, notes)
            leave_if(~(count - 1).within(_MOST_OUTLIERS))
            remainder, remainder_square = self._compute_means(spare, depth)
            leave_if(~(remainder > mean.value * _LEAST_REMAINDER))
            notes.offset(OUTLIER_COUNT).store(count.convert("trunc", "i32"))
            row.value, mean.value, mean_square.value = spare, remainder, remainder_square

    def _compute_means(self, row: Value, depth: Value) -> list[Value]:
        """Return the mean magnitude and the mean square of `row`."""
        both = Type("float", self.chunk)
        sizes, squares = (Variable(row.function.constant(both, 0)) for _ in range(2))
        with row.function.loop(depth, 0, self.chunk) as at:
            values = row.offset(at).load(both)
            sizes.value += values.intrinsic("fabs")
            squares.value = values.multiply_add(values, squares.value)
        share = 1 / depth.convert("sitofp", "float")
        return [fold_lanes(total.value, operator.add) * share for total in (sizes, squares)]

    def _signed(self, row: Value, at: Value, scale: Value | float = 1) -> Value:
        both = Type("float", self.chunk)
        factors = row.function.vector(both, [*signs(self.tile), *[1] * self.tile.lanes]) * scale
        return row.offset(at).load(both) * factors

    def _scale(
        self,
        row: Value,
        depth: Value,
        mean: Value,
        mean_square: Value,
        chunks: Value,
        stride: Value,
        notes: Value,
    ) -> Value:
        """Write the chunks and their notes. Returns whether the row is good as it is."""
        function, tile, lanes = row.function, self.tile, self.tile.lanes
        # The energies of a row and a column are equal, and their sum least, at equal L2 norms.
        size = mean_square.intrinsic("sqrt").at_least(mean).at_most(mean * 4)
        exponent = ((size * 2**0.25).as_type(I32) >> 23 & 0xFF).at_least(27).at_most(227)
        scale, unscale = ((bits << 23).as_type(F32) for bits in (254 - exponent, exponent))
        count, chunk_count = (
            depth.convert("sitofp", "float"),
            (depth + (self.chunk - 1)) // self.chunk,
        )
        squared_products = Variable(function.constant(tile.type, 0))
        by_parity, peak = (Variable(function.constant(Type("float", 2), 0)) for _ in range(2))
        # Backwards, since a tile's sums start from minus the corrections and carry what remains.
        with function.loop(chunk_count) as step:
            number = chunk_count - 1 - step
            chunk = self._signed(row, number * self.chunk, scale)
            chunks.offset(number * stride).store(chunk)
            first, second = (chunk.shuffle(range(n, n + lanes)) for n in (0, lanes))
            products = first * second
            squared_products.value = products.multiply_add(products, squared_products.value)
            by_parity.value += fold_lanes(products, operator.add, 2)
            carried = by_parity.value
            if tile.vectors > 2:
                carried += carried.shuffle([1, 0])
            peak.value = peak.value.at_least(carried * carried)
        for vector in range(tile.vectors):
            parts = (by_parity.value.lane(pair) for pair in (0, 1) if is_paired(tile, pair, vector))
            notes.offset(CORRECTIONS + vector).store(sum(parts, function.constant(F32, 0)))
        l1_norm, density = mean * scale * count, mean * mean / mean_square
        is_regular = (density * count >= _MIN_TERM_COUNT) & (mean > _MIN_MEAN)
        weakness = is_regular.select(1 / (l1_norm * l1_norm), math.inf)
        energy = weakness * compute_energy(
            fold_lanes(peak.value, Value.at_least),
            fold_lanes(squared_products.value, operator.add),
            count,
            lanes,
        )
        level = compute_density_level(density)
        for word, note in (
            (RISKS, energy),
            (RISKS + 1, weakness),
            (LEVEL, level),
            (UNSCALE, unscale),
        ):
            notes.offset(word).store(note)
        # For the worst column of a typical panel, the lower bound is about a third of the density.
        typical_risk = (energy + weakness * count * count * NORMAL_ENERGY) * 9
        return typical_risk < density * density * (LARGEST_RISK / 2)

    def _take_outliers(
        self, row: Value, depth: Value, limit: Value, rest: Value, notes: Value
    ) -> Value:
        """Copy the row without its values over `limit`, and note those. Returns their number."""
        function, lanes = row.function, self.tile.lanes
        count = Variable(function.integer(0))
        with function.loop(depth, 0, self.chunk) as at:
            values, signed = row.offset(at).load(Type("float", self.chunk)), self._signed(row, at)
            large = values.intrinsic("fabs") > limit
            rest.offset(at).store(large.select(0, values))
            left = Variable(large.as_type(Type(f"i{self.chunk}")).convert("zext", "i64"))
            with function.repeat() as leave_if:
                leave_if(left.value.equals(0))
                lane = function.call(I64, "llvm.cttz.i64", left.value, function.constant(I1, 1))
                outlier = notes.offset(2 * count.value.at_most(_MOST_OUTLIERS - 1) + _OUTLIERS)
                outlier.store((at + lane % lanes * 2 + lane // lanes).convert("trunc", "i32"))
                outlier.offset(1).store(signed.lane(lane))
                count.value += 1
                left.value &= left.value - 1
        return count.value
