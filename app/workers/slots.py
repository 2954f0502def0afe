"""In the executor: one open program, who is using it, and how quickly it runs."""

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, assert_never

from app.compiler.dtypes import Array
from app.runtime.budget import BudgetFullError
from app.runtime.device import Device, DeviceLostError
from app.runtime.jit import NeedsCompile, VariantRequest
from app.runtime.program import Program
from app.runtime.reports import DebugFlag
from app.workers import messages
from app.workers.errors import Fault
from app.workers.messages import Command, Message, Open, Reply
from app.workers.ranges import Claim
from app.workers.residency import Residency
from app.workers.wiring import StoredValue

_QUICK_NS = 250_000
"""A run this short is done sooner than another thread could be woken for it."""
_BATCH_NS = 50_000_000
"""A batch longer than this saves nothing more, and keeps urgent requests waiting."""

_tick = itertools.count(1).__next__


class Slot:
    """Runs and queries share the program (`with slot as program`); an unload has it alone."""

    def __init__(
        self,
        opened: Open,
        residency: Residency,
        notify: Callable[[Message], None],
        device: Device | None = None,
    ) -> None:
        self._opened = opened
        self.residency = residency
        self.quota = opened.quota
        self.device = device or residency.device
        self._notify = notify
        self._program: Program | None = None
        self._cache_hit = opened.cache_hit
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self.users = 0
        self.last_used = 0
        self._alone = False
        self._loading = threading.Lock()
        self.loaded = False
        self._claims: list[Claim] = []
        self._stored: tuple[tuple[StoredValue, ...], list[Array]] = ((), [])
        self.batching = opened.setup.batching
        self.instances = opened.instances
        self.quick_bytes = -1
        """Inputs of up to this size are expected to run quickly."""
        self.batch_bytes = 0
        """The most input bytes that one batch should have; 0 while none may form."""
        self.max_batch: int | None = None
        self.batch_sizes: frozenset[int] | None = None

    def __enter__(self) -> Program:
        with self._lock:
            while self._alone:
                self._changed.wait()
            if self._program is None:
                cache, device = self.residency.cache, self.device
                self._program = Program(
                    self._opened.source, cache, device, self.hot, self._cache_hit
                )
            self.users += 1
            self.last_used = _tick()
            return self._program

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self.users -= 1
            if self._alone:
                self._changed.notify_all()

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        with self._lock:
            self._changed.wait_for(lambda: not self._alone)
            self._alone = True
            self._changed.wait_for(lambda: not self.users)
        try:
            yield
        finally:
            with self._lock:
                self._alone = False
                self._changed.notify_all()

    def hot(self, request: VariantRequest) -> None:
        self._notify(messages.Hot(self._opened.program, request))

    def load(self, program: Program) -> None:
        with self._loading:
            if self.loaded:
                return
            ranges, spans = (
                self.residency.ranges,
                (self._opened.setup.const, self._opened.setup.fixed),
            )
            claims = [Claim(span, True, self.unload) for span in spans if span]
            ranges.take(claims)
            try:
                if claims:
                    program.place(*(ranges.view(span) if span else None for span in spans))
                program.load()
            except BaseException:
                ranges.release(claims)
                raise
            self._claims = claims
            self._set_loaded(True)

    def stored(self, values: tuple[StoredValue, ...]) -> list[Array]:
        """The values of its variables. The last ones stay mapped while it is loaded."""
        known, arrays = self._stored
        if values != known:
            arrays = list(map(self.residency.states.stored, values))
            self._stored = values, arrays
        return arrays

    def unload(self, *, forget: bool = False) -> None:
        with self._exclusive():
            if self._program is not None:
                self._program.place(None, None)
            self.residency.ranges.release(self._claims)
            self._claims, self._stored = [], ((), [])
            if forget and self._program is not None:
                self._program.close()
                self._program = None
            self.quick_bytes = -1
            self._set_loaded(False)

    def _set_loaded(self, loaded: bool) -> None:
        self.loaded = loaded
        (self.residency.loaded.add if loaded else self.residency.loaded.discard)(self)
        self._notify(messages.Residency(self._opened.program, loaded))

    def record(self, program: Program, size: int, nanoseconds: int) -> None:
        """Learn from a run on `size` input bytes, timed without its waits for a core."""
        if nanoseconds < _QUICK_NS:
            # Beyond what was seen, or a batch that the threads always share would never be tried.
            self.quick_bytes = max(self.quick_bytes, size * min(4, _QUICK_NS // (nanoseconds + 1)))
        else:
            self.quick_bytes = min(self.quick_bytes, size - 1)
        if self.batching and program.batchable:
            self.max_batch, self.batch_sizes = program.max_batch, program.batch_sizes
            self.batch_bytes = size * _BATCH_NS // (nanoseconds + 1)
        else:
            self.batch_bytes = 0

    def answer(self, command: Command) -> Reply:
        try:
            return messages.Answer(
                command.id, self.residency.with_room(lambda: self._perform(command), self)
            )
        except Exception as error:
            return failure(command.id, error)

    def _perform(self, command: Command) -> Any:
        if isinstance(command, messages.Unload):
            return self.unload()
        if isinstance(command, messages.Adopt) and command.request is None:
            self._cache_hit = False
            return self.unload(forget=True)
        with self as program:
            match command:
                case messages.Load():
                    return self.load(program)
                case messages.Adopt(request=request):
                    assert request is not None
                    with suppress(BudgetFullError):  # A faster variant is not worth an unload.
                        program.adopt(request)
                    return None
                case messages.Summarize():
                    return program.summary()
                case messages.Dump(flags=flags):
                    if DebugFlag.PROFILE in flags:
                        self.load(program)
                    return program.debug(flags)
                case messages.DescribeNode(name=name):
                    return program.node(name)
                case messages.DescribeTask(task=task):
                    return program.task(task)
                case messages.DescribeGears():
                    return messages.GearReport(program.last_gear, program.gear_outputs())
                case _:
                    assert_never(command)


def failure(call: int, error: Exception) -> Reply:
    if isinstance(error, DeviceLostError):
        raise error  # Any call in flight may be the cause, so it counts as a crash.
    if isinstance(error, NeedsCompile):
        return messages.Missed(call, error.request)
    return messages.CallFailed(call, Fault.of(error))
