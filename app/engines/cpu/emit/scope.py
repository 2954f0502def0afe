"""Emits a kernel's expressions. One loop variable at a time may be spread over a vector's lanes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from app.compiler.dtypes import BOOL, FLOAT32, INT64
from app.compiler.expressions import (
    Apply,
    CheckedIndex,
    Expression,
    Literal,
    Load,
    Loop,
    Position,
    Reduction,
    Within,
    ready_parts,
    reindex,
)
from app.compiler.scalars import identity
from app.compiler.sizes import Atom, Size, bounds, minimum, stride_of, symbol, symbols, terms
from app.engines.cpu.emit import scalars
from app.engines.cpu.emit.frame import Frame
from app.engines.cpu.emit.function import Variable
from app.engines.cpu.emit.values import Integer, Type, Value
from app.engines.cpu.emit.vectors import fold_lanes, vector_loop, vector_width, widest_loop

LINE_BYTES = 64
_STEPS_PER_PART = 2048


@dataclass(frozen=True)
class Lanes:
    """Lane n has the value `variable + n`, and counts only where `mask` is on."""

    variable: str
    width: int
    mask: Value | None = None


class Scope:
    """The values known at one point of the code. A nested scope sees them, and adds its own."""

    def __init__(self, frame: Frame) -> None:
        self.frame, self.function = frame, frame.function
        self.lanes: Lanes | None = None
        self._variables: dict[str, Integer] = dict(frame.symbols)
        self._sizes: dict[tuple[Size | Atom, bool], Integer] = {}
        self._values: dict[Expression, Value] = {}

    def nested(
        self, variables: Mapping[str, Integer] | None = None, lanes: Lanes | None = None
    ) -> Scope:
        inner = Scope(self.frame)
        inner.lanes = lanes or self.lanes
        inner._variables = self._variables | dict(variables or {})
        inner._sizes, inner._values = dict(self._sizes), dict(self._values)
        return inner

    def across(self, loop: Loop, start: Integer, width: int, mask: Value | None = None) -> Scope:
        """A nested scope in which `loop` runs across the lanes."""
        return self.nested({loop.name: start}, Lanes(loop.name, width, mask))

    def supply(self, placeholders: Iterable[Expression], value: Value) -> Scope:
        self._values.update(dict.fromkeys(placeholders, value))
        return self

    def hoist(self, expression: Expression) -> None:
        """Emit now the parts of an expression that no deeper loop affects."""
        for part in ready_parts(expression, self._variables.keys()):
            self.value(part)

    # Sizes

    def size(self, size: Size, every_lane: bool = False) -> Integer:
        """Its value in the first lane, or in every lane if it differs between them."""
        if isinstance(size, int):
            return size
        every_lane = every_lane and self._varies(size.symbols)
        if _is_missing(self._sizes.get((size, every_lane))):
            result: Integer = 0
            # Terms that change least often come first, so that their sum can leave the inner loops.
            depth = {name: number for number, name in enumerate(self._variables)}
            for factors, scale in sorted(
                terms(size),
                key=lambda t: max((depth[s] for a in t[0] for s in a.symbols), default=-1),
            ):
                term: Integer = scale
                for atom in factors:
                    term = self._atom(atom, every_lane) * term
                result = term + result
            self._sizes[size, every_lane] = result
        return self._sizes[size, every_lane]

    def index(self, size: Size) -> Value:
        return self.function.integer(self.size(size))

    def _varies(self, names: frozenset[str]) -> bool:
        return self.lanes is not None and self.lanes.variable in names

    def _atom(self, atom: Atom, every_lane: bool) -> Integer:
        every_lane = every_lane and self._varies(atom.symbols)
        if not atom.operation:
            first = self._variables[atom.text]
            return (
                self.function.lane_numbers(self.lanes.width) + first
                if every_lane and self.lanes
                else first
            )
        if _is_missing(self._sizes.get((atom, every_lane))):
            left, right = (self.function.integer(self.size(x, every_lane)) for x in atom.arguments)
            if atom.operation != "//":
                result = left.intrinsic("s" + atom.operation, right)
            else:
                result = _floor_divide(left, right, *map(bounds, atom.arguments))
            self._sizes[atom, every_lane] = result
        return self._sizes[atom, every_lane]

    # Expressions

    def value(self, expression: Expression) -> Value:
        if _is_missing(self._values.get(expression)):
            self._values[expression] = self._emit(expression)
        return self._values[expression]

    def _emit(self, step: Expression) -> Value:
        match step:
            case Literal():
                return scalars.constant(self.function, step.value, step.dtype)
            case Position():
                number = self.function.integer(self.size(step.sizes[0], every_lane=True))
                return scalars.cast(number, INT64, step.dtype)
            case Load():
                pointer, width, mask = self._address(step)
                loaded = pointer.load(Type(scalars.stored_element(step.dtype), width), mask)
                return loaded.differs(0) if step.dtype == BOOL else loaded
            case Apply():
                return self._apply(step)
            case CheckedIndex():
                given, extent = self.value(step.arguments[0]), self.index(step.sizes[0])
                index = (given < 0).select(given + extent, given) if step.allows_negative else given
                return self._checked(step.site, ~index.within(extent), given, extent).select(
                    0, index
                )
            case Within():
                return self._within(step)
            case Reduction():
                longest = max(step.loops, key=lambda loop: bounds(loop.extent)[1])
                rounds = step.operation == "add" and step.dtype == FLOAT32
                if rounds and bounds(longest.extent)[1] > _STEPS_PER_PART:
                    return self._sum_in_parts(step, longest)
                return self._reduction(step)
        raise TypeError(step)

    def store(self, target: Load, value: Value) -> None:
        pointer, width, mask = self._address(target)
        if value.type.lanes and not width:  # the loop across the lanes has one step
            value = value.lane(0)
        stored = value.convert("zext", "i8") if target.dtype == BOOL else value
        pointer.store(stored.spread(width), mask)

    def prefetch(self, access: Load, count: int) -> None:
        """Ask for the cache lines of `count` elements, from that of `access` on."""
        pointer, _, _ = self._address(access)
        for start in range(0, count * access.dtype.itemsize, LINE_BYTES):
            pointer.offset(start, "i8").prefetch()

    def _address(self, access: Load) -> tuple[Value, int, Value | None]:
        """A pointer (or one for each lane), how many lanes it serves, and which of them."""
        start, *steps = access.sizes
        lanes = self.lanes if self._varies(access.free) else None
        adjacent = lanes is None or (
            stride_of(start, lanes.variable) == 1
            and not any(self._varies(found.free) for found in access.arguments)
        )
        offset = self.size(start, every_lane=not adjacent)
        for found, step in zip(access.arguments, steps, strict=True):
            offset = self.value(found) * self.size(step) + offset
        pointer = self.frame.operand(access.operand).offset(
            offset, scalars.stored_element(access.dtype)
        )
        return (pointer, lanes.width, lanes.mask) if lanes else (pointer, 0, None)

    def _apply(self, step: Apply) -> Value:
        arguments, dtype = list(map(self.value, step.arguments)), step.arguments[-1].dtype
        if step.operation == "cast":
            return scalars.cast(arguments[0], dtype, step.dtype)
        if step.site >= 0:
            zero, none = self.function.integer(0), self.function.integer(-1)
            failed = self._checked(step.site, arguments[1].equals(0), zero, none)
            arguments[1] = failed.select(1, arguments[1])
        return scalars.compute(step.operation, dtype, *arguments)

    def _checked(self, site: int, failed: Value, value: Value, limit: Value) -> Value:
        """Report `value` if a lane that counts has failed. Returns `failed`."""
        counted = failed
        if self.lanes and self.lanes.mask is not None and failed.type.lanes:
            counted = failed & self.lanes.mask
        with self.function.when(counted.any()):
            if value.type.lanes:
                worst = counted.select(value, -(2**63))
                largest = f"llvm.vector.reduce.smax.{worst.type.suffix}"
                value = self.function.call(Type(worst.type.element), largest, worst)
            self.frame.report(site, value, limit)
        return failed

    def _within(self, step: Within) -> Value:
        body, otherwise = step.arguments
        everywhere: Value = scalars.constant(self.function, True, BOOL)
        per_lane = None
        for index, extent in step.ranges:
            test = self.function.integer(self.size(index, every_lane=True)).within(
                self.size(extent)
            )
            if self._varies(symbols(index)):
                per_lane = test if per_lane is None else per_lane & test
            else:
                everywhere &= test
        width = self.lanes.width if self.lanes and self._varies(step.free) else 0
        fallback = self.value(otherwise)
        result = Variable(fallback.spread(width))
        with self.function.when(everywhere):
            if self.lanes and per_lane is not None:
                mask = per_lane if self.lanes.mask is None else per_lane & self.lanes.mask
                inside = self.nested(lanes=replace(self.lanes, mask=mask)).value(body)
                result.value = per_lane.select(inside, fallback)
            else:
                result.value = self.nested().value(body)
        return result.value

    def _sum_in_parts(self, step: Reduction, long: Loop) -> Value:
        """One running float32 sum over millions of terms would be off by a percent."""
        first = symbol(f"_from_{long.name}", 0, bounds(long.extent)[1] - 1)
        body = reindex(step.arguments[0], {long.name: first + long.variable})
        length = minimum(long.extent - first, _STEPS_PER_PART)
        part = step.rebuilt((body,), tuple(length if x == long else x.extent for x in step.loops))
        width = self.lanes.width if self.lanes and self._varies(step.free) else 0
        total = Variable(scalars.constant(self.function, 0, FLOAT32).spread(width))
        self.hoist(body)
        with self.function.loop(self.size(long.extent), 0, _STEPS_PER_PART) as start:
            total.value += self.nested({str(first): start})._reduction(part)
        return total.value

    def _reduction(self, step: Reduction) -> Value:
        (body,) = step.arguments
        start = scalars.constant(self.function, identity(step.operation, step.dtype), step.dtype)

        def combine(left: Value, right: Value) -> Value:
            return scalars.compute(step.operation, step.dtype, left, right)

        outer = self.lanes if self._varies(step.free) else None
        across = None if outer else widest_loop(step.loops, [body], self.frame.target)
        if across is None:
            total = Variable(start.spread(outer.width if outer else 0))

            def add(scope: Scope) -> None:
                total.value = combine(total.value, scope.value(body))

            self.nest(step.loops, body, add)
            return total.value
        wide, narrow = vector_width(body, across, self.frame.target), self.frame.target.lanes
        totals = {width: Variable(start.spread(width)) for width in (wide, narrow)}

        def add_lanes(scope: Scope) -> None:
            assert scope.lanes is not None
            part, mask = scope.value(body), scope.lanes.mask
            total = totals[scope.lanes.width]
            total.value = combine(total.value, part if mask is None else mask.select(part, start))

        others = [loop for loop in step.loops if loop != across]
        self.nest(others, body, lambda scope: scope.sweep(across, wide, add_lanes))
        result = fold_lanes(totals[wide].value, combine, narrow)
        return fold_lanes(
            result if wide == narrow else combine(result, totals[narrow].value), combine
        )

    # Loops

    def nest(
        self, loops: Sequence[Loop], hoisted: Expression, body: Callable[[Scope], None]
    ) -> None:
        """Run `body` inside scalar loops, with the parts of `hoisted` as far out as they can be."""
        self.hoist(hoisted)
        if not loops:
            body(self)
            return
        with self.function.loop(self.size(loops[0].extent)) as index:
            self.nested({loops[0].name: index}).nest(loops[1:], hoisted, body)

    def sweep(
        self,
        loop: Loop,
        width: int,
        body: Callable[[Scope], None],
        span: tuple[Integer, Integer] | None = None,
    ) -> None:
        """Run `body` with `loop` across the lanes, over all of it or over (start, count)."""
        first, count = span or (0, self.size(loop.extent))
        vector_loop(
            self.function,
            count,
            (width, self.frame.target.lanes),
            lambda at, lanes, mask: body(self.across(loop, at + first, lanes, mask)),
        )


def _is_missing(known: Integer | None) -> bool:
    return known is None or (isinstance(known, Value) and not known.is_visible)


def _floor_divide(
    left: Value, right: Value, tops: tuple[int, int], bottoms: tuple[int, int]
) -> Value:
    """LLVM's division rounds toward zero, and traps on a divisor of zero."""
    if tops[0] >= 0 and bottoms[0] > 0:
        return left // right
    right = right.equals(0).select(1, right)
    rest = left.binary("srem", right)
    return left.binary("sdiv", right) - (rest.differs(0) & ((rest ^ right) < 0)).convert(
        "zext", "i64"
    )
