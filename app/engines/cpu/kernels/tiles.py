"""The register tile that every product is made of: a few rows of scalars times a panel of vectors.

A panel holds `width` columns of the right-hand matrix, one row of words after another.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from app.compiler.sizes import Size
from app.engines.cpu.emit.function import Function, Variable
from app.engines.cpu.emit.scalars import stored_element
from app.engines.cpu.emit.values import Integer, Type, Value
from app.engines.cpu.kernels.words import FLOATS, Words
from app.engines.cpu.target import Target

STEPS_PER_PASS = 4
"""Rows of the panel that one pass of the innermost loop takes."""

_MOST_ROWS = 8
"""Each row needs a general register for its address."""
_SUMS_IN_FLIGHT = 8
"""Two multiply-adds start per cycle, and each takes four."""
_LINE_WORDS = 16

Sums = list[list[Value]]
"""A vector for each row and group of columns."""


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    target: Target
    words: Words = FLOATS

    @property
    def lanes(self) -> int:
        return self.target.lanes

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def type(self) -> Type:
        return Type(stored_element(self.words.result), self.lanes)

    def __str__(self) -> str:
        return f"{self.rows} x {self.width} tiles of {self.words}"


def tile_of(vectors: int, target: Target, words: Words = FLOATS) -> Tile:
    """With as many rows as the registers hold."""
    free = target.registers - vectors - 1 - (words != FLOATS)
    # For Arm, LLVM loads the scalars of all rows at once.
    return Tile(min(free // (vectors + (not target.is_x86)), _MOST_ROWS), vectors, target, words)


def choose_tile(columns: Size, target: Target, words: Words = FLOATS) -> Tile:
    """The tile that wastes least on loads and on columns past the end. Wider wins a tie."""

    def cycles(candidate: Tile) -> float:
        sums, loads = candidate.rows * candidate.vectors, candidate.rows + candidate.vectors
        padding = -columns % candidate.width / columns if isinstance(columns, int) else 0
        each = max(sums, loads * 1.2, _SUMS_IN_FLIGHT + 2) / sums + 0.02 * (candidate.rows < 6)
        return each * (1 + padding)

    widths = range(4 if target.registers > 16 else 3, 0, -1)
    return min((tile_of(vectors, target, words) for vectors in widths), key=cycles)


def flat_tile(rows: int, columns: int, target: Target, words: Words) -> Tile:
    """For so few rows that only a wider panel keeps enough sums in flight."""
    vectors = -(-columns // target.lanes)
    panels = -(-vectors // max(_SUMS_IN_FLIGHT // rows, 1))
    return Tile(rows, -(-vectors // panels), target, words)


@dataclass(frozen=True)
class Run:
    """One loop of a sum: `count` steps, each `stride` elements further along the rows."""

    count: Integer
    stride: Integer
    indices: Value | None = None
    """For a sum of one loop with stride 1: the address of the 16-bit index of each step."""


class Prefetcher:
    """Asks for the next panel: `requests` times in each pass of a sum, `stride` words apart."""

    def __init__(self, start: Value, requests: int, stride: Integer) -> None:
        self.next, self.requests, self.stride = Variable(start), requests, stride

    @classmethod
    def spread(cls, tile: Tile, start: Value, tiles: Value, fewest: int) -> Self:
        """Evenly over the tiles that work on this panel, of which `fewest` is a likely minimum."""
        lines = max(STEPS_PER_PASS * tile.width // _LINE_WORDS, 1)
        requests = -(-lines // max(fewest, 2))
        share = (lines * _LINE_WORDS // requests + tiles - 1) // tiles
        return cls(start, requests, share.at_most(_LINE_WORDS))

    def step(self) -> None:
        for _ in range(self.requests):
            self.next.value.prefetch()
            self.next.value = self.next.value.offset(self.stride)

    def skip(self, passes: int) -> None:
        """Move past what a subroutine has asked for."""
        self.next.value = self.next.value.offset(self.stride * (passes * self.requests))


def multiply(
    tile: Tile,
    rows: Sequence[Value],
    panels: Sequence[Value],
    runs: Sequence[Run],
    prefetch: Prefetcher | None = None,
    unroll: int = STEPS_PER_PASS,
) -> Sums:
    """The products of the rows at these addresses with each of the panels."""
    function, element = rows[0].function, stored_element(tile.words.left)
    zero = function.constant(tile.type, 0)
    sums = [[Variable(zero) for _ in range(len(panels) * tile.vectors)] for _ in rows]
    accumulate = tile.words.accumulate if runs[-1].indices is None else accumulate_in_place
    walked = Variable(function.integer(0))

    def steps(count: int, offset: Integer) -> None:
        done = walked.value
        starts = [row.offset(offset, element) for row in rows]
        right = [panel.offset(done) for panel in panels]
        totals = [[total.value for total in row] for row in sums]
        for step in range(count):
            if runs[-1].indices is None:
                position: Integer = step
            else:
                index = runs[-1].indices.offset(offset + step, "i16").load(Type("i16"))
                position, starts, right = index.convert("zext", "i64"), list(rows), list(panels)
            columns = [
                panel.offset(position * tile.width + vector * tile.lanes).load(tile.type)
                for panel in right
                for vector in range(tile.vectors)
            ]
            for start, row in zip(starts, totals, strict=True):
                word = start.offset(position * runs[-1].stride, element).load(
                    Type(tile.type.element)
                )
                left = word.spread(tile.lanes)
                pairs = zip(row, columns, strict=True)
                row[:] = [accumulate(tile.target, t, left, c) for t, c in pairs]
        for variables, row in zip(sums, totals, strict=True):
            for variable, total in zip(variables, row, strict=True):
                variable.value = total
        walked.value = done + count * tile.width
        if prefetch and count == STEPS_PER_PASS:
            prefetch.step()

    def nest(remaining: Sequence[Run], offset: Integer) -> None:
        run = remaining[0]
        if len(remaining) > 1:
            with function.loop(run.count) as index:
                nest(remaining[1:], index * run.stride + offset)
            return
        whole = run.count // unroll * unroll
        if not isinstance(whole, int) or whole:
            with function.loop(whole, 0, unroll) as index:
                steps(unroll, index * run.stride + offset)
        if isinstance(run.count, int):
            if run.count % unroll:
                steps(run.count % unroll, whole * run.stride + offset)
        elif unroll > 1:
            with function.loop(run.count, whole) as index:
                steps(1, index * run.stride + offset)

    nest(runs, 0)
    return [[total.value for total in row] for row in sums]


def accumulate_in_place(target: Target, total: Value, left: Value, right: Value) -> Value:
    """Left alone, LLVM lets a sum move into a factor's register, and then runs out of registers."""
    lanes = total.type.lanes
    if not ((lanes == 8 and target.has("fma")) or (lanes == 16 and target.has("avx512f"))):
        return left.multiply_add(right, total)
    instruction = 'asm sideeffect "vfmadd231ps $2, $1, $0", "=v,v,v,0"'
    return total.function.emit(
        total.type, f"call {total.type} {instruction}({left}, {right}, {total})"
    )


