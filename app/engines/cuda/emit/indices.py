"""Sizes and loop variables as Triton values. A tile has two axes, and so has every block."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Self

from app.compiler.expressions import Loop
from app.compiler.sizes import (
    Atom,
    Size,
    bounds,
    ceil_divide,
    exact_quotient,
    from_atom,
    product,
    terms,
)
from app.engines.cuda.emit.frame import Frame

_AXES = ("[:, None]", "[None, :]")


def steps_of(loops: Sequence[Loop]) -> Size:
    return product(loop.extent for loop in loops)


class Indices:
    """The loop variables at one point of the code."""

    def __init__(self, frame: Frame) -> None:
        self.frame, self.code = frame, frame.code
        self.variables: dict[str, str] = {}
        self.edges: dict[str, frozenset[str]] = {}
        """Masks that hide the lanes past an end, each with the variables that are void there."""
        self.shape = (1, 1)

    def nested(self) -> Self:
        inner = copy.copy(self)
        inner.variables, inner.edges = dict(self.variables), dict(self.edges)
        return inner

    def programs(self, *axes: tuple[Sequence[Loop], int]) -> list[str]:
        """Divides each group of loops into tiles, one for each program. Gives this one's."""
        self.frame.grid += [(self.frame.extent_number(steps_of(x)), tile) for x, tile in axes]
        counts = [ceil_divide(steps_of(loops), tile) for loops, tile in axes]
        return self._digits(self.code.let("tl.program_id(0)"), counts)

    def divided(self, loops: Sequence[Loop], tile: int) -> Self:
        """With this program's tile of the loops, along the first axis."""
        (number,) = self.programs((loops, tile))
        return self.spread(loops, number, tile)

    def tiles(self, loops: Sequence[Loop], tile: int) -> str:
        """How many there are."""
        return self.size(ceil_divide(steps_of(loops), tile))

    def spread(self, loops: Sequence[Loop], number: str, tile: int = 1, axis: int = 0) -> Self:
        """With the steps of nested loops in their tile `number`, laid along an axis."""
        inner, code, steps = self.nested(), self.code, steps_of(loops)
        self.frame.extent_number(steps)
        extents, names = [loop.extent for loop in loops] or [1], [loop.name for loop in loops]
        if tile == 1:
            inner.variables.update(zip(names, self._digits(number, extents), strict=False))
            return inner
        inner.shape = (self.shape[0], tile) if axis else (tile, self.shape[1])
        lanes = code.let(f"tl.arange(0, {tile}){_AXES[axis]}")

        def within(start: str) -> str:
            return lanes if start == "0" else code.let(f"{start} * {tile} + {lanes}")

        if (runs := exact_quotient(extents[-1], tile)) is not None:
            digits = self._digits(number, [*extents[:-1], runs])
            digits[-1] = within(digits[-1])
        else:
            digits = self._digits(within(number), extents)
            if exact_quotient(steps, tile) is None:
                edge = code.let(f"{within(number)} < {self.size(steps)}")
                inner.edges[edge] = inner.edges.get(edge, frozenset()).union(names)
        inner.variables.update(zip(names, digits, strict=False))
        return inner

    def _digits(self, number: str, extents: Sequence[Size]) -> list[str]:
        digits = ["0"] * len(extents)
        moving = [place for place, extent in enumerate(extents) if extent != 1]
        for place in reversed(moving if number != "0" else ()):
            if place == moving[0]:
                digits[place] = number
            else:
                extent = self.size(extents[place])
                digits[place] = self.code.let(f"{number} % {extent}")
                number = self.code.let(f"{number} // {extent}")
        return digits

    def size(self, size: Size, wide: bool = False) -> str:
        """In 32 bits, where sums and products may wrap on the way, or else in 64."""
        if isinstance(size, int):
            return str(size if wide else (size + 2**31) % 2**32 - 2**31)
        if not wide and size.symbols.isdisjoint(self.variables):
            return self.code.let(f"{self.size(size, True)}.to(tl.int32)")
        parts = []
        for atoms, scale in terms(size):
            factors = [self._atom(atom, wide) for atom in atoms]
            if "0" not in factors:
                scaled = factors if factors and scale == 1 else [*factors, self.size(scale, wide)]
                parts.append(" * ".join(scaled))
        text = " + ".join(parts) or "0"
        if wide and text.lstrip("-").isdigit():
            text = f"tl.full((), {text}, tl.int64)"
        return self.code.let(text)

    def _atom(self, atom: Atom, wide: bool) -> str:
        if atom.text in self.variables:
            value = self.variables[atom.text]
            return self.code.let(f"{value}.to(tl.int64)") if wide and value != "0" else value
        if not wide and atom.symbols.isdisjoint(self.variables):
            return self.size(from_atom(atom))
        if not atom.operation:
            return self.frame.symbols[atom.text]
        left, right = (self.size(argument, wide) for argument in atom.arguments)
        if atom.operation != "//":
            return self.code.let(f"tl.{atom.operation}imum({left}, {right})")
        (least, _), (smallest, _) = map(bounds, atom.arguments)
        if smallest < 1:
            left = self.code.let(f"tl.where({right} < 0, 0 - {left}, {left})")
            right = self.code.let(f"tl.maximum(tl.abs({right}), 1)")
        quotient = f"{left} // {right}"
        if least < 0 or smallest < 1:  # Triton rounds toward zero
            below = f"0 - ({right} - 1 - {left}) // {right}"
            quotient = f"tl.where({self.code.let(left)} < 0, {below}, {quotient})"
        return self.code.let(quotient)
