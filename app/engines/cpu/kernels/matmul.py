"""Matrix products and direct convolutions."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

from app.compiler.dtypes import Array
from app.compiler.primitives.base import known
from app.compiler.sizes import Size, ceil_divide, maximum, minimum
from app.engines.cpu.emit.frame import Frame
from app.engines.cpu.emit.scalars import stored_element
from app.engines.cpu.emit.scope import Scope
from app.engines.cpu.emit.values import Integer, Value
from app.engines.cpu.emit.vectors import cost_of
from app.engines.cpu.kernels.base import Generator
from app.engines.cpu.kernels.blocks import RowBlocks
from app.engines.cpu.kernels.contraction import Contraction
from app.engines.cpu.kernels.error_bound import MAX_BLOCK_STEPS
from app.engines.cpu.kernels.panels import pack_constant, pack_panel
from app.engines.cpu.kernels.tiles import (
    Prefetcher,
    Run,
    Sums,
    Tile,
    by_height,
    choose_tile,
    flat_tile,
    for_each_tile,
    multiply,
    multiply_into,
    unroll_for,
)
from app.engines.cpu.kernels.words import FLOATS, Words
from app.engines.cpu.target import Target

_LIGHT_EPILOGUE = 16
"""Up to this cost it is unrolled over the tile's registers; a heavier one loops over a copy."""
_SHALLOW_SUM = 128
"""With a longer sum, that copy is lost in the noise and saves compiling a second epilogue."""
_TILES_BESIDE_CACHED_WEIGHTS, _FEWEST_TILES, _MOST_TILES = 4, 16, 64
"""In a block. Weights that come from further away must serve more rows each time."""
_ROOM_FOR_ROWS = 4
"""Weights count as cached if so many times their size fits. Even those start cold in each run."""
_LEAST_PREFETCHING_HEIGHT = 3
"""A lower tile is bound by its loads, and reads weights as one stream."""
_LARGEST_PART = 0.15
"""Of the cache. A longer panel is summed in parts, so that two of them fit beside the rows."""


def stays_cached(size: Size, target: Target) -> bool:
    """Whether this many bytes of weights stay in a core's cache while rows stream past."""
    return isinstance(size, int) and size <= 0.6 * target.cache_bytes


def tile_for(problem: Contraction, target: Target, words: Words) -> Tile:
    """Large weights are packed alike for any number of rows, so that variants share them."""
    rows, columns = problem.row.extent, problem.column.extent
    if rows in (1, 2) and stays_cached(4 * problem.depth * columns, target):
        height, width = known((rows, columns))
        return flat_tile(height, width, target, words)
    return choose_tile(columns, target, words)


@dataclass(frozen=True)
class Unit:
    """One part of a panel, which is usually all of it, against one block of rows."""

    scope: Scope
    block: Value
    """Counts through the blocks of all batches."""
    first_row: Value
    stop_row: Value
    first_column: Value
    panel: Value
    prefetch: Prefetcher | None = None
    part: Integer = 0

    def prefetch_for(self, height: int) -> Prefetcher | None:
        return self.prefetch if height >= _LEAST_PREFETCHING_HEIGHT else None


