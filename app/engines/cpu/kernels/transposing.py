"""Loops that read along one axis and write along another, turning squares in registers."""

from app.compiler.dtypes import BOOL
from app.compiler.expressions import Load, Loop, counter, walk
from app.compiler.kernel import Kernel
from app.compiler.sizes import bounds, ceil_divide, product, stride_of
from app.engines.cpu.emit.frame import Frame
from app.engines.cpu.emit.scalars import stored_element
from app.engines.cpu.emit.scope import Scope
from app.engines.cpu.emit.values import Integer, Type, Value
from app.engines.cpu.emit.vectors import transposed, vector_loop, widest_loop
from app.engines.cpu.kernels.base import Generator, digits_of
from app.engines.cpu.kernels.loops import work_of
from app.engines.cpu.target import Target

_SIDE = 8
_BLOCK = 64
"""A unit covers this much of both axes, so that it uses whole cache lines of both."""


def crossed_loops(kernel: Kernel, target: Target) -> tuple[Loop, Loop] | None:
    """The loops that the reads and the writes run along, if those differ and both are long."""
    if kernel.independent < len(kernel.loops) or kernel.value.dtype == BOOL:
        return None
    long = [loop for loop in kernel.loops if bounds(loop.extent)[1] >= _SIDE]
    written = next((x for x in long if stride_of(kernel.target.sizes[0], x.name) == 1), None)
    read = widest_loop(long, [kernel.value], target)
    if read is None or written in (None, read) or read.name not in kernel.value.free:
        return None
    assert written is not None
    reads = [x for x in walk(kernel.value) if isinstance(x, Load) and written.name in x.free]
    scattered = any(stride_of(x.sizes[0], written.name) != 1 for x in reads)
    return (read, written) if scattered else None


class Transposing(Generator):
    def __init__(self, kernel: Kernel, read: Loop, written: Loop) -> None:
        self._kernel, self._read, self._written = kernel, read, written
        self._blocks = [
            counter(loop.name, ceil_divide(loop.extent, _BLOCK)) for loop in (read, written)
        ]
        self._outer = [
            *(loop for loop in kernel.loops if loop not in (read, written)),
            *self._blocks,
        ]
        self.units = product(loop.extent for loop in self._outer)
        self.flops = 2 * work_of(kernel)
        self.description = f"loops, read along {read.name} and written along {written.name}"

    def emit(self, frame: Frame) -> None:
        function, outer = frame.function, Scope(frame)
        with function.loop(frame.end, frame.begin) as unit:
            scope = outer.nested(digits_of(unit, self._outer, outer))
            scope.hoist(self._kernel.value)
            (first, rows), (left, columns) = (
                (
                    start := scope.index(block.variable) * _BLOCK,
                    (scope.size(loop.extent) - start).at_most(_BLOCK),
                )
                for block, loop in zip(self._blocks, (self._read, self._written), strict=True)
            )

            def band(row: Integer, _: int, mask: Value | None) -> None:
                with function.loop(columns, 0, _SIDE) as column:
                    sides = (rows - row).at_most(_SIDE), (columns - column).at_most(_SIDE)
                    self._square(scope, first + row, left + column, sides, mask)

            vector_loop(function, rows, (_SIDE, _SIDE), band)

    def _square(
        self,
        scope: Scope,
        row: Value,
        column: Value,
        sides: tuple[Value, Value],
        mask: Value | None,
    ) -> None:
        function, kernel = scope.function, self._kernel
        kind = Type(stored_element(kernel.value.dtype), _SIDE)
        square = function.allocate(kind, _SIDE)
        with function.loop(sides[1]) as n:
            lanes = scope.nested({self._written.name: column + n}).across(
                self._read, row, _SIDE, mask
            )
            square.offset(n, str(kind)).store(lanes.value(kernel.value).spread(_SIDE))
        places = [square.offset(n, str(kind)) for n in range(_SIDE)]
        turned = transposed([function.emit(kind, f"freeze {place.load(kind)}") for place in places])

        def store(columns: Value | None) -> None:
            for n, vector in enumerate(turned):
                with function.when(mask is None or sides[0] > n):
                    lanes = scope.nested({self._read.name: row + n}).across(
                        self._written, column, _SIDE, columns
                    )
                    lanes.store(kernel.target, vector)

        function.either(
            sides[1].equals(_SIDE),
            lambda: store(None),
            lambda: store(function.first_lanes(sides[1], _SIDE)),
        )
