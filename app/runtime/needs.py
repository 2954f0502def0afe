"""The memory that a graph needs at worst, and how it is laid out in ranges that a caller gives."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import suppress

from app.compiler.engine import THREADS
from app.compiler.formulas import Interval, evaluate, evaluate_bounds
from app.compiler.sizes import LARGEST_DIMENSION, bounds
from app.compiler.slices import SliceStart
from app.compiler.variant import Variant
from app.runtime.jit import MemoryNeeds
from app.runtime.records import ALTERNATIVE, GENERIC, Layout, VariantRecord, slice_folder

_Case = tuple[int, int, dict[str, int]]


class _UnboundedError(Exception):
    pass


def fixed_bytes(variant: Variant) -> int:
    """No request's sizes change it."""
    plan = variant.plan
    return evaluate(plan.formulas, {**variant.hints, str(THREADS): 1})[plan.fixed_bytes]


def plan_memory(
    key: str, start: SliceStart, ahead: Mapping[str, VariantRecord]
) -> tuple[MemoryNeeds, Layout]:
    """`ahead` has the variants that were compiled ahead. Gears bound a graph that ranges do not."""
    files = {file.name: file.bytes for record in ahead.values() for file in record.weights}
    fixed = {name: fixed_bytes(record.variant) for name, record in ahead.items()}
    totals, layout = (
        (sum(files.values()), sum(fixed.values())),
        Layout(*map(_stacked, (files, fixed))),
    )
    gears = [record.variant for record in ahead.values() if record.kind == "gear"]
    reason = ""
    for roots in ([None, *gears], gears):
        walk = _Walk(key, ahead)
        try:
            cases = [case for root in roots for case in walk.cases(start, {}, root)]
        except _UnboundedError as error:
            reason = str(error)
            continue
        if cases:
            size, _, sizes = max(cases, key=lambda case: case[0])
            return MemoryNeeds(*totals, size, max(case[1] for case in cases), sizes), layout
    return MemoryNeeds(*totals, unbounded=reason), layout


def _stacked(sizes: Mapping[str, int]) -> dict[str, int]:
    return dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0), strict=False))


class _Walk:
    def __init__(self, key: str, ahead: Mapping[str, VariantRecord]) -> None:
        self._key, self._ahead = key, ahead
        self._tried: set[object] = set()

    def cases(
        self, start: SliceStart, known: Mapping[str, Interval], variant: Variant | None = None
    ) -> Iterator[_Case]:
        """For each slice from here on: its most bytes, their lower bound, and at which sizes.

        `known` bounds the sizes of the slice before, by their text, which labels this one's ports.
        """
        if variant is None:
            folder = slice_folder(self._key, start)
            record = self._ahead.get(f"{folder}/{GENERIC}")
            if record is None:
                raise _UnboundedError("a slice is compiled only when a request shows its sizes")
            variant = record.variant
            for name in (n for n in self._ahead if n.startswith(f"{folder}/{ALTERNATIVE}")):
                yield from self._alternative(name, start, known)
        symbols, plan = _symbol_bounds(start, variant, known), variant.plan
        intervals = evaluate_bounds(plan.formulas, {**symbols, str(THREADS): bounds(THREADS)})
        largest = [high for _, high in intervals]
        sizes = {name: high for name, (_, high) in symbols.items()}
        yield largest[plan.refreshable_bytes], plan.lower_bound(largest), sizes
        texts = (formula.text for formula in plan.formulas)
        by_text = dict(zip(texts, intervals, strict=True))
        for successor in variant.successors:
            yield from self.cases(successor, by_text)

    def _alternative(
        self, name: str, start: SliceStart, known: Mapping[str, Interval]
    ) -> Iterator[_Case]:
        """As far as it is bounded: a run that needs more than a memory base has borrows scratch."""
        variant = self._ahead[name].variant
        with suppress(_UnboundedError):
            case = (name, *_symbol_bounds(start, variant, known).values())
            if case not in self._tried:  # branches join again, so the ways to it can be many
                self._tried.add(case)
                yield from self.cases(start, known, variant)


def _symbol_bounds(
    start: SliceStart, variant: Variant, known: Mapping[str, Interval]
) -> dict[str, Interval]:
    symbols = {}
    for source in variant.symbols:
        port = start.ports[source.port]
        labels = port.values if source.from_value else port.shape
        label = labels[source.position] if labels else None
        earlier = known.get(label) if isinstance(label, str) else None
        low, high = earlier or (source.low, source.high)
        if min(high, source.high) >= LARGEST_DIMENSION:
            what = "element" if source.from_value else "axis"
            raise _UnboundedError(f"{what} {source.position} of {port.name!r} has no upper bound")
        symbols[source.name] = max(low, source.low), min(high, source.high)
    return symbols
