"""3 x 3 convolutions by Winograd's method, which needs 2.25 to 4 times fewer multiplications.

The output is cut into square patches. A thread transforms the input of a block of patches once;
each of its units then multiplies that by one panel of transformed filters and transforms back.
Every output of a patch carries rounding error from all of its input, so `winograd_guard` checks
each one, and `winograd_fallback` recomputes those that fail.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from app.compiler.dtypes import Array
from app.compiler.expressions import counter
from app.compiler.kernel import Kernel, start_of
from app.compiler.primitives.windows import Convolution
from app.compiler.sizes import Size, ceil_divide, unravel
from app.engines.cpu.emit.frame import Frame
from app.engines.cpu.emit.scope import Scope
from app.engines.cpu.emit.values import POINTER, Integer, Value
from app.engines.cpu.emit.vectors import vector_loop
from app.engines.cpu.kernels.base import Epilogue, Generator, once_per
from app.engines.cpu.kernels.blocks import RowBlocks
from app.engines.cpu.kernels.panels import pack_constant
from app.engines.cpu.kernels.tiles import (
    Run,
    by_height,
    choose_tile,
    for_each_tile,
    multiply_into,
    store_sums,
    unroll_for,
)
from app.engines.cpu.kernels.transforms import Transform
from app.engines.cpu.kernels.winograd_guard import STATISTICS_WORDS, WinogradGuard
from app.engines.cpu.kernels.winograd_outputs import PatchOutputs
from app.engines.cpu.kernels.winograd_scaling import balance_weights, select_counted_channels
from app.engines.cpu.target import Target

_LINE = 16
"""Floats between the matrices of a block, so that they do not compete for the same cache sets."""
_LEAST_PREFETCH_DISTANCE = 2048
_CYCLES_PER_WEIGHT = 0.8
"""For each core, when weights come from memory."""


def cheapest_patch(
    images: int, sides: tuple[int, int], depth: int, filters: int, target: Target
) -> int:
    """The side of the output patches that takes the fewest cycles; 1 stands for plain sums."""

    def cycles(side: int) -> float:
        patches = images * math.prod(-(-length // side) for length in sides)
        products = (side + 2) ** 2 * depth * filters
        transforms = (
            0 if side == 1 else (side + 2) ** 2 * (depth + filters) * (2 + side / 2) / target.lanes
        )
        computing = patches * (products / (2 * target.lanes) + transforms)
        return math.hypot(computing, products * _CYCLES_PER_WEIGHT)

    return min((1, 2, 4), key=cycles)


@dataclass(frozen=True)
class _Scratch:
    inputs: Value
    """[position in the patch, patch, channel]"""
    products: Value
    """For each position: [patch, column of the panel], then each patch's squared block sums."""
    pixels: Value
    """For each patch: the address of each input pixel."""
    statistics: Value
    """For each patch: what the guard has measured of its input."""