def multiply_into(
    destination: Value,
    tile: Tile,
    rows: Sequence[Value],
    panel: Value,
    runs: Sequence[Run],
    max_block_steps: int,
    prefetch: Prefetcher | None = None,
    unroll: int = STEPS_PER_PASS,
    part: Integer = 0,
    squares: Value | None = None,
) -> None:
    """Like `multiply` followed by `store_part`, in blocks that each start from zero.

    The rounding error of a sum grows with the length of its longest chain of additions. Blocks have
    at most `max_block_steps` steps, if the counts of `runs` are known at compile time.
    `squares` receives a vector for each row: the squares of its block sums, added up over the
    blocks and over the vectors of the row.
    """
    function, (run, *inner) = panel.function, runs
    counts = [loop.count for loop in runs if isinstance(loop.count, int)]
    if len(counts) < len(runs) or math.prod(counts) <= max_block_steps:
        _store_block(
            multiply(tile, rows, [panel], runs, prefetch, unroll), destination, squares, tile, part
        )
        return
    count, inner_steps = counts[0], math.prod(counts[1:])
    block_count = -(-count // max(max_block_steps // inner_steps, 1))
    length = -(-count // block_count)
    length += 0 if inner else -length % STEPS_PER_PASS
    with function.loop(count, 0, length) as start:
        rows = [row.offset(start * run.stride, stored_element(tile.words.left)) for row in rows]
        panel, part = panel.offset(start * (inner_steps * tile.width)), start + part
        if inner_steps > max_block_steps:
            multiply_into(
                destination,
                tile,
                rows,
                panel,
                inner,
                max_block_steps,
                prefetch,
                unroll,
                part,
                squares,
            )
        else:
            block = Run((count - start).at_most(length) if count % length else length, run.stride)
            sums = multiply(tile, rows, [panel], [block, *inner], prefetch, unroll)
            _store_block(sums, destination, squares, tile, part)


def _store_block(
    sums: Sums, destination: Value, squares: Value | None, tile: Tile, part: Integer
) -> None:
    if squares is None:
        store_part(sums, destination, tile, part)
        return

    def store(is_first: bool) -> None:
        for index, row in enumerate(sums):
            address = squares.offset(index * tile.lanes)
            total = (
                row[0] * row[0]
                if is_first
                else row[0].multiply_add(row[0], address.load(tile.type))
            )
            for value in row[1:]:
                total = value.multiply_add(value, total)
            address.store(total)
            store_part([row], destination.offset(index * tile.width), tile, int(not is_first))

    destination.function.either(part > 0, lambda: store(False), lambda: store(True))


def store_sums(sums: Sums, start: Value, stride: Integer) -> None:
    for number, row in enumerate(sums):
        for vector, total in enumerate(row):
            start.offset(number * stride + vector * total.type.lanes).store(total)


def store_part(sums: Sums, start: Value, tile: Tile, part: Integer) -> None:
    """Store the sums of a panel's first part, or add those of a later one."""

    def add() -> None:
        for n, row in enumerate(sums):
            for v, total in enumerate(row):
                place = start.offset(n * tile.width + v * tile.lanes)
                place.store(total + place.load(tile.type))

    start.function.either(part > 0, add, lambda: store_sums(sums, start, tile.width))


def heights_for(tile: Tile, counts: Sequence[int] | None) -> list[int]:
    """The heights of the tiles that cover these numbers of rows, or any number, tallest first."""
    found = set() if counts else set(range(1, tile.rows + 1))
    for count in filter(None, counts or ()):
        tiles = -(-count // tile.rows)
        found |= {count // tiles, -(-count // tiles)}
    return sorted(found, reverse=True)


def for_each_tile(
    function: Function,
    tile: Tile,
    first: Integer,
    stop: Value,
    body: Callable[[Value, Value], None],
) -> None:
    """Call `body(row, height)` for the tiles that cover some rows.

    They are all about as high, since a very low one would wait on its own additions.
    """
    count, row = stop - first, Variable(function.integer(first))
    tiles = (count + (tile.rows - 1)) // tile.rows
    least, taller = count // tiles, count % tiles
    with function.loop(tiles) as number:
        height = least + (number < taller).convert("zext", "i64")
        body(row.value, height)
        row.value += height


def by_height(height: Value, heights: Sequence[int], body: Callable[[int], None]) -> None:
    """Run the code for the one of `heights` that `height` is."""
    first, *others = heights
    height.function.either(
        height.equals(first) if others else True,
        lambda: body(first),
        lambda: by_height(height, others, body),
    )


def unroll_for(height: int, heights: Sequence[int]) -> int:
    """Code for every height takes long to compile, and low tiles occur only in small products."""
    return STEPS_PER_PASS if height >= heights[0] - 1 or len(heights) <= 3 else 1
