"""The register tile of paired products. All kernels of a module share its code."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import chain

from app.engines.cpu.emit.function import Variable
from app.engines.cpu.emit.values import F32, I32, Integer, Type, Value
from app.engines.cpu.kernels.error_bound import DENSITY_LEVELS, MAX_BLOCK_STEPS
from app.engines.cpu.kernels.paired_rows import (
    CORRECTIONS,
    LARGEST_RISK,
    LEVEL,
    NOTES,
    OUTLIER_COUNT,
    RISKS,
    UNSCALE,
    for_each_outlier,
    is_paired,
)
from app.engines.cpu.kernels.tiles import (
    STEPS_PER_PASS,
    Prefetcher,
    Tile,
    accumulate_in_place,
    store_part,
)

_LEAST_HEIGHT = 4
_PAIRS_PER_PASS = STEPS_PER_PASS // 2

_Sums = list[list[Variable]]


def count_head_rows(tile: Tile) -> int:
    """Return the number of rows that precede the two rows of each pair in a panel.

    They hold the corrections, the scales, and the panel's two worst risks at each density level.
    """
    return 2 + -(-2 * DENSITY_LEVELS // tile.width)


@dataclass(frozen=True)
class PairedTile:
    tile: Tile
    height: int
    vectors: int
    """Fewer than the tile's in a last panel that ends early."""
    requests: int
    """For the next panel, in each pass."""

    def __call__(
        self,
        rows: Value,
        notes: Value,
        panel: Value,
        chunks: Value,
        part: Value,
        spill: Value,
        ahead: Value,
        stride: Value,
    ) -> None:
        """Add a part of the panel, which is `chunks` long, to the sums at `spill`."""
        function, tile, chunk = rows.function, self.tile, 2 * self.tile.lanes
        own = [notes.offset(n * NOTES) for n in range(self.height)]
        zero = function.constant(tile.type, 0)
        sums = [[Variable(zero) for _ in range(self.vectors)] for _ in own]
        left = rows.offset(part * chunks * (self.height * chunk))
        pairs = panel.offset((part * chunks * chunk + count_head_rows(tile)) * tile.width)
        prefetch = Prefetcher(ahead, self.requests, stride)

        def paired() -> None:
            with function.when(part <= 0):
                corrections = self._panel_row(panel, 0)
                for note, totals in zip(own, sums, strict=True):
                    for v, total in enumerate(totals):
                        total.value = corrections[v] - note.offset(CORRECTIONS + v).load(F32)
            self._add_chunks(sums, left, pairs, (0, chunks), prefetch, pairing=True)

        def plain() -> None:
            block_chunks = MAX_BLOCK_STEPS // chunk
            with function.loop(chunks, 0, block_chunks) as first:
                block_sums = [[Variable(zero) for _ in totals] for totals in sums]
                span = (first, (first + block_chunks).at_most(chunks))
                self._add_chunks(block_sums, left, pairs, span, prefetch, pairing=False)
                for total, block_sum in zip(chain(*sums), chain(*block_sums), strict=True):
                    total.value += block_sum.value

        safe = self.height >= _LEAST_HEIGHT and _is_safe(own, panel.offset(2 * tile.width))
        function.either(safe, paired, plain)
        counts = [note.offset(OUTLIER_COUNT).load(I32) for note in own]
        with function.when((sum(counts[1:], counts[0]) > 0) & (part <= 0)):
            for note, totals in zip(own, sums, strict=True):
                for_each_outlier(note, partial(self._add_outlier, panel, totals))
        scales = self._panel_row(panel, 1)
        unscales = (note.offset(UNSCALE).load(F32) for note in own)
        results = [
            [total.value * scale * unscale for total, scale in zip(totals, scales, strict=True)]
            for totals, unscale in zip(sums, unscales, strict=True)
        ]
        store_part(results, spill, tile, part)

    def _panel_row(self, panel: Value, row: Integer) -> list[Value]:
        tile, start = self.tile, panel.offset(row * self.tile.width)
        return [start.offset(v * tile.lanes).load(tile.type) for v in range(self.vectors)]

    def _add_outlier(self, panel: Value, sums: list[Variable], step: Value, value: Value) -> None:
        for total, weights in zip(
            sums, self._panel_row(panel, step + count_head_rows(self.tile)), strict=True
        ):
            total.value = weights.multiply_add(value, total.value)

    def _add_chunks(
        self,
        sums: _Sums,
        rows: Value,
        pairs: Value,
        span: tuple[Integer, Value],
        prefetch: Prefetcher,
        pairing: bool,
    ) -> None:
        function, tile = rows.function, self.tile
        unrolled = _PAIRS_PER_PASS * (2 if pairing else 1)
        first, stop = span
        with function.loop(stop, first) as chunk, function.loop(tile.lanes, 0, unrolled) as lane:
            left = rows.offset(chunk * (2 * tile.lanes * self.height) + lane)
            right = pairs.offset((chunk * tile.lanes + lane) * (2 * tile.width))
            for pair in range(unrolled):
                paired = [pairing and is_paired(tile, pair, v) for v in range(self.vectors)]
                self._add_pair(sums, left.offset(pair), right.offset(2 * pair * tile.width), paired)
                if pair % _PAIRS_PER_PASS:
                    prefetch.step()

    def _add_pair(self, sums: _Sums, left: Value, right: Value, paired: list[bool]) -> None:
        tile = self.tile
        b0, b1 = (self._panel_row(right, half) for half in (0, 1))
        for n, totals in enumerate(sums):
            places = (left.offset((2 * n + half) * tile.lanes) for half in (0, 1))
            a0, a1 = (place.load(F32).spread(tile.lanes) for place in places)
            for v in sorted(range(self.vectors), key=paired.__getitem__):
                factors = [(a0 + b1[v], a1 + b0[v])] if paired[v] else [(a0, b0[v]), (a1, b1[v])]
                for a, b in factors:
                    total = totals[v].value  # only with 8 lanes do the registers run out
                    totals[v].value = (
                        accumulate_in_place(tile.target, total, a, b)
                        if tile.lanes == 8
                        else a.multiply_add(b, total)
                    )


def _is_safe(notes: Sequence[Value], of_panel: Value) -> Value:
    """No comparison with NaN holds, so a row that is not finite is not safe."""

    def compute_risk(note: Value) -> Value:
        level = note.offset(LEVEL).load(I32).convert("zext", "i64")
        both = Type("float", 2)
        terms = note.offset(RISKS).load(both) * of_panel.offset(2 * level).load(both)
        return terms.lane(0) + terms.lane(1)

    return reduce(operator.and_, (compute_risk(note) < LARGEST_RISK for note in notes))
