"""Attention in float32, a few queries at a time, so that their scores never leave the cache."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

from app.compiler.expressions import reindex
from app.compiler.kernel import Kernel, start_of
from app.compiler.primitives.products import Attention
from app.compiler.sizes import Shape, ceil_divide, static, substitute
from app.engines.cpu.emit.frame import Frame
from app.engines.cpu.emit.function import Variable
from app.engines.cpu.emit.functions import LOG2_E, exp2_in_range
from app.engines.cpu.emit.scope import Scope
from app.engines.cpu.emit.values import F32, Integer, Type, Value
from app.engines.cpu.emit.vectors import fold_lanes, vector_loop
from app.engines.cpu.kernels.base import Epilogue, Generator, flattened, once_per, placeholders
from app.engines.cpu.kernels.panels import pack_panel
from app.engines.cpu.kernels.tiles import (
    Run,
    by_height,
    choose_tile,
    for_each_tile,
    heights_for,
    multiply,
    store_sums,
)
from app.engines.cpu.target import Target

_TILES_PER_BLOCK = 4


@dataclass(frozen=True)
class _Scratch:
    keys: Value
    values: Value
    scores: Value


class TiledAttention(Generator):
    """A unit is one block of one head's queries. A thread packs a head's keys and values once."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        core = kernel.core
        assert core and core.key and core.score and isinstance(core.primitive, Attention)
        *outer, self._query, self._column = kernel.loops
        self._key, self._zero_nan, self._operands = core.key, core.primitive.zero_nan, core.operands
        self._head, variables = flattened("head", outer)
        at = tuple(loop.variable for loop in outer)
        corners: tuple[Shape, ...] = ((*at, self._query.variable, 0), (*at, 0, 0), (*at, 0, 0))
        self._starts = [
            substitute(start_of(x, c), variables)
            for x, c in zip(core.operands, corners, strict=True)
        ]
        self._score, self._epilogue = reindex(core.score, variables), Epilogue(kernel, variables)
        self._depth, keys, columns = (
            core.operands[0].shape[-1],
            core.key.extent,
            self._column.extent,
        )
        self._first, self._second = choose_tile(keys, target), choose_tile(columns, target)
        self._block = _TILES_PER_BLOCK * math.lcm(self._first.rows, self._second.rows)
        self._block = max(self._block // _TILES_PER_BLOCK, _TILES_PER_BLOCK * self._first.rows)
        padded_keys = ceil_divide(keys, self._first.width) * self._first.width
        # The extra line keeps rows of scores from competing for the same cache sets.
        self._score_stride = padded_keys + 16
        self._key_floats = padded_keys * self._depth
        self._value_floats = ceil_divide(columns, self._second.width) * self._second.width * keys
        self._blocks = ceil_divide(self._query.extent, self._block)
        self.units = self._head.extent * self._blocks
        self.scratch = 4 * (
            self._key_floats + self._value_floats + self._block * self._score_stride
        )
        self.flops = (
            2 * self._head.extent * (self._query.extent + 8) * keys * (self._depth + columns + 8)
        )
        self.description = f"blocks of {self._block} queries, {self._first} and {self._second}"

    def emit(self, frame: Frame) -> None:
        function, outer = frame.function, Scope(frame)
        values = frame.scratch.offset(outer.size(self._key_floats))
        scratch = _Scratch(frame.scratch, values, values.offset(outer.size(self._value_floats)))
        blocks, queries = outer.size(self._blocks), outer.size(self._query.extent)
        scales = function.allocate(F32, self._block)
        with function.loop(frame.end, frame.begin) as unit:
            scope = outer.nested({self._head.name: unit // blocks})
            once_per(frame, unit // blocks, lambda: self._pack(scope, scratch))
            first = unit % blocks * self._block
            count = (queries - first).at_most(self._block)
            self._multiply_keys(scope, scratch, first, count)
            # Two passes, so that no row's weights wait for its own largest score.
            stride = scope.size(self._score_stride)
            with function.loop(count) as row:
                query = scope.nested({self._query.name: first + row})
                scales.offset(row).store(
                    self._finish_scores(query, scratch.scores.offset(row * stride))
                )
            with function.loop(count) as row:
                peak = scales.offset(row).load(F32)
                scales.offset(row).store(
                    self._weigh(scope, scratch.scores.offset(row * stride), peak)
                )
            self._multiply_values(scope, scratch, first, count, scales)

    def _heights(self, which: int) -> list[int]:
        known = static((self._query.extent,))
        counts = known and (min(known[0], self._block), known[0] % self._block)
        return heights_for((self._first, self._second)[which], counts)

    def _pack(self, scope: Scope, scratch: _Scratch) -> None:
        sides = ((1, self._first, scratch.keys), (2, self._second, scratch.values))
        for position, tile, panels in sides:
            matrix = self._operands[position]
            depth, columns, step, stride = map(
                scope.size, (*matrix.shape[-2:], *matrix.strides[-2:])
            )
            source = scope.frame.operand(matrix.operand).offset(scope.size(self._starts[position]))
            with scope.function.loop(columns, 0, tile.width) as column:
                panel, start = panels.offset(column * depth), source.offset(column * stride)
                pack_panel(tile, panel, start, [Run(depth, step)], stride, columns - column)

    def _multiply_keys(self, scope: Scope, scratch: _Scratch, first: Value, count: Value) -> None:
        function, tile, queries = scope.function, self._first, self._operands[0]
        depth, stride = scope.size(self._depth), scope.size(self._score_stride)
        runs = [Run(depth, scope.size(queries.strides[-1]))]
        with function.loop(scope.size(self._key.extent), 0, tile.width) as key:

            def product(row: Value, height: int) -> None:
                rows = (scope.nested({self._query.name: first + row + n}) for n in range(height))
                starts = [
                    scope.frame.operand(queries.operand).offset(r.size(self._starts[0]))
                    for r in rows
                ]
                sums = multiply(tile, starts, [scratch.keys.offset(key * depth)], runs)
                store_sums(sums, scratch.scores.offset(row * stride + key), stride)

            for_each_tile(
                function,
                tile,
                0,
                count,
                lambda row, height: by_height(height, self._heights(0), lambda h: product(row, h)),
            )

    def _fold_keys(
        self,
        scope: Scope,
        start: float,
        combine: Callable[[Value, Value], Value],
        body: Callable[[Integer, int, Value | None], Value],
    ) -> Value:
        """Combine what `body` gives for each vector of one row's keys."""
        function, lanes = scope.function, self._first.lanes
        total = Variable(function.constant(self._first.type, start))

        def step(at: Integer, width: int, mask: Value | None) -> None:
            total.value = combine(total.value, fold_lanes(body(at, width, mask), combine, lanes))

        widths = (4 * lanes, lanes)
        vector_loop(function, scope.size(self._key.extent), widths, step)
        return fold_lanes(total.value, combine)

    def _finish_scores(self, scope: Scope, scores: Value) -> Value:
        """Replace one row of products by their scores. Returns the largest."""
        scope.hoist(self._score)

        def score(at: Integer, width: int, mask: Value | None) -> Value:
            products = scores.offset(at).load(Type("float", width))
            inner = scope.across(self._key, at, width, mask).supply(
                placeholders(self._score), products
            )
            value = inner.value(self._score)
            value = value if mask is None else mask.select(value, -math.inf)
            scores.offset(at).store(value)
            return value

        return self._fold_keys(scope, -math.inf, Value.at_least, score)

    def _weigh(self, scope: Scope, scores: Value, peak: Value) -> Value:
        """Replace one row of scores by e^(score - peak). Returns 1 / their sum."""

        def weigh(at: Integer, width: int, _: Value | None) -> Value:
            exponent = (scores.offset(at).load(Type("float", width)) - peak) * LOG2_E
            weight = exp2_in_range(exponent.at_least(-127))
            scores.offset(at).store(weight)
            return weight

        return 1 / self._fold_keys(scope, 0, operator.add, weigh)

    def _multiply_values(
        self, scope: Scope, scratch: _Scratch, first: Value, count: Value, scales: Value
    ) -> None:
        function, tile = scope.function, self._second
        keys, stride = scope.size(self._key.extent), scope.size(self._score_stride)
        spill = function.allocate(tile.type, tile.rows * tile.vectors)
        with function.loop(scope.size(self._column.extent), 0, tile.width) as column:

            def product(row: Value, height: int) -> None:
                starts = [scratch.scores.offset((row + n) * stride) for n in range(height)]
                sums = multiply(
                    tile, starts, [scratch.values.offset(column * keys)], [Run(keys, 1)]
                )
                for n, totals in enumerate(sums):
                    scale = scales.offset(row + n).load(F32)
                    totals[:] = (total * scale for total in totals)
                    if self._zero_nan:  # one NaN among the scores makes all the row's weights NaN
                        totals[:] = (scale.differs(scale).select(0, total) for total in totals)
                store_sums(sums, spill, tile.width)

            def emit_tile(row: Value, height: Value) -> None:
                by_height(height, self._heights(1), lambda h: product(row, h))
                with function.loop(height) as n:
                    inner = scope.nested({self._query.name: first + row + n})
                    self._epilogue.finish_row(
                        inner, self._column, column, spill.offset(n * tile.width), tile
                    )

            for_each_tile(function, tile, 0, count, emit_tile)
