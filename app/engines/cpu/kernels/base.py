"""What every kernel generator provides, and the parts that several of them share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence

from app.compiler.dtypes import Array
from app.compiler.expressions import Expression, Load, Loop, Placeholder, counter, reindex, walk
from app.compiler.kernel import Kernel
from app.compiler.sizes import Size, product, stride_of, unravel
from app.engines.cpu.emit.frame import Frame
from app.engines.cpu.emit.scope import Scope
from app.engines.cpu.emit.values import Integer, Type, Value
from app.engines.cpu.emit.vectors import vector_loop
from app.engines.cpu.kernels.tiles import Tile


class Generator(ABC):
    """The schedule of one kernel. Equal kernels with equal descriptions share their code."""

    description: str
    units: Size
    flops: Size
    scratch: Size = 0

    def pack(self, constants: Mapping[int, Array]) -> Mapping[int, Array]:
        """Constant operands in the form that the code reads."""
        return {}

    @abstractmethod
    def emit(self, frame: Frame) -> None: ...


def flattened(name: str, loops: Sequence[Loop]) -> tuple[Loop, dict[str, Size]]:
    """One loop that runs through all of `loops`, and their variables in terms of it."""
    whole = counter(name, product(loop.extent for loop in loops))
    digits = unravel(whole.variable, tuple(loop.extent for loop in loops))
    return whole, {loop.name: digit for loop, digit in zip(loops, digits, strict=True)}


def digits_of(number: Value, loops: Sequence[Loop], scope: Scope) -> dict[str, Value]:
    """The variables of nested loops at their step `number`."""
    digits = []
    for loop in reversed(loops):
        extent = scope.size(loop.extent)
        digits.append(number if loop is loops[0] else number % extent)
        number //= extent
    return {loop.name: digit for loop, digit in zip(loops, reversed(digits), strict=True)}


def once_per(frame: Frame, key: Value, prepare: Callable[[], None]) -> None:
    """Fill the thread's scratch, unless this task has just filled it for the same key."""
    with frame.function.when(frame.memo.load(key.type).differs(key)):
        frame.memo.store(key)
        prepare()


class Epilogue:
    """What a kernel does with each element of its core's result."""

    def __init__(self, kernel: Kernel, variables: Mapping[str, Size]) -> None:
        both = reindex(Expression(kernel.value.dtype, (kernel.target, kernel.value), ()), variables)
        target, self.value = both.arguments
        assert isinstance(target, Load)
        self._target = target
        self._results = placeholders(self.value)

    def prefetch(self, scope: Scope, row: Loop, column: Loop, at: Value, count: int) -> None:
        """Ask for what `count` columns of one row will read and write, unless all rows share it."""
        inner = scope.nested({column.name: at})
        for step in walk(self._target, self.value):
            streams = isinstance(step, Load) and row.name in step.free and not step.arguments
            if streams and stride_of(step.sizes[0], column.name) == 1:
                assert isinstance(step, Load)
                inner.prefetch(step, count)

    def finish(
        self, scope: Scope, column: Loop, at: Integer, result: Value, mask: Value | None
    ) -> None:
        """Compute and store the lanes of `result`, which are the columns from `at` on."""
        if column.extent == 1:
            inner = scope.nested({column.name: 0}).supply(self._results, result.lane(0))
        else:
            inner = scope.across(column, at, result.type.lanes, mask).supply(self._results, result)
        inner.store(self._target, inner.value(self.value))

    def finish_row(self, scope: Scope, column: Loop, at: Value, results: Value, tile: Tile) -> None:
        """Like `finish`, for one row of a tile in memory. Columns past the end are left out."""
        function, columns = scope.function, scope.size(column.extent)
        scope.hoist(self.value)

        def whole() -> None:
            # As one wide vector, so that the steps of its registers interleave.
            self.finish(scope, column, at, results.load(Type(tile.type.element, tile.width)), None)

        def part() -> None:
            vector_loop(
                function,
                columns % tile.width,
                (tile.lanes, tile.lanes),
                lambda lane, _, mask: self.finish(
                    scope, column, at + lane, results.offset(lane).load(tile.type), mask
                ),
            )

        if isinstance(columns, int) and (columns % tile.width == 0 or columns < tile.width):
            function.either(columns >= tile.width, whole, part)
        else:
            function.either(at + tile.width <= columns, whole, part)


def placeholders(root: Expression) -> list[Expression]:
    return [step for step in walk(root) if isinstance(step, Placeholder)]
