"""The value of one element, as a graph of scalar expressions over loop variables.

Expressions compare by identity: a shared subexpression is one object, and is computed once.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from app.compiler.dtypes import BOOL, DType
from app.compiler.scalars import SCALARS
from app.compiler.sizes import Polynomial, Shape, Size, bounds, substitute, symbol, symbols

LOOP_NAME = re.compile(r"[ik]\d+_?")
"""No size symbol has such a name."""


@dataclass(frozen=True)
class Loop:
    variable: Polynomial
    extent: Size

    @cached_property
    def name(self) -> str:
        return str(self.variable)

    @property
    def index(self) -> Size:
        """The variable, or 0 if the loop has one step and so will be left out."""
        return 0 if self.extent == 1 else self.variable


def counter(name: str, extent: Size) -> Loop:
    """A loop of a generator's own. The underscore keeps its name apart from a model's symbols."""
    return Loop(symbol(f"_{name}", 0, max(bounds(extent)[1] - 1, 0)), extent)


@dataclass(frozen=True, eq=False)
class Expression:
    """`arguments` holds every subexpression and `sizes` every size, so that walks are generic."""

    dtype: DType
    arguments: tuple[Expression, ...]
    sizes: Shape

    @cached_property
    def free(self) -> frozenset[str]:
        """The loop variables and size symbols that the value depends on."""
        return symbols(*self.sizes).union(*(argument.free for argument in self.arguments))

    @cached_property
    def is_complete(self) -> bool:
        """Whether it has no placeholder."""
        return not isinstance(self, Placeholder) and all(a.is_complete for a in self.arguments)

    def rebuilt(self, arguments: tuple[Expression, ...], sizes: Shape) -> Self:
        return replace(self, arguments=arguments, sizes=sizes)


@dataclass(frozen=True, eq=False)
class Literal(Expression):
    value: float


@dataclass(frozen=True, eq=False)
class Position(Expression):
    """The number `sizes[0]`."""


@dataclass(frozen=True, eq=False)
class Load(Expression):
    """Element `sizes[0] + sum(arguments[i] * sizes[i + 1])` of an operand."""

    operand: int


@dataclass(frozen=True, eq=False)
class Apply(Expression):
    operation: str
    site: int = -1
    """Whom to blame if it fails."""


@dataclass(frozen=True, eq=False)
class CheckedIndex(Expression):
    """`arguments[0]` as an index below `sizes[0]`."""

    site: int
    allows_negative: bool = True
    """Whether a negative index counts from the end. If not, it is out of range."""


@dataclass(frozen=True, eq=False)
class Within(Expression):
    """`arguments[0]` where each (index, extent) pair of `sizes` is in range, else `arguments[1]`.

    The first argument is not evaluated out of range.
    """

    @property
    def ranges(self) -> list[tuple[Size, Size]]:
        return list(zip(self.sizes[::2], self.sizes[1::2], strict=True))


@dataclass(frozen=True, eq=False)
class Reduction(Expression):
    """`arguments[0]` combined over `variables`, whose extents are `sizes`."""

    operation: str
    variables: tuple[Polynomial, ...]

    @property
    def loops(self) -> tuple[Loop, ...]:
        return tuple(map(Loop, self.variables, self.sizes))

    @cached_property
    def free(self) -> frozenset[str]:
        return (symbols(*self.sizes) | self.arguments[0].free) - symbols(*self.variables)


@dataclass(frozen=True, eq=False)
class Placeholder(Expression):
    """A value that is supplied later: an input of a template, or the result of a kernel's core."""

    number: int


def literal(value: float, dtype: DType) -> Expression:
    return Literal(dtype, (), (), value)


def apply(operation: str, *arguments: Expression | float) -> Expression:
    """A scalar operation. Plain numbers take the type of the last expression."""
    dtype = [argument for argument in arguments if isinstance(argument, Expression)][-1].dtype
    given = tuple(a if isinstance(a, Expression) else literal(a, dtype) for a in arguments)
    return Apply(BOOL if SCALARS[operation].predicate else dtype, given, (), operation)


def reduce(operation: str, loops: tuple[Loop, ...], body: Expression) -> Expression:
    loops = tuple(loop for loop in loops if loop.extent != 1)
    if not loops:
        return body
    extents = tuple(loop.extent for loop in loops)
    return Reduction(body.dtype, (body,), extents, operation, tuple(x.variable for x in loops))


def within(ranges: list[tuple[Size, Size]], body: Expression, otherwise: Expression) -> Expression:
    sizes = tuple(size for pair in ranges for size in pair)
    return Within(body.dtype, (body, otherwise), sizes) if ranges else body


def walk(*roots: Expression) -> Iterator[Expression]:
    """Each expression once, after its arguments."""
    seen: set[Expression] = set()

    def visit(expression: Expression) -> Iterator[Expression]:
        if expression not in seen:
            seen.add(expression)
            for argument in expression.arguments:
                yield from visit(argument)
            yield expression

    for root in roots:
        yield from visit(root)


def ready_parts(root: Expression, known: Set[str]) -> Iterator[Expression]:
    """The largest parts of `root` that can be computed from these variables and symbols."""
    pending, seen = [root], {root}
    while pending:
        part = pending.pop()
        if part.is_complete and part.free <= known:
            yield part
        elif not isinstance(part, Within):
            pending += [argument for argument in part.arguments if argument not in seen]
            seen.update(part.arguments)


def rewrite(root: Expression, rule: Callable[[Expression], Expression]) -> Expression:
    """Apply `rule` from the leaves up, keeping shared subexpressions shared."""
    done: dict[Expression, Expression] = {}
    for old in walk(root):
        arguments = tuple(done[argument] for argument in old.arguments)
        done[old] = rule(old if arguments == old.arguments else old.rebuilt(arguments, old.sizes))
    return done[root]


def reindex(root: Expression, values: Mapping[str, Size]) -> Expression:
    """`root` with loop variables replaced."""

    def rule(old: Expression) -> Expression:
        sizes = tuple(substitute(size, values) for size in old.sizes)
        return old if sizes == old.sizes else old.rebuilt(old.arguments, sizes)

    return rewrite(root, rule)
