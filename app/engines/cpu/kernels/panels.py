"""Packs the right-hand matrix of a product into panels: at compile time, or while running."""

from collections.abc import Sequence

import numpy as np

from app.compiler.dtypes import Array
from app.engines.cpu.emit.values import Integer, Value
from app.engines.cpu.emit.vectors import transposed
from app.engines.cpu.kernels.tiles import Run, Tile


def pack_constant(matrices: Array, width: int, per_word: int = 1) -> Array:
    """From [..., depth, columns] to [..., panels, words, width, per_word], padded with zeros."""
    *batch, depth, columns = matrices.shape
    whole, rest = divmod(columns, width)
    words = matrices.reshape(*batch, depth // per_word, per_word, columns)
    packed = np.zeros(
        (*batch, whole + bool(rest), depth // per_word, width, per_word), matrices.dtype
    )
    full = words[..., : whole * width].reshape(*words.shape[:-1], whole, width)
    packed[..., :whole, :, :, :] = np.moveaxis(full, (-2, -3), (-4, -1))
    if rest:
        packed[..., whole, :, :rest, :] = words[..., whole * width :].swapaxes(-1, -2)
    return packed


def pack_panel(
    tile: Tile, panel: Value, source: Value, runs: Sequence[Run], stride: Integer, columns: Value
) -> None:
    """Fill a panel from a matrix with `columns` columns left, `stride` elements apart.

    What lies past the last column is some other element of the matrix, or zero.
    """
    function, (run, *inner) = panel.function, runs
    if inner:
        rows: Integer = 1
        for deeper in inner:
            rows = deeper.count * rows
        with function.loop(run.count) as index:
            part = panel.offset(index * rows * tile.width)
            pack_panel(tile, part, source.offset(index * run.stride), inner, stride, columns)
        return
    done: Integer = 0
    if _is_one(run.stride) and not _is_one(stride):
        done = run.count // tile.lanes * tile.lanes
        with function.loop(tile.width, 0, tile.lanes) as first:
            starts = [
                source.offset((first + n).at_most(columns - 1) * stride) for n in range(tile.lanes)
            ]
            with function.loop(done, 0, tile.lanes) as row:
                square = transposed([start.offset(row).load(tile.type) for start in starts])
                for number, vector in enumerate(square):
                    panel.offset((row + number) * tile.width + first).store(vector)

    def copy(masked: bool) -> None:
        with function.loop(run.count, done) as row:
            for first in range(0, tile.width, tile.lanes):
                lanes: Integer = (
                    first
                    if _is_one(stride)
                    else (function.lane_numbers(tile.lanes) + first) * stride
                )
                mask = function.first_lanes(columns - first, tile.lanes) if masked else None
                vector = source.offset(row * run.stride).offset(lanes).load(tile.type, mask)
                panel.offset(row * tile.width + first).store(vector)

    if not (isinstance(done, int) and isinstance(run.count, int) and done == run.count):
        function.either(columns >= tile.width, lambda: copy(False), lambda: copy(True))


def _is_one(number: Integer) -> bool:
    return isinstance(number, int) and number == 1
