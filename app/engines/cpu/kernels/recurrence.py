"""Recurrent layers. A unit takes a few sequences, in one direction, through all time steps."""

from collections.abc import Mapping

import numpy as np

from app.compiler.dtypes import FLOAT32, Array
from app.compiler.expressions import Expression, Load, Placeholder, reindex, rewrite
from app.compiler.kernel import Kernel, element
from app.compiler.primitives.base import known
from app.compiler.primitives.recurrence import Recurrence
from app.engines.cpu.emit.frame import Frame
from app.engines.cpu.emit.scope import Scope
from app.engines.cpu.emit.values import Type, Value
from app.engines.cpu.kernels.base import Generator
from app.engines.cpu.kernels.blocks import RowBlocks
from app.engines.cpu.kernels.panels import pack_constant
from app.engines.cpu.kernels.tiles import (
    Run,
    by_height,
    for_each_tile,
    multiply,
    store_sums,
    tile_of,
)
from app.engines.cpu.target import Target

_MOST_TILES = 8


class RecurrentLayer(Generator):
    """A panel holds one vector of each gate, so the cell follows each tile at once.

    The states live in the thread's scratch, twice: one copy is read while the other is written.
    """

    def __init__(self, kernel: Kernel, recurrence: Recurrence, target: Target) -> None:
        assert kernel.core is not None
        driven, self._weights, self._initial, vectors = kernel.core.operands
        state, self._time, self._direction, self._row, self._column = kernel.loops
        self._backward, states = recurrence.backward, len(recurrence.cell)
        self._gates, self._hidden, extras = known((*driven.shape[3:], vectors.shape[0]))
        self._tile = tile_of(self._gates, target)
        self._padded = -(-self._hidden // target.lanes) * target.lanes
        # Smaller blocks read the weights more often, so there is only one for each thread.
        self._blocks = RowBlocks(self._tile, self._row.extent, _MOST_TILES, 2 * len(self._backward))
        time, direction, row, column = (loop.variable for loop in kernel.loops[1:])
        self._products, self._states = (
            [Placeholder(FLOAT32, (), (), n) for n in range(count)]
            for count in (self._gates, states)
        )
        given: list[Expression] = [
            *(
                element(kernel, driven, (time, direction, row, gate, column))
                for gate in range(self._gates)
            ),
            *self._products,
            *self._states,
            *(element(kernel, vectors, (number, direction, column)) for number in range(extras)),
        ]
        self._cell = rewrite(
            Expression(FLOAT32, recurrence.cell, ()),
            lambda step: given[step.number] if isinstance(step, Placeholder) else step,
        ).arguments
        self._starts = [
            element(kernel, self._initial, (n, direction, row, column)) for n in range(states)
        ]
        self._targets = [reindex(kernel.target, {state.name: n}) for n in range(states)]
        self._state_floats = _MOST_TILES * self._tile.rows * self._padded
        self.units = len(self._backward) * self._blocks.count
        self.flops = (
            2
            * len(self._backward)
            * self._time.extent
            * (self._row.extent + 2)
            * self._gates
            * self._hidden**2
        )
        self.scratch = 4 * 2 * states * self._state_floats
        self.description = f"recurrence, {self._tile}"

    def pack(self, constants: Mapping[int, Array]) -> Mapping[int, Array]:
        by_gate = pack_constant(constants[self._weights.operand], self._tile.lanes)
        return {self._weights.operand: np.moveaxis(by_gate, 1, 3)}

    def emit(self, frame: Frame) -> None:
        function, outer = frame.function, Scope(frame)
        blocks, steps = outer.size(self._blocks.count), outer.size(self._time.extent)
        with function.loop(frame.end, frame.begin) as unit:
            direction = unit // blocks
            scope = outer.nested({self._direction.name: direction})
            first, stop = self._blocks.span(outer, unit % blocks)
            with (
                function.loop(stop, first) as row,
                function.loop(self._hidden, 0, self._tile.lanes) as column,
            ):
                lanes = self._lanes(scope, row, column)
                for number, start in enumerate(self._starts):
                    value = lanes.value(start).spread(self._tile.lanes)
                    self._state(frame, function.integer(0), number, row - first).offset(
                        column
                    ).store(value)
            backward = function.vector(Type("i1", len(self._backward)), self._backward).lane(
                direction
            )
            with function.loop(steps) as step:
                now = scope.nested({self._time.name: backward.select(steps - 1 - step, step)})
                self._step(now, direction, step & 1, first, stop)

    def _lanes(self, scope: Scope, row: Value, column: Value) -> Scope:
        lanes = self._tile.lanes
        mask = (
            scope.function.first_lanes(self._hidden - column, lanes)
            if self._hidden % lanes
            else None
        )
        return scope.nested({self._row.name: row}).across(self._column, column, lanes, mask)

    def _state(self, frame: Frame, copy: Value, number: int, row: Value) -> Value:
        return frame.scratch.offset((copy + 2 * number) * self._state_floats + row * self._padded)

    def _step(self, scope: Scope, direction: Value, old: Value, first: Value, stop: Value) -> None:
        frame, function, tile = scope.frame, scope.function, self._tile
        sums = function.allocate(tile.type, tile.rows * tile.vectors + 1)
        with function.loop(self._padded, 0, tile.lanes) as walked:
            # Back and forth, so that the weights that were used last are still in the cache.
            column = old.equals(0).select(walked, self._padded - tile.lanes - walked)
            start = (direction * self._padded + column) * (self._hidden * self._gates)
            panel = frame.operand(self._weights.operand).offset(start)

            def product(row: Value, height: int) -> None:
                rows = [self._state(frame, old, 0, row - first + n) for n in range(height)]
                store_sums(multiply(tile, rows, [panel], [Run(self._hidden, 1)]), sums, tile.width)

            def advance(row: Value, height: Value) -> None:
                by_height(height, self._blocks.tile_heights, lambda count: product(row, count))
                with function.loop(height) as n:
                    lanes, local = self._lanes(scope, row + n, column), row + n - first
                    for gate, place in enumerate(self._products):
                        lanes.supply(
                            [place], sums.offset(n * tile.width + gate * tile.lanes).load(tile.type)
                        )
                    for number, place in enumerate(self._states):
                        lanes.supply(
                            [place],
                            self._state(frame, old, number, local).offset(column).load(tile.type),
                        )
                    for number, (cell, target) in enumerate(
                        zip(self._cell, self._targets, strict=True)
                    ):
                        assert isinstance(target, Load)
                        self._state(frame, old ^ 1, number, local).offset(column).store(
                            lanes.value(cell)
                        )
                        lanes.store(target, lanes.value(cell))

            for_each_tile(function, tile, first, stop, advance)
