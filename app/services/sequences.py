"""Sequences: callers' runs that share state. The executor has the state; this has the rules.

A sequence has a value of its own for each variable that was started in it. A run starts and ends
only the variables that its graph writes, and the sequence is open while anything in it is.
"""

import asyncio
import itertools
import time
from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass, field

from app.errors import GraphkilnError, NotFoundError
from app.services.catalog import Catalog, Edit
from app.services.errors import BusyError, ConflictError
from app.services.records import Page, Window
from app.workers import messages
from app.workers.cluster import Device
from app.workers.errors import TransferError
from app.workers.wiring import SEQUENCE_LOST


@dataclass(frozen=True)
class SequenceInfo:
    id: str
    runs: int
    idle_seconds: float


@dataclass(frozen=True)
class SequenceAccess:
    """What one run asks of its sequence. `reads` and `writes` have names of variables."""

    graph: str
    reads: Set[str]
    writes: Set[str]
    start: bool
    end: bool


@dataclass
class _StartedVariable:
    handle: int
    """Identifies its value in the executor."""
    device: Device | None = None
    """Where the run that started it went."""

    def release(self) -> None:
        if self.device:
            self.device.executor.notify(messages.EndSequence(self.handle))


@dataclass(frozen=True)
class RunState:
    """The started variables that one run reads or writes, by name."""

    variables: dict[str, _StartedVariable]

    @property
    def handles(self) -> dict[str, int]:
        return {name: variable.handle for name, variable in self.variables.items()}

    def find_device(self) -> Device | None:
        """Return the device that has their values, or None if they have none yet."""
        devices = {v.device: name for name, v in self.variables.items() if v.device}
        if len(devices) > 1:
            locations = ", ".join(f"{name!r} is on {device}" for device, name in devices.items())
            raise ConflictError(
                f"The state that a run uses must be on one device: {locations}.", "wrong_device"
            )
        return next(iter(devices), None)

    def set_device(self, device: Device) -> None:
        for variable in self.variables.values():
            variable.device = device


@dataclass
class _OpenSequence:
    variables: dict[str, _StartedVariable] = field(default_factory=dict)
    lost_variables: set[str] = field(default_factory=set)
    """Closed by a failure. A step must not silently read their stored values instead."""
    readers: set[str] = field(default_factory=set)
    """The started graphs that write no variable."""
    runs: int = 0
    idle_since: float | None = None
    expiry: asyncio.TimerHandle | None = None

    @property
    def is_empty(self) -> bool:
        return not (self.variables or self.readers)

    def close_variables(self, names: Iterable[str]) -> None:
        for name in self.variables.keys() & names:
            self.variables.pop(name).release()

    def close(self, access: SequenceAccess) -> None:
        """Close what a start with this `access` opens."""
        self.close_variables(access.writes)
        self.readers.discard(access.graph)

    def discard_variables(self, names: Set[str]) -> None:
        self.close_variables(names)
        self.lost_variables |= names

    def find_missing_variables(self, access: SequenceAccess) -> Set[str]:
        """Return the variables that must be started before a step with this `access`."""
        has_state = access.graph in self.readers or access.reads & self.variables.keys()
        if not (access.writes or has_state):
            return access.reads
        return (access.writes - self.variables.keys()) | (access.reads & self.lost_variables)


class Sequences:
    def __init__(self, catalog: Catalog, most: int, keep_seconds: float) -> None:
        self._catalog = catalog
        self._handles = itertools.count(1)
        self._most = most
        self._keep_seconds = keep_seconds
        self._open: dict[tuple[str, str], _OpenSequence] = {}
        catalog.subscribe(self._end_deleted)

    def page(self, session: str, window: Window) -> Page[SequenceInfo]:
        self._catalog.session(session)
        now = time.monotonic()
        found = [
            SequenceInfo(name, each.runs, now - (each.idle_since or now))
            for (owner, name), each in self._open.items()
            if owner == session
        ]
        return Page(window.of(found), len(found))

    def delete(self, session: str, name: str) -> None:
        self._catalog.session(session)
        self._end((session, name), self._find((session, name)))

    @contextmanager
    def step(self, session: str, name: str, access: SequenceAccess) -> Iterator[RunState]:
        """Around one run, which has the sequence's turn."""
        key = (session, name)
        sequence = self._start(key, access) if access.start else self._resume(key, access)
        used = sequence.variables.keys() & (access.reads | access.writes)
        state = RunState({variable: sequence.variables[variable] for variable in used})
        if sequence.expiry:
            sequence.expiry.cancel()
        sequence.idle_since = None
        try:
            yield state
        except BaseException as error:
            # A run that was abandoned, or whose response was lost, may have written its variables.
            is_clean = isinstance(error, GraphkilnError) and not isinstance(error, TransferError)
            if isinstance(error, GraphkilnError) and error.code == SEQUENCE_LOST:
                sequence.discard_variables(used)
            if access.start:
                sequence.close(access)
            if access.start or not is_clean:
                sequence.discard_variables(access.writes)
            raise
        else:
            sequence.runs += 1
            if access.end:
                sequence.close(access)
        finally:
            self._finish_step(key, sequence, state)

    def _finish_step(self, key: tuple[str, str], sequence: _OpenSequence, state: RunState) -> None:
        if self._open.get(key) is not sequence:
            # Deleted during the run, which may have reached the executor only after that.
            for variable in state.variables.values():
                variable.release()
        elif sequence.is_empty:
            self._end(key, sequence)
        else:
            sequence.idle_since = time.monotonic()
            loop = asyncio.get_running_loop()
            sequence.expiry = loop.call_later(self._keep_seconds, self._end, key, sequence)

    def _start(self, key: tuple[str, str], access: SequenceAccess) -> _OpenSequence:
        if sequence := self._open.get(key):
            sequence.close(access)
            if sequence.is_empty:
                self._end(key, sequence)
        if key not in self._open and len(self._open) >= self._most:
            raise BusyError(
                f"{self._most:,} sequences are open (GRAPHKILN_MAX_SEQUENCES). End some.",
                "too_many_sequences",
            )
        sequence = self._open.setdefault(key, _OpenSequence())
        sequence.lost_variables -= access.reads | access.writes
        for name in access.writes:
            sequence.variables[name] = _StartedVariable(next(self._handles))
        if not access.writes:
            sequence.readers.add(access.graph)
        return sequence

    def _resume(self, key: tuple[str, str], access: SequenceAccess) -> _OpenSequence:
        sequence = self._find(key)
        if missing := sequence.find_missing_variables(access):
            raise NotFoundError(
                f"The sequence {key[1]!r:.140} is not open for the variables "
                f"{sorted(missing)!r:.500}: they were never started in it, have ended, or were "
                "lost. Start it with sequence_start on a graph that writes them.",
                "sequence_not_found",
            )
        return sequence

    def _find(self, key: tuple[str, str]) -> _OpenSequence:
        if key not in self._open:
            raise NotFoundError(
                f"The sequence {key[1]!r:.140} is not open: it was never started, has ended, was "
                f"idle for {self._keep_seconds:g} s, had a run abandoned, or was lost in a "
                "restart. Start it with sequence_start.",
                "sequence_not_found",
            )
        return self._open[key]

    def _end(self, key: tuple[str, str], ended: _OpenSequence) -> None:
        if ended.expiry:
            ended.expiry.cancel()
        del self._open[key]
        ended.close_variables(list(ended.variables))

    def _end_deleted(self, edit: Edit) -> None:
        deleted = {name for name, session in edit.sessions.items() if session is None}
        for key in [key for key in self._open if key[0] in deleted] if deleted else ():
            self._end(key, self._open[key])
