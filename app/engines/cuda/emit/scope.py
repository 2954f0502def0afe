"""Emits a kernel's expressions for a whole tile at once."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Self

from app.compiler.dtypes import FLOAT32, FLOAT64, INT64
from app.compiler.expressions import (
    Apply,
    CheckedIndex,
    Expression,
    Literal,
    Load,
    Placeholder,
    Position,
    Reduction,
    Within,
    ready_parts,
    walk,
)
from app.compiler.scalars import identity
from app.compiler.sizes import bounds
from app.engines.cuda.emit import scalars
from app.engines.cuda.emit.frame import Frame
from app.engines.cuda.emit.indices import Indices, steps_of
from app.engines.cuda.images import LIMIT_BIAS, RECORD_WORDS

_MOST_FLOAT32_STEPS = 2048
"""One running float32 sum over millions of terms would be off by a percent."""
_MOST_UNROLLED = 16
_ZEROS = ("0", "0.0", "False")
"""Not -0.0."""


class Scope(Indices):
    """The values known at one point of the code. A nested scope sees them, and adds its own."""

    def __init__(self, frame: Frame, lanes: int = 1) -> None:
        """While the tile's second axis is free, a reduction runs across that many `lanes`."""
        super().__init__(frame)
        self._lanes = lanes
        self._conditions: tuple[str, ...] = ()
        self._values: dict[Expression, str] = {}

    def nested(self) -> Self:
        inner = super().nested()
        inner._values = dict(self._values)
        return inner

    def supply(self, root: Expression, value: str) -> Self:
        """With `value` for the placeholders of `root`."""
        inner = self.nested()
        inner._values.update((step, value) for step in walk(root) if isinstance(step, Placeholder))
        return inner

    def hoist(self, root: Expression) -> None:
        """Emit now the parts of an expression that no deeper loop affects."""
        for part in ready_parts(root, {*self.variables, *self.frame.symbols}):
            self.value(part)

    def value(self, expression: Expression) -> str:
        if expression not in self._values:
            self._values[expression] = self._emit(expression)
        return self._values[expression]

    def whole(self, value: str) -> str:
        return self.code.let(f"tl.broadcast_to({value}, {self.shape})")

    def operand(self, element: Expression) -> str:
        """A whole tile of a load, padded or not, with zeros past the edges."""
        return self.whole(self._under(self.edges).value(element))

    def inside_or(self, value: str, otherwise: str) -> str:
        """`otherwise` in the lanes past an edge."""
        mask = self._all(self.edges)
        return self.code.let(f"tl.where({mask}, {value}, {otherwise})") if mask else value

    def store(self, target: Load, value: str, add: bool = False) -> None:
        """With `add`, the value is added to what is there, atomically."""
        pointer = self.whole(self._pointer(target))
        value = scalars.cast(self.code, value, target.dtype, scalars.stored(target.dtype))
        mask = self._all(self.edges) or None
        if add:
            self.code.line(f"tl.atomic_add({pointer}, {value}, {mask}, sem='relaxed')")
        else:
            self.code.line(f"tl.store({pointer}, {value}, {mask})")

    def _under(self, conditions: Iterable[str]) -> Self:
        inner = self.nested()
        inner._conditions = (*self._conditions, *conditions)
        return inner

    def _all(self, masks: Iterable[str]) -> str:
        text = " & ".join(dict.fromkeys(masks))
        return text and self.code.let(text)

    def _masks(self, step: Expression) -> list[str]:
        """Where these hold, the step is really asked for."""
        edges = (
            edge for edge, names in self.edges.items() if names & step.free or not step.is_complete
        )
        return [*edges, *self._conditions]

    def _emit(self, step: Expression) -> str:
        code = self.code
        match step:
            case Literal():
                return scalars.constant(code, step.value, step.dtype)
            case Position():
                (size,) = step.sizes
                if isinstance(size, int):
                    return scalars.cast(
                        code, scalars.constant(code, size, INT64), INT64, step.dtype
                    )
                return scalars.cast(code, self.size(size, wide=True), INT64, step.dtype)
            case Load():
                return self._load(step)
            case Apply():
                return self._apply(step)
            case CheckedIndex():
                given = scalars.cast(code, self.value(step.arguments[0]), step.dtype, INT64)
                extent = self.size(step.sizes[0], wide=True)
                wrapped = f"tl.where({given} < 0, {given} + {extent}, {given})"
                index = code.let(wrapped) if step.allows_negative else given
                failed = code.let(f"({index} < 0) | ({index} >= {extent})")
                self._report(step, failed, given, extent)
                return code.let(f"tl.where({failed}, 0, {index}).to(tl.int32)")
            case Within():
                return self._within(step)
            case Reduction():
                return self._reduction(step)
        raise TypeError(step)

    def _pointer(self, access: Load) -> str:
        start, *steps = access.sizes
        found = zip(access.arguments, steps, strict=True)
        offsets = [self.size(start), *(f"{self.value(x)} * {self.size(by)}" for x, by in found)]
        return self.code.let(f"m{access.operand} + ({' + '.join(offsets)})")

    def _load(self, step: Load) -> str:
        pointer, mask = self._pointer(step), self._all(self._masks(step))
        if self._conditions:  # they may differ between lanes where the address does not
            pointer = self.whole(pointer)
        loaded = self.code.let(f"tl.load({pointer}, {mask}, 0)" if mask else f"tl.load({pointer})")
        return scalars.cast(self.code, loaded, scalars.stored(step.dtype), step.dtype)

    def _apply(self, step: Apply) -> str:
        arguments, dtype = list(map(self.value, step.arguments)), step.arguments[-1].dtype
        if step.operation == "cast":
            return scalars.cast(self.code, arguments[0], dtype, step.dtype)
        if step.site >= 0:
            failed = self.code.let(f"{arguments[1]} == 0")
            self._report(step, failed, "0", "-1")
            one = scalars.constant(self.code, 1, dtype)
            arguments[1] = scalars.compute(self.code, "where", dtype, failed, one, arguments[1])
        return scalars.compute(self.code, step.operation, dtype, *arguments)

    def _report(self, step: Expression, failed: str, value: str, limit: str) -> None:
        """Each check has a record of its own, so whichever lanes write it, it is true."""
        mask, record = self._all([failed, *self._masks(step)]), self.frame.checks[step]
        for word, content in enumerate((value, f"{limit} + {LIMIT_BIAS}")):
            place = self.whole(f"errors + {RECORD_WORDS * record + word}")
            self.code.line(f"tl.store({place}, {content}, {mask})")

    def _within(self, step: Within) -> str:
        (body, otherwise), tests = step.arguments, []
        for index, extent in step.ranges:
            at = self.code.let(self.size(index))
            tests.append(self.code.let(f"({at} >= 0) & ({at} < {self.size(extent)})"))
        inner = self._under(tests)
        inner._values.pop(body, None)
        inside = inner.value(body)
        if (
            isinstance(body, Load)
            and isinstance(otherwise, Literal)
            and str(otherwise.value) in _ZEROS
        ):
            return inside  # a masked load gives zeros, and Triton can prefetch it as it is
        test, outside = self._all(tests), self.value(otherwise)
        return scalars.compute(self.code, "where", step.dtype, test, inside, outside)

    def _reduction(self, step: Reduction) -> str:
        (body,), code = step.arguments, self.code
        self.hoist(body)
        lanes = self._lanes if self.shape[1] == 1 else 1
        most = bounds(steps_of(step.loops))[1] // lanes
        rounds = (step.operation, step.dtype) == ("add", FLOAT32) and most > _MOST_FLOAT32_STEPS
        dtype = FLOAT64 if rounds else step.dtype
        start = scalars.constant(code, identity(step.operation, dtype), dtype)
        shape = (self.shape[0], max(self.shape[1], lanes))
        total, count = (
            code.variable(f"tl.broadcast_to({start}, {shape})"),
            self.tiles(step.loops, lanes),
        )
        is_innermost = not any(isinstance(part, Reduction) for part in walk(body))
        with code.loop(
            count, is_innermost and count.isdigit() and most <= _MOST_UNROLLED
        ) as number:
            inner = self.spread(step.loops, number, lanes, axis=1)
            part = scalars.cast(code, inner.value(body), step.dtype, dtype)
            if mask := inner._all(inner.edges.keys() - self.edges.keys()):
                part = scalars.compute(code, "where", dtype, mask, part, start)
            code.line(f"{total} = {scalars.compute(code, step.operation, dtype, total, part)}")
        if lanes > 1:
            total = scalars.fold(code, step.operation, dtype, total)
        return scalars.cast(code, total, dtype, step.dtype)