class WinogradConvolution(Generator):
    def __init__(self, kernel: Kernel, side: int, target: Target) -> None:
        assert kernel.core and isinstance(kernel.core.primitive, Convolution)
        self._x, self._weights = kernel.core.operands
        self._before, self._transform = kernel.core.primitive.geometry.before, Transform(side)
        self._image, self._filter, *self._sides = kernel.loops
        self._epilogue, self._positions = Epilogue(kernel, {}), self._transform.size**2
        self._direct_weights, self._channel_vectors, self._guard_table = (
            len(kernel.operands) + n for n in range(3)
        )
        filters, depth = self._weights.shape[:2]
        assert isinstance(filters, int) and isinstance(depth, int)
        self._tile = tile = choose_tile(filters, target)
        self._depth, self._panels = depth, -(-filters // tile.width)
        self._row = -(-depth // tile.lanes) * tile.lanes
        self._guard = WinogradGuard(self._transform, tile, depth)
        grid = (self._image.extent, *(ceil_divide(loop.extent, side) for loop in self._sides))
        self._patch = counter("patch", math.prod(grid))
        image, *corner = unravel(self._patch.variable, grid)
        self._corner: tuple[Size, ...] = (image, *(side * index for index in corner))
        fitting = target.cache_bytes // 4 // (4 * self._positions * self._row)
        most = min(max(fitting // tile.rows, 3), 8) * tile.rows
        self._blocks = RowBlocks(tile, self._patch.extent, most // tile.rows, self._panels)
        self._input_stride, self._product_stride = (
            most * n + _LINE for n in (self._row, tile.width + tile.lanes)
        )
        self._squares_offset = most * tile.width
        self._pixel_offset = self._positions * (self._input_stride + self._product_stride)
        self._statistics_offset = self._pixel_offset + 2 * most * self._positions
        self.units = self._blocks.count * self._panels
        self.flops = 2 * self._positions * self._patch.extent * depth * filters
        self.scratch = 4 * (self._statistics_offset + most * STATISTICS_WORDS)
        self.description = f"Winograd F({side}, 3), {tile}, {self._blocks}"

    def pack(self, constants: Mapping[int, Array]) -> Mapping[int, Array]:
        width = self._tile.width
        weights = np.ascontiguousarray(constants[self._weights.operand].transpose(0, 2, 3, 1))
        weights = np.pad(weights, [(0, -len(weights) % width), *[(0, 0)] * 3])
        balanced, filter_scales, channel_scales = balance_weights(weights)
        taps = np.ascontiguousarray(balanced.transpose(1, 2, 3, 0)).reshape(9, -1)
        matrix = self._transform.filter_matrix()
        transformed = (np.kron(matrix, matrix) @ taps).astype(np.float32)
        counted = select_counted_channels(balanced)
        channel_vectors = np.zeros((3, self._row), np.float32)
        channel_vectors[1:, : self._depth] = channel_scales, channel_scales * counted
        return {
            self._weights.operand: pack_constant(transformed.reshape(-1, len(weights)), width),
            self._direct_weights: weights,
            self._channel_vectors: channel_vectors,
            self._guard_table: self._guard.pack_table(
                balanced[..., counted],
                transformed.reshape(self._positions, self._depth, -1),
                filter_scales,
            ),
        }

    def _get_channel_vectors(self, frame: Frame) -> list[Value]:
        """Return the addresses of: zeros, the channel scales, and those of the counted channels."""
        return [frame.operand(self._channel_vectors).offset(n * self._row) for n in range(3)]

    def emit(self, frame: Frame) -> None:
        function, scope, tile = frame.function, Scope(frame), self._tile
        product_offset = self._positions * self._input_stride
        starts = (0, product_offset, self._pixel_offset, self._statistics_offset)
        scratch = _Scratch(*map(frame.scratch.offset, starts))
        scope.hoist(self._epilogue.value)
        with function.loop(frame.end, frame.begin) as unit:
            block, panel = unit // self._panels, unit % self._panels
            first, stop = self._blocks.span(scope, block)
            count = stop - first

            def transform_inputs() -> None:
                with function.loop(count) as n:
                    self._transform_input(scope.nested({self._patch.name: first + n}), scratch, n)

            once_per(frame, block, transform_inputs)
            weights = frame.operand(self._direct_weights).offset(
                panel * (tile.width * 9 * self._depth)
            )
            table = frame.operand(self._guard_table).offset(panel * self._guard.table_words)
            self._multiply(frame, scratch, panel, count)
            with function.loop(count) as n:
                outputs = PatchOutputs(self._guard, self._pixels(scratch, n), weights, table)
                outputs.compute(
                    scratch.products.offset(n * tile.width),
                    scratch.products.offset(n * tile.lanes + self._squares_offset),
                    self._product_stride,
                    self._get_statistics(scratch, n),
                )
                self._finish(
                    scope.nested({self._patch.name: first + n}), panel * tile.width, outputs
                )

    def _pixels(self, scratch: _Scratch, patch: Value) -> Value:
        return scratch.pixels.offset(patch * self._positions, "ptr")

    def _get_statistics(self, scratch: _Scratch, patch: Value) -> Value:
        return scratch.statistics.offset(patch * STATISTICS_WORDS)

    def _transform_input(self, scope: Scope, scratch: _Scratch, patch: Value) -> None:
        function, size, kind = scope.function, self._transform.size, self._tile.type
        pixels = self._pixels(scratch, patch)
        zeros, channel_scales, counted_scales = self._get_channel_vectors(scope.frame)
        tap_ranges = self._list_pixels(scope, pixels, zeros)
        energies = self._guard.allocate_energies(function)
        halfway = function.allocate(kind, self._positions)

        def transform(channel: Integer, _: int, mask: Value | None) -> None:
            scales = channel_scales.offset(channel).load(kind)
            with function.loop(size) as row:
                addresses = (
                    pixels.offset(row * size + n, "ptr").load(POINTER) for n in range(size)
                )
                values = self._transform.apply_to_input(
                    [a.offset(channel).load(kind, mask) * scales for a in addresses]
                )
                store_sums(
                    [[value] for value in values],
                    halfway.offset(row * kind.lanes),
                    size * kind.lanes,
                )
            start = scratch.inputs.offset(patch * self._row + channel)
            with function.loop(size) as column:
                values = [
                    halfway.offset((column * size + n) * kind.lanes).load(kind) for n in range(size)
                ]
                results = self._transform.apply_to_input(values)
                store_sums(
                    [[value] for value in results],
                    start.offset(column * self._input_stride),
                    size * self._input_stride,
                )
                self._guard.accumulate_energies(energies, column, results)

        vector_loop(function, self._depth, (kind.lanes, kind.lanes), transform)
        statistics = self._get_statistics(scratch, patch)
        self._guard.store_statistics(
            pixels, zeros, counted_scales, energies, tap_ranges, statistics
        )

    def _list_pixels(self, scope: Scope, pixels: Value, zeros: Value) -> Value:
        """Store the address of each pixel of a patch's input, or `zeros` for padding.

        Return the taps that each output has inside the image, as the guard indexes them.
        """
        function, size, x = scope.function, self._transform.size, self._x
        top, left = (
            corner - before for corner, before in zip(self._corner[1:], self._before, strict=True)
        )
        start = scope.frame.operand(x.operand).offset(
            scope.size(start_of(x, (self._corner[0], 0, top, left)))
        )
        height, width, down, across = map(scope.size, (*x.shape[2:], *x.strides[2:]))
        columns = [(scope.index(left) + n).within(width) for n in range(size)]
        with function.loop(size) as row:
            for n, column in enumerate(columns):
                inside = (scope.index(top) + row).within(height) & column
                address = inside.select(start.offset(row * down + n * across), zeros)
                pixels.offset(row * size + n, "ptr").store(address)
        return self._guard.select_tap_ranges((scope.index(top), scope.index(left)), (height, width))

    def _multiply(self, frame: Frame, scratch: _Scratch, panel: Value, count: Value) -> None:
        function, tile, heights = frame.function, self._tile, self._blocks.tile_heights
        words = self._depth * tile.width
        with function.loop(self._positions) as position:
            weights = frame.operand(self._weights.operand).offset(
                (panel * self._positions + position) * words
            )
            ahead = weights.offset(max(words, _LEAST_PREFETCH_DISTANCE))
            prefetch = self._blocks.prefetcher(ahead, count)
            inputs = scratch.inputs.offset(position * self._input_stride)
            products = scratch.products.offset(position * self._product_stride)

            def product(row: Value, height: int) -> None:
                rows = [inputs.offset(row * self._row).offset(n * self._row) for n in range(height)]
                multiply_into(
                    products.offset(row * tile.width),
                    tile,
                    rows,
                    weights,
                    [Run(self._depth, 1)],
                    self._guard.channels_per_block,
                    prefetch,
                    unroll_for(height, heights),
                    squares=products.offset(row * tile.lanes + self._squares_offset),
                )

            for_each_tile(
                function,
                tile,
                0,
                count,
                lambda row, height: by_height(height, heights, lambda h: product(row, h)),
            )

    def _finish(self, scope: Scope, column: Value, outputs: PatchOutputs) -> None:
        function, tile, side = scope.function, self._tile, self._transform.outputs
        image, top, left = map(scope.index, self._corner)
        down, across = self._sides
        rows, columns = (
            (scope.size(loop.extent) - at).at_most(side)
            for loop, at in ((down, top), (across, left))
        )
        with function.loop(rows) as row, function.loop(columns) as n:
            pixel = scope.nested(
                {self._image.name: image, down.name: top + row, across.name: left + n}
            )
            self._epilogue.finish_row(
                pixel, self._filter, column, outputs.finish_pixel(row, n), tile
            )
