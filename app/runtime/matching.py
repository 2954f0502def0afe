"""Checks a variant's guards against a request."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

from app.compiler.engine import THREADS
from app.compiler.formulas import evaluate
from app.compiler.guards import unmet
from app.compiler.sizes import shape_text
from app.compiler.slices import Observed, Port
from app.compiler.variant import CompiledGuard, PortPattern, Variant
from app.errors import InputError

_RELATIONS = {"==": operator.eq, "!=": operator.ne, ">=": operator.ge, "<": operator.lt}


@dataclass(frozen=True)
class Match:
    symbols: dict[str, int]
    sizes: list[int]
    """The value of each slot of the plan."""


def pattern_text(variant: Variant, port: Port, pattern: PortPattern) -> str:
    def text(slots: Sequence[int]) -> str:
        return shape_text(variant.plan.formulas[slot].text for slot in slots)

    values = "" if pattern.values is None else f" and holds {text(pattern.values)}"
    return f"{port.name} is {pattern.dtype}{text(pattern.shape)}{values}"


def holds(guard: CompiledGuard, sizes: Sequence[int]) -> bool:
    return any(_RELATIONS[relation](sizes[a], sizes[b]) for a, relation, b in guard.conditions)


def match(
    variant: Variant, ports: Sequence[Port], seen: Sequence[Observed], threads: int = 1
) -> Match | str:
    """The sizes, or the expectation that failed. A failed requirement is an InputError."""
    checked = [(port, p, s) for port, p, s in zip(ports, variant.patterns, seen, strict=True) if p]
    for port, pattern, given in checked:
        enough = pattern.values is None or len(given.bits or ()) == len(pattern.values)
        if given.dtype != pattern.dtype or len(given.shape) != len(pattern.shape) or not enough:
            return pattern_text(variant, port, pattern)
    symbols = {str(THREADS): threads}
    for source in variant.symbols:
        given = seen[source.port]
        value = symbols[source.name] = ((given.bits or ()) if source.from_value else given.shape)[
            source.position
        ]
        if not source.low <= value <= source.high:
            return (
                f"{source.name} >= {source.low}"
                if value < source.low
                else f"{source.name} <= {source.high}"
            )
    sizes = evaluate(variant.plan.formulas, symbols)
    for port, pattern, given in checked:
        shape, values = (
            tuple(sizes[slot] for slot in slots or ()) for slots in (pattern.shape, pattern.values)
        )
        if shape != given.shape or (values and values != given.bits):
            return pattern_text(variant, port, pattern)
    for guard in variant.guards:
        if not holds(guard, sizes):
            if guard.requirement is None:
                return f"{guard.text} at {guard.node}"
            left, _, right = guard.conditions[0]
            shapes = ", ".join(f"{port.name!r} {list(given.shape)}" for port, _, given in checked)
            problem = unmet(guard.requirement, sizes[left], sizes[right])
            raise InputError(f"{guard.node}: {problem}. The shapes were {shapes}.", "invalid_shape")
    return Match(symbols, sizes)
