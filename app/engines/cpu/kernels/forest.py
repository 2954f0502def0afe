"""Tree ensembles. A row walks down several trees at once, without a branch, to hide its loads."""

from collections.abc import Mapping

import numpy as np

from app.compiler.dtypes import Array
from app.compiler.kernel import Kernel, start_of
from app.compiler.primitives.base import known
from app.compiler.primitives.forest import Forest
from app.compiler.sizes import ceil_divide
from app.engines.cpu.emit.frame import Frame
from app.engines.cpu.emit.function import Variable
from app.engines.cpu.emit.scope import Scope
from app.engines.cpu.emit.values import F32, I32, Type, Value
from app.engines.cpu.emit.vectors import vector_loop
from app.engines.cpu.kernels.base import Epilogue, Generator

_TREES_AT_ONCE, _ROWS_PER_UNIT = 8, 64
_LANES = 4
_FLOPS_PER_STEP = 150
"""What a product gets done in the time of one step down a tree."""
_WORDS, _FEATURE, _THRESHOLD, _CHILD = 3, 0, 1, 2
"""Of a packed node."""


class ForestWalk(Generator):
    """A unit is a block of rows, all of which pass through a few trees before the next few."""

    def __init__(self, kernel: Kernel, forest: Forest) -> None:
        assert kernel.core
        self._forest, self._epilogue = forest, Epilogue(kernel, {})
        self._x, *tables, self._values = kernel.core.operands
        self._tables = [table.operand for table in tables]
        self._row, self._column = kernel.loops
        (self._columns,) = known([self._column.extent])
        self._width = -(-self._columns // _LANES) * _LANES
        self.units = ceil_divide(self._row.extent, _ROWS_PER_UNIT)
        self.flops = self._row.extent * (forest.trees * (forest.depth + 1) * _FLOPS_PER_STEP)
        self.scratch = 4 * _ROWS_PER_UNIT * self._width
        self.description = f"blocks of {_ROWS_PER_UNIT} rows, {_TREES_AT_ONCE} trees at once"

    def pack(self, constants: Mapping[int, Array]) -> Mapping[int, Array]:
        features, thresholds, children = (constants[number] for number in self._tables)
        nodes = np.stack([features, thresholds.view(np.int32), children], 1).astype(np.int32)
        values = np.pad(constants[self._values.operand], [(0, 0), (0, self._width - self._columns)])
        unused = dict.fromkeys(self._tables[1:], np.zeros(1, np.uint8))
        return {self._tables[0]: nodes, self._values.operand: values, **unused}

    def emit(self, frame: Frame) -> None:
        function, outer, kind = frame.function, Scope(frame), Type("float", _LANES)
        whole = self._forest.trees // _TREES_AT_ONCE * _TREES_AT_ONCE
        outer.hoist(self._epilogue.value)
        with function.loop(frame.end, frame.begin) as unit:
            first = unit * _ROWS_PER_UNIT
            count = (outer.size(self._row.extent) - first).at_most(_ROWS_PER_UNIT)

            def row(number: Value) -> tuple[Scope, Value]:
                scope = outer.nested({self._row.name: first + number})
                return scope, frame.scratch.offset(number * self._width)

            with function.loop(count * self._width, 0, _LANES) as at:
                frame.scratch.offset(at).store(function.constant(kind, 0))
            with function.loop(whole, 0, _TREES_AT_ONCE) as tree, function.loop(count) as n:
                self._add_trees(*row(n), [tree + k for k in range(_TREES_AT_ONCE)])
            with function.loop(count) as n:
                scope, sums = row(n)
                if rest := range(whole, self._forest.trees):
                    self._add_trees(scope, sums, list(map(function.integer, rest)))
                vector_loop(
                    function,
                    self._columns,
                    (_LANES, _LANES),
                    lambda at, _, mask: self._epilogue.finish(
                        scope, self._column, at, sums.offset(at).load(kind), mask
                    ),
                )

    def _add_trees(self, scope: Scope, sums: Value, roots: list[Value]) -> None:
        function, frame, kind = scope.function, scope.frame, Type("float", _LANES)
        start = scope.size(start_of(self._x, (self._row.variable, 0)))
        x, nodes = frame.operand(self._x.operand).offset(start), frame.operand(self._tables[0])
        places = list(map(Variable, roots))
        # Children come after their parents, so the sum of the places grows until all are leaves.
        progress, steps = Variable(function.integer(-1)), Variable(function.integer(0))
        with function.repeat() as leave_if:
            for place in places:
                node = nodes.offset(place.value * _WORDS)
                feature, child = (
                    node.offset(word).load(I32).convert("zext", "i64")
                    for word in (_FEATURE, _CHILD)
                )
                above = x.offset(feature).load(F32) > node.offset(_THRESHOLD).load(F32)
                place.value = child + above.convert("zext", "i64")
            total = sum((place.value for place in places), function.integer(0))
            steps.value += 1
            leave_if(total.equals(progress.value) | (steps.value >= self._forest.depth))
            progress.value = total
        values = frame.operand(self._values.operand)
        with function.loop(self._width, 0, _LANES) as at:
            leaves = (values.offset(place.value * self._width + at).load(kind) for place in places)
            sums.offset(at).store(sum(leaves, sums.offset(at).load(kind)))
