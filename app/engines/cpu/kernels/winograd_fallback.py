"""Direct sums for the outputs of a Winograd patch that its guard rejects.

Rejected outputs are few and scattered, so the vectors run across channels, not filters. Weights are
[filter, tap row, tap column, channel].
"""

import math
import operator
from dataclasses import dataclass

from app.engines.cpu.emit.function import Variable
from app.engines.cpu.emit.values import POINTER, Integer, Type, Value
from app.engines.cpu.emit.vectors import fold_lanes, sum_vector_lanes, vector_loop
from app.engines.cpu.kernels.tiles import Tile

_SUMS_PER_ROW = 8
_CENTER_TAP = 4
"""It never lies in the padding, and usually has the largest weights."""
_MAX_ROW_STEP_DEPTH = 128
"""Up to this many channels, a row of taps costs less than a mispredicted branch after each."""


@dataclass(frozen=True)
class OutputRecheck:
    """A subroutine that keeps an output if its sum of absolute terms is large enough after all.

    It adds up the taps in steps, from the center on, and most outputs pass after one or two
    steps. An output that has not passed after all nine taps is replaced by the direct sum.
    """

    lanes: int
    depth: int
    patch_size: int

    def __call__(self, pixels: Value, weights: Value, required_sum: Value, output: Value) -> None:
        """`pixels` points to the address of the window's top left pixel."""
        function = pixels.function
        width = self.lanes * math.gcd(-(-self.depth // self.lanes), 4)
        kind = Type("float", width)
        zero = function.constant(kind, 0)
        total, absolute_total = Variable(zero), Variable(zero)
        taps_per_step = 3 if self.depth <= _MAX_ROW_STEP_DEPTH else 1
        start_tap = _CENTER_TAP - _CENTER_TAP % taps_per_step
        with function.loop(9, 0, taps_per_step) as index:
            first_tap, tap_sum = (index + start_tap) % 9, Variable(zero)
            addresses = pixels.offset(first_tap // 3 * self.patch_size + first_tap % 3, "ptr")

            def add_tap(tap: int) -> None:
                pixel = addresses.offset(tap, "ptr").load(POINTER)
                tap_weights = weights.offset((first_tap + tap) * self.depth)

                def accumulate(channel: Integer, _: int, mask: Value | None) -> None:
                    terms = pixel.offset(channel).load(kind, mask)
                    terms *= tap_weights.offset(channel).load(kind, mask)
                    tap_sum.value += terms
                    absolute_total.value += terms.intrinsic("fabs")

                vector_loop(function, self.depth, (width, width), accumulate)

            for tap in range(taps_per_step):
                add_tap(tap)
            total.value += tap_sum.value
            with function.when(fold_lanes(absolute_total.value, operator.add) > required_sum):
                function.finish()
        output.store(fold_lanes(total.value, operator.add))


@dataclass(frozen=True)
class DirectRow:
    """A subroutine for the direct sums of one row of a patch's outputs, for a few filters."""

    tile: Tile
    depth: int
    side: int

    @property
    def filter_count(self) -> int:
        return _SUMS_PER_ROW // self.side

    def __call__(self, pixels: Value, weights: Value, outputs: Value) -> None:
        """`pixels` points to the address of the first window's top left pixel."""
        function, kind, size = pixels.function, self.tile.type, self.side + 2
        totals = Variable(function.constant(Type("float", _SUMS_PER_ROW), 0))
        with function.loop(3) as row:
            addresses = [pixels.offset(row * size + n, "ptr").load(POINTER) for n in range(size)]
            taps = weights.offset(row * (3 * self.depth))
            sums = [Variable(function.constant(kind, 0)) for _ in range(_SUMS_PER_ROW)]

            def accumulate(channel: Integer, _: int, mask: Value | None) -> None:
                for tap in range(3):
                    filters = [
                        taps.offset(channel + (9 * n + tap) * self.depth).load(kind, mask)
                        for n in range(self.filter_count)
                    ]
                    for pixel in range(self.side):
                        value = addresses[pixel + tap].offset(channel).load(kind, mask)
                        for n, weight in enumerate(filters):
                            total = sums[pixel * self.filter_count + n]
                            total.value = value.multiply_add(weight, total.value)

            vector_loop(function, self.depth, (kind.lanes, kind.lanes), accumulate)
            totals.value += sum_vector_lanes([total.value for total in sums], _SUMS_PER_ROW)
        for pixel in range(self.side):
            lanes = range(pixel * self.filter_count, (pixel + 1) * self.filter_count)
            outputs.offset(pixel * self.tile.width).store(totals.value.shuffle(lanes))
