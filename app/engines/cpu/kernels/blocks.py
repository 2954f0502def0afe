"""Cuts the rows of a product into blocks that stay in a core's cache while the panels pass."""

from dataclasses import dataclass
from functools import cached_property

from app.compiler.engine import THREADS
from app.compiler.sizes import Size, bounds, ceil_divide, maximum, minimum, terms
from app.engines.cpu.emit.scope import Scope
from app.engines.cpu.emit.values import Value
from app.engines.cpu.kernels.tiles import Prefetcher, Tile, heights_for

_TILES_FOR_A_THREAD = 8


@dataclass(frozen=True)
class RowBlocks:
    """All rows are cut into tiles of nearly equal height, and a block is a run of those tiles."""

    tile: Tile
    rows: Size
    most_tiles: Size
    units_per_block: Size

    @cached_property
    def _tiles(self) -> Size:
        return ceil_divide(self.rows, self.tile.rows)

    @cached_property
    def _fewest(self) -> Size:
        return ceil_divide(self._tiles, self.most_tiles)

    @cached_property
    def count(self) -> Size:
        """A multiple of what gives each thread two units, as far as there are tiles.

        With tiles enough, each thread gets rows of its own, which are likely to be in its cache.
        """
        owners = minimum(THREADS, self._tiles // _TILES_FOR_A_THREAD)
        group = maximum(ceil_divide(2 * THREADS, self.units_per_block), owners)
        return minimum(ceil_divide(self._fewest, group) * group, self._tiles)

    @property
    def most_rows(self) -> Size:
        return minimum(self.most_tiles, self._tiles) * self.tile.rows

    @cached_property
    def tile_heights(self) -> list[int]:
        """Those that can occur, tallest first."""
        tallest, (fewest, _) = self.tile.rows, bounds(self.rows)
        if isinstance(self.rows, int):
            return heights_for(self.tile, [self.rows])
        if all(scale % tallest == 0 for _, scale in terms(self.rows)):
            return [tallest]
        lowest = min(n // -(-n // tallest) for n in range(max(fewest, 1), max(fewest, 1) + tallest))
        return list(range(tallest, min(lowest, tallest - 1) - 1, -1))

    def span(self, scope: Scope, block: Value) -> tuple[Value, Value]:
        """The first row of a block, and that of the next."""
        rows, tiles, count = map(scope.size, (self.rows, self._tiles, self.count))
        least, taller = rows // tiles, rows % tiles
        first, stop = ((block + n) * tiles // count for n in (0, 1))
        return first * least + first.at_most(taller), stop * least + stop.at_most(taller)

    def prefetcher(self, start: Value, rows: Value) -> Prefetcher:
        """For a block of `rows` rows."""
        tiles = -(-bounds(self.rows)[0] // self.tile.rows)
        fewest = min(tiles, bounds(self.most_tiles)[0], _TILES_FOR_A_THREAD)
        actual = (rows + (self.tile.rows - 1)) // self.tile.rows
        return Prefetcher.spread(self.tile, start, actual, fewest)

    def __str__(self) -> str:
        return f"blocks of up to {self.most_tiles} tiles"
