"""Decides what is compiled before a request needs it.

That is the generic variant of each slice, and then its alternatives: the variants for the other
branch of an If, and for a selection that is empty.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from app.compiler.engine import THREADS
from app.compiler.formulas import evaluate
from app.compiler.importer.ports import NeedsRequestError
from app.compiler.slices import Port, SliceStart
from app.compiler.variant import CompiledGuard, Variant
from app.errors import ModelError
from app.runtime.jit import digest_of
from app.runtime.matching import holds
from app.runtime.records import ALTERNATIVE, GENERIC, VariantRecord, slice_folder

_MOST_ALTERNATIVES = 15
"""Of one slice."""
_SPARE_NODES = 2000
"""Alternatives may import as many nodes as the variants before them did, and this many more."""
_NODES_PER_VARIANT = 20
"""What a variant costs to compile besides its nodes."""

Ensure = Callable[[str, str, SliceStart], VariantRecord]
"""Gives the generic variant of that name, for that cause, and compiles it if need be."""


@dataclass(frozen=True)
class _Alternative:
    home: SliceStart
    start: SliceStart
    """`home`, with what this variant assumes."""
    cause: str
    settled: int = 0
    """How many of the first guards its own alternatives must keep."""


class Ahead:
    def __init__(self, key: str, ensure: Ensure) -> None:
        self._key, self._ensure = key, ensure
        self.variants: dict[str, VariantRecord] = {}
        self.unfinished: dict[SliceStart, None] = {}
        """The slices that wait for a request, as a whole or for a branch of an If."""
        self._reached: set[SliceStart] = set()
        self._branches: deque[_Alternative] = deque()
        self._empties: deque[_Alternative] = deque()
        self._spent = 0

    def compile(self, starts: Iterable[SliceStart]) -> None:
        """The generic variant of each slice from these on, as far as that needs no request."""
        pending = list(starts)
        for start in pending:
            if start in self._reached:
                continue
            self._reached.add(start)
            try:
                pending += self._add(GENERIC, _Alternative(start, start, "it was compiled ahead"))
            except NeedsRequestError:
                self.unfinished[start] = None

    def compile_alternatives(self) -> None:
        """Those of the slices so far, and what follows them. Branches go first."""
        limit = 2 * self._spent + _SPARE_NODES
        tried: dict[SliceStart, set[SliceStart]] = {}
        while queue := self._branches or self._empties:
            other = queue.popleft()
            own = tried.setdefault(other.home, set())
            if other.start in own:
                continue
            own.add(other.start)
            is_done = len(own) <= _MOST_ALTERNATIVES and self._spent < limit and self._try(other)
            if not is_done and queue is self._branches:
                self.unfinished[other.home] = None

    def _try(self, other: _Alternative) -> bool:
        """It may be one that no request can take. One that does is told what is wrong."""
        try:
            self.compile(self._add(ALTERNATIVE + digest_of(other.start)[:8], other))
        except (NeedsRequestError, ModelError):
            return False
        return True

    def _add(self, variant_id: str, wanted: _Alternative) -> tuple[SliceStart, ...]:
        """Returns the slices that follow it."""
        name = f"{slice_folder(self._key, wanted.home)}/{variant_id}"
        self._spent += _NODES_PER_VARIANT
        self._empties += _empty_selections(wanted)  # even if this one cannot be compiled
        record = self.variants[name] = self._ensure(name, wanted.cause, wanted.start)
        self._spent += len(record.variant.native_nodes)
        self._branches += _other_branches(wanted, record.variant)
        return record.variant.successors


def _empty_selections(base: _Alternative) -> Iterator[_Alternative]:
    for label in dict.fromkeys(port.selection for port in base.start.ports if port.selection):
        ports = tuple(_emptied(p) if p.selection == label else p for p in base.start.ports)
        names = [port.name for port in ports if port not in base.home.ports]
        cause = f"it was compiled ahead, for when nothing is selected in {names}"
        yield replace(base, start=replace(base.start, ports=ports), cause=cause)


def _emptied(port: Port) -> Port:
    shape = tuple(0 if size == port.selection else size for size in port.shape or ())
    return replace(port, shape=shape, selection=None)


def _other_branches(base: _Alternative, variant: Variant) -> Iterator[_Alternative]:
    """One for each guard of an If. It is steered by a made-up value that fails the guard."""
    guards = [g for g in variant.guards if g.node.startswith("If node ") and not g.requirement]
    for number, guard in list(enumerate(guards))[base.settled :]:
        if hints := _failing(variant, guard, guards[:number]):
            guesses = tuple(sorted({**dict(base.start.guesses), **hints}.items()))
            cause = f"it was compiled ahead, for when `{guard.text} at {guard.node}` fails"
            yield _Alternative(base.home, replace(base.start, guesses=guesses), cause, number + 1)


def _failing(
    variant: Variant, guard: CompiledGuard, kept: Sequence[CompiledGuard]
) -> dict[str, int] | None:
    """Another value for one symbol, with which `guard` fails and those in `kept` still hold."""

    def sizes(change: Mapping[str, int]) -> list[int]:
        return evaluate(variant.plan.formulas, {**variant.hints, str(THREADS): 1, **change})

    usual, (left, _, right) = sizes({}), guard.conditions[0]
    gap = abs(usual[left] - usual[right])
    for symbol in (symbol for symbol in variant.symbols if symbol.name in guard.text):
        hint = variant.hints[symbol.name]
        near = (hint + sign * step for step in (gap, gap + 1) for sign in (-1, 1))
        for value in (*near, 0, 1, 2, 8 * hint):
            if symbol.low <= value <= symbol.high:
                tried = sizes({symbol.name: value})
                if not holds(guard, tried) and all(holds(each, tried) for each in kept):
                    return {symbol.name: value}
    return None
