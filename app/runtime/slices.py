"""A slice at run time: its variants, the choice among them, and which shapes have proved hot."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from app.compiler.options import CompileOptions
from app.compiler.slices import LARGEST_SIZE_TENSOR, Observed, SliceStart, observe
from app.compiler.variant import Variant
from app.errors import InputError
from app.runtime.cache import CompileCache
from app.runtime.device import DamagedError
from app.runtime.jit import NeedsCompile, VariantRequest
from app.runtime.loaded import Binding, LoadedVariant
from app.runtime.matching import Match, match
from app.runtime.placement import Placement
from app.runtime.records import (
    ALTERNATIVE,
    FOR_REQUEST,
    GENERIC,
    VariantRecord,
    slice_folder,
    specialized_name,
)

HOT_RUNS = 50
_MOST_HOT_RUNS = 64 * HOT_RUNS
_REMEMBERED_SHAPES = 256
_NOT_A_TENSOR = np.zeros(1, np.uint8)
_tick = itertools.count(1).__next__


@dataclass
class Context:
    """What all slices of a program share."""

    key: str
    options: CompileOptions
    cache: CompileCache
    placement: Placement
    on_hot: Callable[[VariantRequest], None] | None
    slices: dict[SliceStart, Slice] = field(default_factory=dict)
    lock: threading.RLock = field(default_factory=threading.RLock)
    """Held to change a slice, and never during a run."""
    compiled: set[str] = field(default_factory=set)
    """The names of all variants that it has had."""

    def slice_at(self, start: SliceStart) -> Slice:
        if start not in self.slices:
            self.slices[start] = Slice(self, start)
        return self.slices[start]


@dataclass(eq=False, slots=True)
class Entry:
    name: str
    record: VariantRecord
    generic: Variant
    """Its own variant, or the one that it is specialised from: that says what comes after it."""
    loaded: LoadedVariant | None = None
    hits: int = 0
    last_used: int = 0

    @property
    def id(self) -> str:
        return self.name.rpartition("/")[2]

    @property
    def stays(self) -> bool:
        return self.id == GENERIC or self.id.startswith(ALTERNATIVE) or self.record.kind == "gear"

    @property
    def following(self) -> SliceStart | None:
        return self.record.variant.following and self.generic.following


@dataclass(slots=True)
class Choice:
    """The variant that answers one set of shapes."""

    entry: Entry
    variant: Variant
    match: Match
    seen: list[Observed]
    binding: Binding
    bodies: list[Slice]
    following: Slice | None
    is_plain: bool
    """Whether the binding is all there is to run."""
    runs_until_hot: int
    generic: Variant | None = None
    last_used: int = 0


class Slice:
    def __init__(self, context: Context, start: SliceStart) -> None:
        self._context, self.start = context, start
        self._names = [port.name for port in start.ports]
        self._folder = slice_folder(context.key, start)
        self._choices: dict[tuple[object, ...], Choice] = {}
        self._value_ports: list[int] = []
        """The ports whose elements some variant's guards read. It is replaced, never changed."""
        self._hot_runs = HOT_RUNS
        self.entries: list[Entry] = []
        """In the order in which they are tried."""
        self.last: Choice | None = None
        self.check: Callable[[dict[str, Any]], None] = lambda _: None
        """It sees only shapes that are new."""
        self.read_ahead()

    def read_ahead(self) -> None:
        """Take the variants that were compiled without a request, or else the last one used."""
        stored = self._unread()
        ahead = [name for name in stored if not name.startswith(f"{self._folder}/{FOR_REQUEST}")]
        for entry in self._read(ahead if ahead or self.entries else stored[:1]):
            self._add(entry)

    def choose(self, values: dict[str, Any], batched: bool = False) -> tuple[Choice, list[Any]]:
        """The variant for these values, and its inputs.

        A batch never proves hot: its size is chance, and each size would take a variant's place.
        """
        arrays: list[Any] = []
        key: tuple[object, ...] = ()
        for name in self._names:
            value = values[name]
            if isinstance(value, np.ndarray):
                arrays.append(value if value.flags.c_contiguous else np.ascontiguousarray(value))
                key += (value.shape, value.dtype)
            else:
                arrays.append(_NOT_A_TENSOR)
                key += (None,)
        value_ports = self._value_ports
        for port in value_ports:
            key += (arrays[port].size <= LARGEST_SIZE_TENSOR and arrays[port].tobytes(),)
        choice = self._choices.get(key) or self._choose_anew(values, key, value_ports)
        self.last, entry = choice, choice.entry
        entry.hits += 1
        choice.last_used = entry.last_used = _tick()
        if not batched:
            choice.runs_until_hot = left = choice.runs_until_hot - 1
            if not left:
                self.report_hot(choice)
        return choice, arrays

    def _choose_anew(
        self, values: dict[str, Any], key: tuple[object, ...], value_ports: list[int]
    ) -> Choice:
        self.check(values)
        with self._context.lock:
            choice = self._bind([observe(values[name]) for name in self._names])
            if len(self._choices) >= _REMEMBERED_SHAPES:
                del self._choices[min(self._choices, key=lambda k: self._choices[k].last_used)]
            if value_ports is self._value_ports:  # or else the key lacks a port that now matters
                self._choices[key] = choice
        return choice

    def _bind(self, seen: list[Observed]) -> Choice:
        context, failures = self._context, []
        for entry in self._candidates():
            variant = entry.record.variant
            found = match(variant, self.start.ports, seen, context.placement.device.threads)
            if isinstance(found, str):
                failures += [found] if entry.record.kind == "generic" else []
            elif loaded := self.load(entry):
                self._add(entry)
                bodies = [context.slice_at(loop.body) for loop in variant.loops]
                following = context.slice_at(entry.following) if entry.following else None
                is_plain = not (variant.aliases or variant.host or bodies)
                binding = loaded.bind(found.sizes)
                return Choice(
                    entry,
                    variant,
                    found,
                    seen,
                    binding,
                    bodies,
                    following,
                    is_plain,
                    self._hot_runs,
                )
        cause = f"the guard `{failures[0]}` failed" if failures else "the first request came"
        raise NeedsCompile(self._request(seen, False, cause))

    def _candidates(self) -> Iterator[Entry]:
        yield from self.entries
        yield from self._read(self._unread())

    def _unread(self) -> list[str]:
        known = {entry.name for entry in self.entries}
        return [name for name in self._context.cache.names_in(self._folder) if name not in known]

    def _read(self, names: Sequence[str]) -> Iterator[Entry]:
        for name in names:
            if record := self._context.cache.read(name, VariantRecord):
                yield Entry(name, record, record.variant)

    def _request(self, seen: Sequence[Observed], specialized: bool, cause: str) -> VariantRequest:
        sample = dict(zip(self._names, seen, strict=True))
        return VariantRequest(self._context.key, self.start, sample, specialized, cause)

    def load(self, entry: Entry) -> LoadedVariant | None:
        """None if its files are damaged. The variant is then forgotten, and so compiled again."""
        if entry.loaded is None:
            try:
                entry.loaded = LoadedVariant(entry.name, entry.record, self._context.placement)
            except DamagedError:
                self._context.cache.remove(entry.name)
                self._remove([entry])
        return entry.loaded

    def unload(self) -> None:
        self._remove([entry for entry in self.entries if entry.record.kind == "specialized"])
        self._choices, self.last = {}, None
        for entry in self.entries:
            entry.loaded = None

    def _add(self, entry: Entry) -> None:
        """Make it one of the entries, which may evict the one that was used least recently."""
        if entry in self.entries:
            return
        self._context.compiled.add(entry.name)
        entry.last_used = _tick()
        self.entries = sorted([*self.entries, entry], key=_precedence)
        read = {n for n, p in enumerate(entry.record.variant.patterns) if p and p.values}
        if not read.issubset(self._value_ports):
            self._choices, self._value_ports = {}, sorted(read.union(self._value_ports))
        self._forget_choices(lambda choice: self._accepts(entry, choice.seen))
        evictable = sorted((e for e in self.entries if not e.stays), key=lambda e: -e.last_used)
        evicted = evictable[max(self._context.options.max_variants, 1) :]
        if any(each.record.kind == "specialized" for each in evicted):
            # More shapes are hot than there are places, so make them take turns more slowly.
            self._hot_runs = min(2 * self._hot_runs, _MOST_HOT_RUNS)
        self._remove(evicted)

    def _remove(self, entries: Sequence[Entry]) -> None:
        self.entries = [entry for entry in self.entries if entry not in entries]
        self._forget_choices(lambda choice: choice.entry in entries)
        if self.last and self.last.entry in entries:
            self.last = None

    def _forget_choices(self, is_stale: Callable[[Choice], bool]) -> None:
        self._choices = {key: kept for key, kept in self._choices.items() if not is_stale(kept)}

    def _accepts(self, entry: Entry, seen: Sequence[Observed]) -> bool:
        try:
            return isinstance(match(entry.record.variant, self.start.ports, seen), Match)
        except InputError:
            return False

    def generic_for(self, choice: Choice) -> Variant | None:
        """The generic variant that answers these shapes, or that would but for a static one."""
        if choice.generic is None:
            generics = (entry for entry in self.entries if entry.record.kind == "generic")
            choice.generic = next(
                (e.generic for e in generics if self._accepts(e, choice.seen)), None
            )
        return choice.generic

    # Specialisation

    def report_hot(self, choice: Choice) -> None:
        """Ask for a static variant. Under `strict`, one variant gives all answers, bit for bit."""
        context, variant = self._context, choice.variant
        wanted = context.options.specialize and context.options.precision != "strict"
        dynamic = any(not source.from_value for source in variant.symbols) and variant.plan.outputs
        # A given range has no room for another variant's memory, and a body is specialised alone.
        possible = not (context.placement.is_given or variant.loops)
        if (
            context.on_hot
            and wanted
            and dynamic
            and possible
            and choice.entry.record.kind == "generic"
        ):
            seen = [
                each if number in self._value_ports else replace(each, bits=None)
                for number, each in enumerate(choice.seen)
            ]
            context.on_hot(self._request(seen, True, "these shapes proved hot"))

    def adopt_specialized(self, request: VariantRequest) -> None:
        """It stands in for a generic variant, so the slices that follow stay the same."""
        name, seen = specialized_name(request.key), list(request.sample.values())
        if any(entry.name == name for entry in self.entries):
            return
        generics = (e for e in self.entries if e.record.kind == "generic" and e.loaded)
        generic = next((e.generic for e in generics if self._accepts(e, seen)), None)
        record = self._context.cache.read(name, VariantRecord)
        if generic and record and _can_stand_in(record.variant, generic):
            entry = Entry(name, record, generic)
            if self.load(entry):
                self._add(entry)


def _precedence(entry: Entry) -> tuple[bool, bool]:
    """Static variants are tried first, and then the usual generic one."""
    return entry.record.kind == "generic", entry.id != GENERIC


def _can_stand_in(special: Variant, generic: Variant) -> bool:
    def interface(start: SliceStart | None) -> object:
        return start and ({port.name for port in start.ports}, {*start.finished}, {*start.branches})

    after = special.following
    return not special.loops and (not after or interface(after) == interface(generic.following))
