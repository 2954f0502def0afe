"""The kernel form: a fused group as device-neutral loops and index expressions."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from app.compiler.dtypes import DType
from app.compiler.expressions import (
    Apply,
    CheckedIndex,
    Expression,
    Literal,
    Load,
    Loop,
    Placeholder,
    Position,
    Reduction,
    Within,
    walk,
)
from app.compiler.primitives.base import Primitive
from app.compiler.sizes import Shape, Size, dot, shape_text, symbols


@dataclass(frozen=True)
class Strided:
    """A whole tensor inside an operand. Offset and strides count elements."""

    operand: int
    offset: Size
    shape: Shape
    strides: Shape

    def __str__(self) -> str:
        shape, strides = shape_text(self.shape), shape_text(self.strides)
        return f"m{self.operand}[{self.offset}:] as {shape} by {strides}"


def start_of(operand: Strided, index: Shape) -> Size:
    """The offset of an element. An operand with fewer axes is aligned to the right."""
    return operand.offset + dot(index[len(index) - len(operand.shape) :], operand.strides)


def element(kernel: "Kernel", operand: Strided, index: Shape) -> Expression:
    return Load(kernel.operands[operand.operand], (), (start_of(operand, index),), operand.operand)


@dataclass(frozen=True)
class Core:
    """A product or convolution that an engine tiles by itself.

    The kernel's loops are the axes of its result, and a `Placeholder` is an element of it.
    """

    primitive: Primitive
    operands: tuple[Strided, ...]
    key: Loop | None = None
    score: Expression | None = None
    """For attention: the score at `key`, from the product as a `Placeholder`."""


@dataclass(frozen=True, eq=False)
class Kernel:
    """For each step of `loops`, store `value` at `target`. Operand 0 is the result."""

    operands: tuple[DType, ...]
    loops: tuple[Loop, ...]
    target: Load
    value: Expression
    core: Core | None = None
    independent: int = 0
    """How many outer loops may be divided among threads: no reduction or order spans them."""
    ordered: bool = False
    """Whether each step of the other loops may read what the one before stored."""

    def expressions(self) -> Iterator[Expression]:
        score = self.core.score if self.core else None
        return walk(*([score] if score else []), self.value, *self.target.arguments)

    @cached_property
    def symbols(self) -> tuple[str, ...]:
        """The size symbols that it takes as arguments."""
        sizes = [loop.extent for loop in self.loops]
        loops = set(self.loops)
        free = self.value.free | self.target.free
        if self.core:
            for given in self.core.operands:
                sizes += [given.offset, *given.shape, *given.strides]
            sizes += self.core.primitive.sizes
            if self.core.key and self.core.score:
                loops.add(self.core.key)
                free |= self.core.score.free
        return tuple(sorted((free | symbols(*sizes)) - {loop.name for loop in loops}))

    @cached_property
    def text(self) -> str:
        """Kernels with equal text are equal."""
        types = ", ".join(f"m{n}: {dtype.name}" for n, dtype in enumerate(self.operands))
        lines = [f"kernel({types}):"]
        if self.core:
            lines.append(f"  core = {self.core.primitive.details}")
            lines += [f"    of {operand}" for operand in self.core.operands]
        for depth, loop in enumerate(self.loops):
            how = (
                ""
                if depth < self.independent
                else " in order"
                if self.ordered
                else " in one thread"
            )
            lines.append(f"  for {loop.name} < {loop.extent}{how}:")
        names: dict[Expression, str] = {}
        for step in self.expressions():
            text = _describe(step, [names[argument] for argument in step.arguments])
            if isinstance(step, Literal | Placeholder):
                names[step] = text
            else:
                names[step] = f"v{len(lines)}"
                lines.append(f"    {names[step]}: {step.dtype.name} = {text}")
        if self.core and self.core.score and self.core.key:
            lines.append(f"    score at {self.core.key.name} = {names[self.core.score]}")
        target = _describe(self.target, [names[argument] for argument in self.target.arguments])
        return "\n".join([*lines, f"    {target} = {names[self.value]}"])

    def check(self) -> None:
        """Raise AssertionError unless every load names an operand of its own type."""
        for step in (*self.expressions(), self.target):
            if isinstance(step, Load):
                assert self.operands[step.operand] == step.dtype, self.text
            assert self.core or not isinstance(step, Placeholder), self.text
        assert self.value.dtype == self.operands[0], self.text


def _describe(step: Expression, arguments: list[str]) -> str:
    match step:
        case Literal():
            return f"{step.dtype.name}({step.value})"
        case Placeholder():
            return "core"
        case Position():
            return str(step.sizes[0])
        case Load():
            found = (f"{a}*({s})" for a, s in zip(arguments, step.sizes[1:], strict=True))
            return f"m{step.operand}[{' + '.join([str(step.sizes[0]), *found])}]"
        case Apply():
            site = f" at site {step.site}" if step.site >= 0 else ""
            return f"{step.operation}({', '.join(arguments)}){site}"
        case CheckedIndex():
            limits = step.sizes[0] if step.allows_negative else f"0 and {step.sizes[0]}"
            return f"{arguments[0]} checked against {limits} at site {step.site}"
        case Within():
            ranges = " and ".join(f"0 <= {index} < {extent}" for index, extent in step.ranges)
            return f"{arguments[0]} if {ranges} else {arguments[1]}"
        case Reduction():
            loops = ", ".join(f"{loop.name} < {loop.extent}" for loop in step.loops)
            return f"{step.operation} of {arguments[0]} over {loops}"
    raise TypeError(step)