class MatrixProduct(Generator):
    """The panel changes fastest from unit to unit, so a thread keeps to few rows or few weights."""

    def __init__(self, problem: Contraction, tile: Tile, prepacked: bool) -> None:
        self.problem, self.tile, self._prepacked = problem, tile, prepacked
        rows, columns, cache = problem.row.extent, problem.column.extent, tile.target.cache_bytes
        self._panels = ceil_divide(columns, tile.width)
        self._panel_words = self.panel_rows() * tile.width
        weights = 4 * self._panel_words * self._panels
        cached = prepacked and stays_cached(_ROOM_FOR_ROWS * weights, tile.target)
        self._streams = prepacked and not cached
        fitting = cache // 2 // (4 * tile.rows * self.panel_rows())
        most_tiles = minimum(maximum(fitting, _FEWEST_TILES), _MOST_TILES)
        most_tiles = _TILES_BESIDE_CACHED_WEIGHTS if cached else most_tiles
        self.blocks = RowBlocks(tile, rows, most_tiles, problem.batch.extent * self._panels)
        self.parts = self.count_parts()
        self.units = problem.batch.extent * self.blocks.count * self._panels
        self.flops = 2 * problem.batch.extent * maximum(rows, 4) * columns * problem.depth
        self._max_block_steps = MAX_BLOCK_STEPS if tile.words == FLOATS else sys.maxsize
        self.scratch = 0 if prepacked else 4 * self._panel_words
        packing = "packed weights" if prepacked else "panels packed on the fly"
        self.description = f"{tile}, {self.blocks}, {packing}"
        self.description += f", summed in {self.parts} parts" * (self.parts > 1)

    def count_parts(self) -> int:
        """Return the number of parts of a panel. Each passes over all tiles of a block in turn."""
        if not self._streams:
            return 1
        words, steps = known((self._panel_words, self.outer_steps()))
        wanted = 4 * words / (_LARGEST_PART * self.tile.target.cache_bytes)
        even = [parts for parts in range(1, int(4 * wanted) + 2) if steps % parts == 0]
        return next((parts for parts in even if parts >= wanted), even[-1])

    def outer_steps(self) -> Size:
        """The length of the sum's outermost loop, which is what parts divide."""
        outer, *inner = self.problem.left_runs()
        return outer.count if inner else outer.count // self.tile.words.count

    def panel_rows(self) -> Size:
        return self.problem.depth // self.tile.words.count

    def pack(self, constants: Mapping[int, Array]) -> Mapping[int, Array]:
        if not self._prepacked:
            return {}
        matrices = self.problem.constant_right(constants)
        return {self.problem.right: pack_constant(matrices, self.tile.width, self.tile.words.count)}

    def prepare(self, unit: Unit) -> None:
        """Whatever must happen before the unit's first tile."""

    def _prefetch(self, unit: Unit, row: Value, height: Value) -> None:
        """Ask for what the epilogue needs, which then arrives while the tile is summed."""
        problem, function = self.problem, unit.scope.function
        if stays_cached(8 * problem.row.extent * problem.column.extent, self.tile.target):
            return
        with function.when(unit.part >= self.parts - 1), function.loop(height) as number:
            scope = unit.scope.nested({problem.row.name: row + number})
            problem.epilogue.prefetch(
                scope, problem.row, problem.column, unit.first_column, self.tile.width
            )

    def add_up(self, unit: Unit, row: Value, height: int, spill: Value) -> None:
        """Bring the sums of a tile in memory up to the end of the unit's part."""
        starts, panel, runs = self._locate_operands(unit, row, height)
        unroll = unroll_for(height, self.blocks.tile_heights)
        multiply_into(
            spill,
            self.tile,
            starts,
            panel,
            runs,
            self._max_block_steps,
            unit.prefetch_for(height),
            unroll,
            unit.part,
        )

    def finishes_in_registers(self) -> bool:
        columns, depth = self.problem.column.extent, self.panel_rows()
        narrow = isinstance(columns, int) and columns < self.tile.width
        deep = isinstance(depth, int) and depth > _SHALLOW_SUM
        light = cost_of(self.problem.epilogue.value) <= _LIGHT_EPILOGUE
        return light and self.parts == 1 and not (narrow or deep)

    def _multiply(self, unit: Unit, row: Value, height: int) -> Sums:
        starts, panel, runs = self._locate_operands(unit, row, height)
        unroll = unroll_for(height, self.blocks.tile_heights)
        return multiply(self.tile, starts, [panel], runs, unit.prefetch_for(height), unroll)

    def _locate_operands(
        self, unit: Unit, row: Value, height: int
    ) -> tuple[list[Value], Value, list[Run]]:
        """Return the addresses of the rows and of the panel, and the loops, for the unit's part."""
        size, count = unit.scope.size, self.tile.words.count
        *outer, inner = self.problem.left_runs()
        runs = [Run(size(run.count), size(run.left)) for run in outer]
        runs.append(Run(size(inner.count // count), size(inner.left * count)))
        runs[0] = Run(runs[0].count // self.parts, runs[0].stride)
        skipped, element = (
            unit.part * runs[0].count * runs[0].stride,
            stored_element(self.tile.words.left),
        )
        starts = [
            self.left_row(unit.scope, row + n).offset(skipped, element) for n in range(height)
        ]
        panel = unit.panel.offset(unit.part * (size(self._panel_words) // self.parts))
        return starts, panel, runs

    def left_row(self, scope: Scope, row: Value) -> Value:
        start = scope.nested({self.problem.row.name: row}).size(self.problem.left_start)
        return scope.frame.operand(self.problem.left).offset(
            start, stored_element(self.tile.words.left)
        )

    def emit(self, frame: Frame) -> None:
        function, outer = frame.function, Scope(frame)
        outer.hoist(self.problem.epilogue.value)
        # Sums wait here for the epilogue: those of one tile, or with parts those of a whole block.
        tiles = 1 if self.parts == 1 else _MOST_TILES
        sums = function.allocate(self.tile.type, tiles * self.tile.rows * self.tile.vectors)
        with function.loop(frame.end, frame.begin) as number:
            unit = self._unit(outer, number)
            self.prepare(unit)
            with function.loop(self.parts) if self.parts > 1 else nullcontext(0) as part:
                self._emit_part(replace(unit, part=part), sums)

    def _emit_part(self, unit: Unit, sums: Value) -> None:
        if self._streams:
            following = (unit.part + 1) * (unit.scope.size(self._panel_words) // self.parts)
            start, rows = unit.panel.offset(following), unit.stop_row - unit.first_row
            unit = replace(unit, prefetch=self.blocks.prefetcher(start, rows))

        def emit_tile(row: Value, height: Value) -> None:
            own = sums if self.parts == 1 else sums.offset((row - unit.first_row) * self.tile.width)
            self._prefetch(unit, row, height)
            self._emit_tile(unit, row, height, own)

        for_each_tile(unit.scope.function, self.tile, unit.first_row, unit.stop_row, emit_tile)

    def _unit(self, outer: Scope, number: Value) -> Unit:
        problem, tile, frame = self.problem, self.tile, outer.frame
        panels, blocks = outer.size(self._panels), outer.size(self.blocks.count)
        words = outer.size(self._panel_words)
        block, column = number // panels, number % panels * tile.width
        scope = outer.nested({problem.batch.name: block // blocks})
        first, stop = self.blocks.span(outer, block % blocks)
        right = frame.operand(problem.right)
        if not self._prepacked:
            stride = scope.size(problem.column_stride)
            source = right.offset(column * stride + scope.size(problem.right_start))
            runs = [Run(scope.size(run.count), scope.size(run.right)) for run in problem.sums]
            pack_panel(
                tile,
                frame.scratch,
                source,
                runs,
                stride,
                scope.size(problem.column.extent) - column,
            )
            return Unit(scope, block, first, stop, column, frame.scratch)
        panel = right.offset((block // blocks * panels + number % panels) * words)
        return Unit(scope, block, first, stop, column, panel)

    def _emit_tile(self, unit: Unit, row: Value, height: Value, spill: Value) -> None:
        problem, tile, function = self.problem, self.tile, unit.scope.function
        epilogue, column, heights = problem.epilogue, unit.first_column, self.blocks.tile_heights
        columns = unit.scope.size(problem.column.extent)

        def in_registers() -> None:
            for number, sums in enumerate(self._multiply(unit, row, heights[0])):
                scope = unit.scope.nested({problem.row.name: row + number})
                for vector, total in enumerate(sums):
                    epilogue.finish(
                        scope, problem.column, column + vector * tile.lanes, total, None
                    )

        def through_memory(possible: Sequence[int]) -> None:
            by_height(height, possible, lambda count: self.add_up(unit, row, count, spill))
            with function.when(unit.part >= self.parts - 1), function.loop(height) as number:
                scope = unit.scope.nested({problem.row.name: row + number})
                epilogue.finish_row(
                    scope, problem.column, column, spill.offset(number * tile.width), tile
                )

        others = heights[1:] if isinstance(columns, int) and columns % tile.width == 0 else heights
        if not self.finishes_in_registers():
            through_memory(heights)
        elif not others:
            in_registers()
        else:
            regular = height.equals(heights[0]) & (column + tile.width <= columns)
            function.either(regular, in_registers, lambda: through_memory(others))
