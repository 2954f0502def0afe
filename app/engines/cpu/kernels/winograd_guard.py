"""Decides which outputs of a Winograd patch are within the tolerance of `error_bound`.

At each position of a patch, the kernel sums transformed weights U times transformed inputs V over
the channels, block by block. With independent roundings, the error's variance follows from the
squares of all partial sums. So the squared error is taken to be at most `UNIT_ROUNDOFF**2` times

    cancellation(U) * l2_norm(V)**2 + block_sum_factor**2 * sum(block_sums**2)

The first term covers what cancels within a block, and the second what does not. The errors of
the positions add in squares through the output transform. An output passes if the result is
within the tolerance of a lower bound on its sum of absolute terms: its own magnitude, or the
tabulated one.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from app.compiler.dtypes import Array
from app.engines.cpu.emit.function import Function, Variable
from app.engines.cpu.emit.values import F32, I1, I32, POINTER, Integer, Type, Value
from app.engines.cpu.emit.vectors import sum_vector_lanes, vector_loop
from app.engines.cpu.kernels.error_bound import (
    DENSITY_LEVELS,
    ROUNDING_VARIANCE,
    TOLERANCE,
    UNIT_ROUNDOFF,
    compute_density_level,
    compute_histograms,
    tabulate_lower_bounds,
)
from app.engines.cpu.kernels.learned import has_repeated_values
from app.engines.cpu.kernels.panels import pack_constant
from app.engines.cpu.kernels.tiles import Tile
from app.engines.cpu.kernels.transforms import Transform

_STANDARD_DEVIATIONS = 4.25
"""Of the error of the worst input, whose terms are aligned with the weights and cancel."""
_REPEATED_CHANNELS_FACTOR = 16
_UNDERFLOW_FLOOR = 1e-30
"""Added to sums of squares, so that underflow cannot make them too small."""
_ZERO_FILTER_BOUND = 1e15
"""The lower bound of a filter of zeros, whose outputs are exact."""
_ROW_LANES = 8
"""Holds one value for each pixel in a row of a patch."""

_TAP_RANGES = (slice(0, 3), slice(1, 3), slice(0, 2))
"""The taps along one axis that a window has: all, or all but the one that lies in the padding."""

# Offsets of 32-bit words in the statistics of a patch.
_ENERGIES, _L1_NORMS, _TABLE_OFFSETS, _NEEDS_DIRECT = 0, 48, 64, 80
STATISTICS_WORDS = 96


def _compute_correlation_factors(taps: Array) -> Array:
    """Return a factor on each filter's error, for `taps` as [filter, row, column, channel].

    Ordinary inputs come near the worst case if a filter's weights have one sign, and equal channels
    break the independence of rounding errors.
    """
    energies = np.einsum("fijc,fijc->fc", taps, taps)
    sums = np.square(taps.sum(axis=-1)).sum(axis=(1, 2))
    coherence = sums / np.maximum(taps.shape[-1] * energies.sum(axis=1), _UNDERFLOW_FLOOR)
    is_repeated = has_repeated_values(energies)
    return np.asarray(np.where(is_repeated, _REPEATED_CHANNELS_FACTOR, 1 + coherence))


@dataclass(frozen=True)
class WinogradGuard:
    """Packs a table of the weights, measures each patch's input, and checks each output."""

    transform: Transform
    tile: Tile
    depth: int

    @property
    def channels_per_block(self) -> int:
        """Channels are summed in blocks of at most this many, which limits the partial sums."""
        return 32 if self.depth < 256 else 64

    @property
    def _block_sum_factor(self) -> float:
        """Covers a block sum that is reached in its first step, and the sums across the blocks."""
        block_count = -(-self.depth // self.channels_per_block)
        rounded = self.channels_per_block + ((2 * block_count + 1) / math.pi) ** 2
        return _STANDARD_DEVIATIONS * math.sqrt(ROUNDING_VARIANCE * rounded)

    @property
    def _lower_bound_row(self) -> int:
        return 1 + self.transform.size**2

    @property
    def table_words(self) -> int:
        """The size of one panel of `pack_table`."""
        return (self._lower_bound_row + len(_TAP_RANGES) ** 2 * DENSITY_LEVELS) * self.tile.width

    def pack_table(self, counted_taps: Array, transformed: Array, filter_scales: Array) -> Array:
        """Return panels of rows: filter scales, `cancellation` at each position, lower bounds.

        `counted_taps` is [filter, tap row, tap column, channel], and `transformed` is [position,
        channel, filter]. Squared errors are in units of
        `(block_sum_factor * UNIT_ROUNDOFF)**2`.
        """
        energies = self._bound_cancellation(transformed)
        energies *= np.square(_compute_correlation_factors(counted_taps) / self._block_sum_factor)
        histograms = compute_histograms(counted_taps)
        lower_bounds = np.vstack(
            [
                tabulate_lower_bounds(histograms[:, rows, columns].sum(axis=(1, 2)), 9 * self.depth)
                for rows in _TAP_RANGES
                for columns in _TAP_RANGES
            ]
        )
        lower_bounds[:, ~transformed.any(axis=(0, 1))] = _ZERO_FILTER_BOUND
        return pack_constant(np.vstack([filter_scales, energies, lower_bounds]), self.tile.width)

    def _bound_cancellation(self, transformed: Array) -> Array:
        """Return [position, filter]: `cancellation` of the module's docstring."""
        block = min(self.channels_per_block, self.depth)
        squares = np.square(transformed.swapaxes(1, 2), order="C")
        # Partial sums rise to half of a block's terms and fall back. And the transforms round 7
        # times a term whose weight may be 4 times the typical one.
        worst = squares.mean(axis=-1) * (block**2 / 12 + 7 * 4**2)
        for start in range(0, self.depth, block):
            ordered = np.sort(squares[..., start : start + block])
            # A filter may have all of its energy in one block, or in a few weights at its two ends.
            worst = np.maximum(worst, ordered.sum(axis=-1) * (block / 12))
            worst = np.maximum(worst, ordered[..., -4:].sum(axis=-1) * ((block + 7) / 4))
        return np.asarray(worst * (_STANDARD_DEVIATIONS**2 * ROUNDING_VARIANCE))

    def allocate_energies(self, function: Function) -> Value:
        """Return zeroed sums for `accumulate_energies`."""
        kind, count = self.tile.type, self.transform.size**2
        sums = function.allocate(kind, count)
        for index in range(count):
            sums.offset(index * kind.lanes).store(function.constant(kind, 0))
        return sums

    def accumulate_energies(self, sums: Value, column: Value, values: Sequence[Value]) -> None:
        """Add the squares of one column of transformed inputs to `sums`."""
        for row, value in enumerate(values):
            address = sums.offset((column + row * len(values)) * self.tile.lanes)
            address.store(value.multiply_add(value, address.load(value.type)))

    def select_tap_ranges(self, corner: Sequence[Value], extents: Sequence[Integer]) -> Value:
        """Return each output's index into pairs of `_TAP_RANGES`, for the patch at `corner`."""
        function, side = corner[0].function, self.transform.outputs
        kind = Type("i32", side**2)
        indices = function.constant(kind, 0)
        for start, extent, steps in zip(
            corner, extents, np.divmod(range(side**2), side), strict=True
        ):
            before, after = (
                limit.at_least(-1).at_most(side).convert("trunc", "i32")
                for limit in (-start, extent - start - 2)
            )
            outputs = function.vector(kind, steps)
            last_is_padding = (outputs >= after).select(function.constant(kind, 2), 0)
            indices = indices * len(_TAP_RANGES) + (outputs < before).select(1, last_is_padding)
        return indices

    def store_statistics(
        self,
        pixels: Value,
        zeros: Value,
        channel_scales: Value,
        sums: Value,
        tap_ranges: Value,
        statistics: Value,
    ) -> None:
        """Store what the checks need to know of a patch's input.

        `pixels` holds the address of each pixel, or `zeros` for padding. `channel_scales` is 0 for
        the channels that the lower bound leaves out.
        """
        function, kind, size = pixels.function, self.tile.type, self.transform.size
        l1_norms, squares, has_zero_pixel = self._measure_windows(pixels, zeros, channel_scales)
        levels = compute_density_level(
            l1_norms / (squares + _UNDERFLOW_FLOOR) * l1_norms * (1 / (9 * self.depth))
        )
        rows = tap_ranges * DENSITY_LEVELS + levels + self._lower_bound_row
        statistics.offset(_L1_NORMS).store(l1_norms)
        statistics.offset(_TABLE_OFFSETS).store(rows * self.tile.width)
        floor = Variable(function.constant(F32, _UNDERFLOW_FLOOR))
        with function.when(has_zero_pixel):
            # Direct sums keep the outputs of impulses exact. A patch of zeros is exact either way.
            floor.value = self._has_nonzero_input(pixels).select(
                function.constant(F32, math.inf), 0
            )
        needs_direct = function.constant(I1, 0)
        for first in range(0, size**2, _ROW_LANES):
            positions = range(size**2)[first : first + _ROW_LANES]
            vectors = [sums.offset(index * kind.lanes).load(kind) for index in positions]
            energies = sum_vector_lanes(vectors, _ROW_LANES) + floor.value
            statistics.offset(_ENERGIES + first).store(energies)
            needs_direct |= (~(energies < math.inf)).any()
        statistics.offset(_NEEDS_DIRECT).store(needs_direct.convert("zext", "i32"))

    def _measure_windows(
        self, pixels: Value, zeros: Value, channel_scales: Value
    ) -> tuple[Value, Value, Value]:
        """Return each output window's L1 norm and sum of squares, and whether a pixel is zero."""
        function, kind = pixels.function, self.tile.type
        size, side = self.transform.size, self.transform.outputs
        row_type = Type("float", _ROW_LANES)
        row_norms = function.allocate(row_type, 2 * size)
        zero_pixels = Variable(function.constant(row_type.of("i1"), 0))
        with function.loop(size) as row:
            addresses = [pixels.offset(row * size + n, "ptr").load(POINTER) for n in range(size)]
            l1_norms, squares = (
                [Variable(function.constant(kind, 0)) for _ in addresses] for _ in range(2)
            )

            def accumulate(channel: Integer, _: int, mask: Value | None) -> None:
                scales = channel_scales.offset(channel).load(kind)
                for address, l1_norm, square in zip(addresses, l1_norms, squares, strict=True):
                    value = address.offset(channel).load(kind, mask) * scales
                    l1_norm.value += value.intrinsic("fabs")
                    square.value = value.multiply_add(value, square.value)

            vector_loop(function, self.depth, (kind.lanes, kind.lanes), accumulate)
            totals = [
                sum_vector_lanes([total.value for total in variables], _ROW_LANES)
                for variables in (l1_norms, squares)
            ]
            for index, total in enumerate(totals):
                row_norms.offset((index * size + row) * _ROW_LANES).store(total)
            lanes = [min(n, size - 1) for n in range(_ROW_LANES)]
            inside = pixels.offset(row * size, "ptr").load(Type("ptr", size)).differs(zeros)
            zero_pixels.value |= totals[0].equals(0) & inside.shuffle(lanes)

        def sum_windows(first_row: int) -> Value:
            strips = (
                row_norms.offset((first_row + n) * _ROW_LANES).load(
                    Type("float", side * _ROW_LANES)
                )
                for n in range(3)
            )
            columns = reduce(operator.add, strips)
            corners = [row * _ROW_LANES + n for row in range(side) for n in range(side)]
            shifted = (columns.shuffle([corner + n for corner in corners]) for n in range(3))
            return reduce(operator.add, shifted)

        return sum_windows(0), sum_windows(size), zero_pixels.value.any()

    def _has_nonzero_input(self, pixels: Value) -> Value:
        function, kind = pixels.function, self.tile.type
        nonzero = Variable(function.constant(kind.of("i1"), 0))
        with function.loop(self.transform.size**2) as index:
            address = pixels.offset(index, "ptr").load(POINTER)

            def compare(channel: Integer, _: int, mask: Value | None) -> None:
                nonzero.value |= address.offset(channel).load(kind, mask).differs(0)

            vector_loop(function, self.depth, (kind.lanes, kind.lanes), compare)
        return nonzero.value.any()

    def needs_direct_sums(self, statistics: Value) -> Value:
        """Whether the patch has a zero pixel, or values that are not finite or overflow."""
        return statistics.offset(_NEEDS_DIRECT).load(I32).differs(0)

    def store_squared_errors(
        self, squares: Value, position_stride: int, statistics: Value, table: Value, errors: Value
    ) -> None:
        """Store the bound on each output's squared error, for one vector of filters.

        `squares` holds the squared block sums of the first position. `errors` are in units of
        `TOLERANCE**2`, so that they compare with squared sums of absolute terms.
        """
        kind, size, side = self.tile.type, self.transform.size, self.transform.outputs

        def compute_product_error(position: int) -> Value:
            weight_energy = table.offset((1 + position) * self.tile.width).load(kind)
            return weight_energy.multiply_add(
                statistics.offset(_ENERGIES + position).load(F32),
                squares.offset(position * position_stride).load(kind),
            )

        rows = [
            self.transform.apply_to_variances(
                [compute_product_error(row * size + n) for n in range(size)]
            )
            for row in range(size)
        ]
        scale = (self._block_sum_factor * UNIT_ROUNDOFF / TOLERANCE) ** 2
        for column, values in enumerate(zip(*rows, strict=True)):
            for row, error in enumerate(self.transform.apply_to_variances(values, scale)):
                errors.offset((row * side + column) * self.tile.width).store(error)

    def check_output(
        self, output: Value, index: int, statistics: Value, table: Value, errors: Value
    ) -> tuple[Value, Value]:
        """Return output `index` of the patch at its filters' scale, and the lanes that fail."""
        kind = self.tile.type
        offset = statistics.offset(_TABLE_OFFSETS + index).load(I32).convert("zext", "i64")
        tabulated = table.offset(offset).load(kind)
        tabulated *= statistics.offset(_L1_NORMS + index).load(F32)
        lower_bound = output.intrinsic("fabs").at_least(tabulated)
        error = errors.offset(index * self.tile.width).load(kind)
        margin = lower_bound.multiply_add(lower_bound, -error)
        return output * table.load(kind), margin.as_type(kind.of("i32")) < 0

    def compute_required_sum(self, squared_error: Value, table: Value) -> Value:
        """Return the sum of absolute terms that one filter's output needs in order to pass."""
        return squared_error.intrinsic("sqrt") * table.load(F32)
