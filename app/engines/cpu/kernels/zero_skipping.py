"""Convolutions that skip the channels in which all pixels of a tile are zero.

After a ReLU that is a quarter of the channels in a trained network, since neighbouring pixels are
alike. The weights are finite, so the skipped terms are zero and no bit of the result changes.
"""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce

import numpy as np

from app.compiler.dtypes import Array
from app.compiler.primitives.base import known
from app.engines.cpu.emit.function import Variable
from app.engines.cpu.emit.scope import Scope
from app.engines.cpu.emit.values import Integer, Type, Value
from app.engines.cpu.kernels.base import once_per
from app.engines.cpu.kernels.contraction import Contraction
from app.engines.cpu.kernels.error_bound import MAX_BLOCK_STEPS
from app.engines.cpu.kernels.matmul import MatrixProduct, Unit
from app.engines.cpu.kernels.tiles import (
    STEPS_PER_PASS,
    Prefetcher,
    Run,
    Tile,
    for_each_tile,
    multiply,
    store_part,
)

_GROUP = 8
"""Channels are tested in groups, and the bit mask of a group is looked up in a table of indices."""
_MIN_DEPTH, _MIN_COLUMNS, _MIN_PART_LENGTH = 256, 64, 128
_MAX_LISTED_SHARE = 0.88
"""With more channels than this, a plain loop over all of them is faster."""
_INDEX = Type("i16")


def can_skip_zeros(problem: Contraction, constants: Mapping[int, Array]) -> bool:
    """For constant weights. Smaller products spend more on listing channels than they save."""
    depth, columns = known((problem.depth, problem.column.extent))
    return (
        depth >= _MIN_DEPTH
        and columns >= _MIN_COLUMNS
        and problem.left_runs()[-1].left == 1
        and _choose_part_length(problem) >= _MIN_PART_LENGTH
        and bool(np.isfinite(constants[problem.right]).all())
    )


def _choose_part_length(problem: Contraction) -> int:
    """Return the longest block of whole groups that divides the contiguous run of the sum, or 0.

    Skipping defeats the hardware's prefetcher, so a part of a panel must stay in the nearest cache.
    """
    (count,) = known([problem.left_runs()[-1].count])
    return max((n for n in range(_GROUP, MAX_BLOCK_STEPS + 1, _GROUP) if count % n == 0), default=0)


