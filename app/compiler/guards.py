"""Questions about sizes: `prove` (no side effects), `guard` (recorded) and `hint` (speed only)."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from app.compiler.sizes import (
    Size,
    as_atom,
    bounds,
    exact_quotient,
    from_atom,
    substitute,
    symbols,
    terms,
)
from app.errors import InputError, ModelError

Relation = Literal["==", "!=", ">=", "<"]
_OPPOSITE: dict[Relation, Relation] = {"==": "!=", "!=": "==", ">=": "<", "<": ">="}


class NeedsRequestError(Exception):
    """The slice cannot be compiled until a request shows a rank, a type, a size or a value."""


@dataclass(frozen=True)
class Condition:
    left: Size
    relation: Relation
    right: Size

    def negated(self) -> Condition:
        return replace(self, relation=_OPPOSITE[self.relation])

    def __str__(self) -> str:
        return f"{self.left} {self.relation} {self.right}"


def equal(left: Size, right: Size) -> Condition:
    return Condition(left, "==", right)


def at_least(left: Size, right: Size) -> Condition:
    return Condition(left, ">=", right)


@dataclass(frozen=True)
class Guard:
    """At least one of `conditions` holds for every request that this variant answers.

    Guards are checked in order. If the first to fail has a `requirement`, the request is wrong
    for that reason. If it has none it was only an expectation, and another variant is needed.
    """

    conditions: tuple[Condition, ...]
    node: str
    requirement: str | None = None

    def __str__(self) -> str:
        return " or ".join(map(str, self.conditions))


def _decide(relation: Relation, difference: Size) -> bool | None:
    low, high = bounds(difference)
    if relation in (">=", "<"):
        return None if low < 0 <= high else (low >= 0) == (relation == ">=")
    if low <= 0 <= high and low != high:
        return None
    return (low == 0) == (relation == "==")


class SizeContext:
    """What is known about the symbols of one variant.

    `hints` gives each symbol a value. With `sampled` they come from a real request, and guards
    follow them. Without, they are made up, and guards go the way that is usual.
    """

    def __init__(self, hints: Mapping[str, int], sampled: bool) -> None:
        self.hints = dict(hints)
        self.sampled = sampled
        self.guards: list[Guard] = []
        self.equalities: dict[str, Size] = {}
        self.node = ""
        """Names the node being imported, for guards and errors."""
        self._facts: dict[tuple[Relation, Size], bool] = {}
        self._simplified: dict[Size, Size] = {}

    def simplify(self, size: Size) -> Size:
        """`size` without the atoms that guards have shown to equal something simpler."""
        if isinstance(size, int) or not self.equalities:
            return size
        if size not in self._simplified:
            self._simplified[size] = substitute(size, self.equalities)
        return self._simplified[size]

    def hint(self, size: Size) -> int:
        value = substitute(self.simplify(size), self.hints)
        assert isinstance(value, int)
        return value

    def decide(self, condition: Condition) -> bool | None:
        """Whether the condition holds for all requests, for none, or (None) for some."""
        difference = self.simplify(condition.left - condition.right)
        known = _decide(condition.relation, difference)
        return self._facts.get((condition.relation, difference)) if known is None else known

    def prove(self, condition: Condition) -> bool:
        return self.decide(condition) is True

    def guard(self, condition: Condition, usual: bool | None = None) -> bool:
        """Decide the condition for this variant, and record the decision."""
        holds = self.decide(condition)
        if holds is None:
            holds = self._holds(condition) if self.sampled or usual is None else usual
            self.assume(condition if holds else condition.negated())
        return holds

    def require(self, reason: str, *alternatives: Condition) -> None:
        """Refuse requests for which none of the alternatives holds."""
        answers = [self.decide(condition) for condition in alternatives]
        if any(answers) or any(guard.conditions == alternatives for guard in self.guards):
            return
        if None not in answers or (self.sampled and not any(map(self._holds, alternatives))):
            first = alternatives[0]
            if not self.sampled and symbols(first.left, first.right):
                raise NeedsRequestError  # it may hold where a size is 0, or where two names differ
            raise self.error(unmet(reason, self.hint(first.left), self.hint(first.right)))
        self.guards.append(Guard(alternatives, self.node, reason))
        if len(alternatives) == 1:
            self._learn(alternatives[0])

    def error(self, problem: str) -> Exception:
        """The error for sizes that cannot work: the request's fault if there is one."""
        if self.sampled:
            return InputError(f"{self.node}: {problem}.", "invalid_shape")
        if any(guard.requirement is None for guard in self.guards):
            return NeedsRequestError()  # the cause may be a guess that was made without one
        return ModelError(f"{self.node}: {problem}.")

    def assume(self, condition: Condition) -> None:
        self.guards.append(Guard((condition,), self.node))
        self._learn(condition)

    def _holds(self, condition: Condition) -> bool:
        return bool(_decide(condition.relation, self.hint(condition.left - condition.right)))

    def _learn(self, condition: Condition) -> None:
        difference = self.simplify(condition.left - condition.right)
        sides = (difference, -difference) if condition.relation in ("==", "!=") else (difference,)
        for side in sides:
            self._facts[condition.relation, side] = True
            self._facts[_OPPOSITE[condition.relation], side] = False
        if condition.relation == "==" and (solved := self._solve(difference)):
            text, value = solved
            self.equalities = {
                key: substitute(old, {text: value}) for key, old in self.equalities.items()
            }
            self.equalities[text] = value
            self._simplified.clear()

    def _solve(self, zero: Size) -> tuple[str, Size] | None:
        """An atom that `zero == 0` expresses by the others: a compound or late one if possible."""
        if isinstance(zero, int):
            return None
        factor: Size = math.gcd(*(coefficient for _, coefficient in zero.terms))
        for atom in set(zero.terms[0][0]).intersection(*(monomial for monomial, _ in zero.terms)):
            if atom.low > 0:
                factor = factor * from_atom(atom)
        reduced = exact_quotient(zero, factor)
        assert reduced is not None
        order = {name: position for position, name in enumerate(self.hints)}
        candidates = []
        for monomial, coefficient in terms(reduced):
            if len(monomial) != 1 or abs(coefficient) != 1:
                continue
            atom = monomial[0]
            value = from_atom(atom) - reduced * coefficient
            if atom.text not in (str(value) if atom.operation else symbols(value)):
                simple = isinstance(value, int) or as_atom(value) is not None
                rank = (bool(atom.operation), simple, order.get(atom.text, 0))
                candidates.append((rank, atom.text, value))
        if not candidates:
            return None
        _, text, value = max(candidates, key=lambda candidate: candidate[:2])
        return text, value


def unmet(reason: str, left: int, right: int) -> str:
    """A requirement's message, with the two sizes that it compared."""
    return reason.format(left, right)
