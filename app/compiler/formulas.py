"""Sizes as a flat table of formulas, which is quick to store, load and evaluate."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from app.compiler.sizes import Atom, Size, as_atom, terms

type Slot = int
"""A position in a table of formulas."""


@dataclass(frozen=True)
class Formula:
    """A symbol, a sum of products of earlier slots, or an operation on earlier slots."""

    kind: Literal["symbol", "sum", "//", "min", "max"]
    text: str
    products: tuple[tuple[int, tuple[Slot, ...]], ...] = ()
    arguments: tuple[Slot, ...] = ()


class FormulaTable:
    def __init__(self) -> None:
        self.formulas: list[Formula] = []
        self._slots: dict[Formula | Size, Slot] = {}

    def add(self, size: Size) -> Slot:
        if size not in self._slots:
            if atom := as_atom(size):
                self._slots[size] = self._atom(atom)
            else:
                products = tuple((n, tuple(map(self._atom, factors))) for factors, n in terms(size))
                self._slots[size] = self._slot(Formula("sum", str(size), products))
        return self._slots[size]

    def add_all(self, sizes: Iterable[Size]) -> tuple[Slot, ...]:
        return tuple(map(self.add, sizes))

    def sum(self, left: Slot, right: Slot) -> Slot:
        if all(self.formulas[slot].text.isdigit() for slot in (left, right)):
            return self.add(int(self.formulas[left].text) + int(self.formulas[right].text))
        return self._slot(Formula("sum", "", ((1, (left,)), (1, (right,)))))

    def largest(self, slots: Iterable[Slot]) -> Slot:
        """0 if there are none."""
        given = set(slots)
        fixed = {slot for slot in given if self.formulas[slot].text.isdigit()}
        floor = self.add(max((int(self.formulas[slot].text) for slot in fixed), default=0))
        rest = sorted(given - fixed | ({floor} if fixed or not given else set()))
        return rest[0] if len(rest) == 1 else self._slot(Formula("max", "", (), tuple(rest)))

    def _atom(self, atom: Atom) -> Slot:
        kind = atom.operation or "symbol"
        return self._slot(Formula(kind, atom.text, (), self.add_all(atom.arguments)))  # type: ignore[arg-type]

    def _slot(self, formula: Formula) -> Slot:
        if formula not in self._slots:
            self._slots[formula] = len(self.formulas)
            self.formulas.append(formula)
        return self._slots[formula]


def evaluate(formulas: Sequence[Formula], symbols: Mapping[str, int]) -> list[int]:
    """The value of each slot. A quotient by 0 is 0: a guard refuses such a request."""
    values: list[int] = []
    for formula in formulas:
        if formula.kind == "sum":
            value = 0
            for term, factors in formula.products:
                for slot in factors:
                    term *= values[slot]
                value += term
        elif formula.kind == "symbol":
            value = symbols[formula.text]
        elif formula.kind == "//":
            dividend, divisor = formula.arguments
            value = values[dividend] // values[divisor] if values[divisor] else 0
        else:
            value = (min if formula.kind == "min" else max)(values[n] for n in formula.arguments)
        values.append(value)
    return values


type Interval = tuple[int, int]


def evaluate_bounds(formulas: Sequence[Formula], symbols: Mapping[str, Interval]) -> list[Interval]:
    """For each slot, an interval that holds its value whenever the symbols are within theirs."""
    values: list[Interval] = []
    for formula in formulas:
        arguments = [values[slot] for slot in formula.arguments]
        if formula.kind == "sum":
            parts = [
                _product(scale, [values[n] for n in slots]) for scale, slots in formula.products
            ]
            values.append((sum(low for low, _ in parts), sum(high for _, high in parts)))
        elif formula.kind == "symbol":
            values.append(symbols[formula.text])
        elif formula.kind == "//":
            values.append(_quotient(*arguments))
        else:
            choose = min if formula.kind == "min" else max
            values.append((choose(low for low, _ in arguments), choose(h for _, h in arguments)))
    return values


def _product(scale: int, factors: Iterable[Interval]) -> Interval:
    result = (scale, scale)
    for factor in factors:
        corners = [a * b for a in result for b in factor]
        result = (min(corners), max(corners))
    return result


def _quotient(dividend: Interval, divisor: Interval) -> Interval:
    if divisor[0] < 1:
        largest = max(map(abs, dividend))
        return -largest, largest
    corners = [a // b for a in dividend for b in divisor]
    return min(corners), max(corners)