class ZeroSkippingProduct(MatrixProduct):
    """Each tile has a list for each part of its sum: a count, then the non-zero channels."""

    def __init__(self, problem: Contraction, tile: Tile, table_operand: int) -> None:
        (self._depth,) = known([problem.depth])
        self._part_length, self._table_operand = _choose_part_length(problem), table_operand
        super().__init__(problem, tile, prepacked=True)
        self._slot_count = 2 * self.blocks.most_tiles
        self.scratch = self._slot_count * (self._depth + self.parts) * (_INDEX.bits // 8)
        self.description += ", skipping zeros"

    def count_parts(self) -> int:
        return self._depth // self._part_length

    def pack(self, constants: Mapping[int, Array]) -> Mapping[int, Array]:
        bits = np.arange(1 << _GROUP)[:, None] >> np.arange(_GROUP) & 1
        set_bits_first = np.argsort(-bits, axis=1, kind="stable").astype(np.int16)
        return {**super().pack(constants), self._table_operand: set_bits_first}

    def _get_list(self, unit: Unit, row: Value, part: Integer) -> Value:
        """Return the address of the list for `part` of the tile that starts at `row`."""
        row_count = unit.stop_row - unit.first_row
        min_height = row_count // ((row_count + (self.tile.rows - 1)) // self.tile.rows)
        slot = (row - unit.first_row) // min_height  # below twice the number of tiles
        index = slot + part * unit.scope.size(self._slot_count)
        return unit.scope.frame.scratch.offset(index * (1 + self._part_length), _INDEX.element)

    def _locate_part(self, scope: Scope, part: Integer) -> Integer:
        """Return the offset of `part` from the start of a row of the left operand."""
        *outer, inner = self.problem.left_runs()
        parts_per_run = scope.size(inner.count) // self._part_length
        offset, index = part % parts_per_run * self._part_length, part // parts_per_run
        for run in reversed(outer):
            offset += index % scope.size(run.count) * scope.size(run.left)
            index //= scope.size(run.count)
        return offset

    def prepare(self, unit: Unit) -> None:
        function, length = unit.scope.function, self._part_length
        table = unit.scope.frame.operand(self._table_operand)

        def list_channels(row: Value, height: Value) -> None:
            rows = [
                self.left_row(unit.scope, row + (height - 1).at_most(n))
                for n in range(self.blocks.tile_heights[0])
            ]
            with function.loop(self.parts) as part:
                offset = self._locate_part(unit.scope, part)
                starts = [start.offset(offset) for start in rows]
                _list_nonzero_channels(starts, length, table, self._get_list(unit, row, part))

        once_per(
            unit.scope.frame,
            unit.block,
            lambda: for_each_tile(
                function, self.tile, unit.first_row, unit.stop_row, list_channels
            ),
        )

    def add_up(self, unit: Unit, row: Value, height: int, spill: Value) -> None:
        offset = self._locate_part(unit.scope, unit.part)
        rows = [self.left_row(unit.scope, row + n).offset(offset) for n in range(height)]
        panel = unit.panel.offset(unit.part * (self._part_length * self.tile.width))
        prefetch = unit.prefetch_for(height) or Prefetcher(panel, 0, 0)
        panel.function.call_shared(
            _SkippingTile(self.tile, self._part_length, height, prefetch.requests),
            self._get_list(unit, row, unit.part),
            panel,
            unit.part,
            spill,
            prefetch.next.value,
            prefetch.stride,
            *rows,
        )
        prefetch.skip(self._part_length // STEPS_PER_PASS)


@dataclass(frozen=True)
class _SkippingTile:
    """A subroutine that adds one part of a panel to a tile's sums. A module's kernels share it."""

    tile: Tile
    length: int
    height: int
    prefetch_requests: int

    def __call__(
        self,
        channels: Value,
        panel: Value,
        part: Value,
        spill: Value,
        ahead: Value,
        stride: Value,
        *rows: Value,
    ) -> None:
        function, prefetch = panel.function, Prefetcher(ahead, self.prefetch_requests, stride)
        count = channels.load(_INDEX).convert("zext", "i64")

        def add(run: Run) -> None:
            store_part(multiply(self.tile, rows, [panel], [run], prefetch), spill, self.tile, part)

        def add_listed_channels() -> None:
            add(Run(count, 1, channels.offset(1, _INDEX.element)))
            # The next part is needed whole, however few passes this one took.
            with function.loop(self.length // STEPS_PER_PASS, count // STEPS_PER_PASS):
                prefetch.step()

        function.either(
            count < int(_MAX_LISTED_SHARE * self.length),
            add_listed_channels,
            lambda: add(Run(self.length, 1)),
        )


def _list_nonzero_channels(rows: list[Value], length: int, table: Value, result: Value) -> None:
    function, indices = table.function, Type(_INDEX.element, _GROUP)
    count = Variable(function.integer(0))
    with function.loop(length, 0, _GROUP) as channel:
        bits = reduce(operator.or_, (row.offset(channel).load(Type("i32", _GROUP)) for row in rows))
        is_nonzero = bits.as_type(Type("float", _GROUP)).differs(0)
        mask = is_nonzero.as_type(Type(f"i{_GROUP}")).convert("zext", "i64")
        group = table.offset(mask * _GROUP, _INDEX.element).load(indices)
        result.offset(count.value + 1, _INDEX.element).store(
            group + channel.convert("trunc", _INDEX.element)
        )
        count.value += mask.intrinsic("ctpop")
    result.store(count.value.convert("trunc", _INDEX.element))
