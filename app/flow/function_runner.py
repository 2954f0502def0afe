"""One instance of a function stage: its process, its deadline, and a new process when it dies."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial

from app.errors import GraphkilnError, RunError
from app.flow.errors import at_stage
from app.flow.function_starts import died, spawn, too_slow
from app.flow.hosts import Hosts
from app.flow.memory import Shares, share_of
from app.flow.plan import value_name
from app.flow.repeats import Repeat, remade_by
from app.flow.station import Station
from app.flow.transactions import Transaction, Values, renamed
from app.flow.work import StageStats, Work
from app.workers import function_messages as messages
from app.workers.cluster import Device
from app.workers.errors import DeviceDownError, Fault, StateLostError, WorkerError
from app.workers.function_messages import FromFunction, FunctionSpec, Holding
from app.workers.process import Worker
from app.workers.tensors import Tensor

_WINDOW = 4
"""Enough for the process never to wait for the server."""
_REST_SECONDS = 1
_REPEATER_SECONDS = 10

Invoker = Callable[[str, list[Tensor], Transaction], Awaitable[list[Tensor]]]

logger = logging.getLogger("graphkiln")


@dataclass(frozen=True)
class Surroundings:
    station: Station
    stats: StageStats
    hosts: Hosts
    shares: dict[Device, Shares]
    invoke: Invoker
    holding: Holding


class FunctionRunner:
    """The process answers each message before it starts the next, so a death fails only one.

    With its node it is not the message that is at fault, so that goes to the next process.
    """

    def __init__(self, surroundings: Surroundings, instance: int) -> None:
        self.healthy = False
        self.restarts = 0
        self.started: asyncio.Future[GraphkilnError | None] = asyncio.Future()
        """How its first start went."""
        self._around = surroundings
        self._station = surroundings.station
        self.stage = surroundings.station.stage
        self.window = self.stage.window(_WINDOW)
        self.device: Device | None = None
        self._share: int | None = None
        self._seconds = self._start_seconds = 0.0
        self._emitted_count = self._repeated = 0
        """The messages that the first work has given, and those of them that will come again."""
        self._has_state = self._moving = False
        self._lost_state: StateLostError | None = None
        """For the next message."""
        self._instance = instance
        self._loop = asyncio.get_running_loop()
        self._works: deque[Work] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._verdict: GraphkilnError | None = None
        """Why the process was ended, or why it cannot start."""
        self._blameless = self._paused = self._closed = False
        self._invoking: asyncio.Future[list[Tensor]] | None = None
        self._repeater: FunctionRunner | None = None
        self._repeats = 0
        self.process: Worker | None = None
        self._start()

    @property
    def load(self) -> int:
        return self.window if self._moving else len(self._works)

    def submit(self, work: Work) -> None:
        if self.process is None:
            assert self._verdict is not None
            return self._fail(work, self._verdict)
        if lost := self._lost_state:
            self._lost_state = None
            work.blame(at_stage(self.stage.name, lost))
            if work.parts:
                return self._fail(work, lost)
        self._works.append(work)
        self._send(work)
        if len(self._works) == 1 and self.healthy:
            self._blameless = not self.process.alive
            self._watch(self._seconds)
        return None

    def follow_devices(self) -> None:
        """A process on a spare finishes what it has, and then makes way for one on a primary."""
        if self.device and self.process and self.process.alive:
            self._moving = self._around.hosts.is_relieved(self.stage.name, self.device)
            if self._moving and not self._works:
                self.kill(DeviceDownError(f"the function moved from the spare {self.device.id}."))

    def kill(self, verdict: GraphkilnError) -> None:
        if self.process and self.process.alive:
            self._verdict = verdict
            self.process.kill()

    def close(self) -> None:
        self._closed = True
        self._close_repeater()
        self._watch(None)
        if self.process:
            self.process.kill()

    def _start(self) -> None:
        stage, instance = self.stage, self._instance
        try:
            self.device = device = self._around.hosts.choose(stage.name, instance)
            self._share = share_of(self._around.shares, device, stage)
            self.process = process = spawn(
                stage, device.node, instance, self._share, self._receive, self._around.holding
            )
        except DeviceDownError as error:
            return self._cannot_start(error)
        except OSError as error:
            return self._cannot_start(WorkerError(f"no process can be started: {error}"))
        self._verdict = None
        self._seconds = stage.node.timeout_seconds or device.node.config.max_run_seconds
        self._start_seconds = max(self._seconds, device.node.config.max_run_seconds)
        process.ended.add_done_callback(lambda _: self._ended(process))
        for work in self._works:
            self._send(work)
        return self._watch(self._start_seconds)

    def _send(self, work: Work) -> None:
        assert self.process is not None
        inputs = [renamed(tensor, port) for part in work.parts for port, tensor in part.items()]
        transaction = work.transaction
        self.process.send(messages.Apply(transaction.id, transaction.timestamp, inputs or None))

    def _watch(self, seconds: float | None) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None if seconds is None else self._loop.call_later(seconds, self._expire)

    def _expire(self) -> None:
        if not self.healthy:
            return self.kill(too_slow(self._start_seconds, "to start"))
        error = too_slow(self._seconds, "for one message (the stage's timeout_seconds)")
        if not self._paused:
            return self.kill(error)
        error.detail += " It was waiting for its earlier messages to be taken."
        self._works[0].blame(at_stage(self.stage.name, error))
        self._watch(self._seconds)
        return self._station.source.wake()

    def _receive(self, received: list[FromFunction]) -> None:
        for message in received:
            if isinstance(message, messages.Applied):
                self._applied(message)
            elif isinstance(message, messages.Emitted):
                self._emitted(message)
            elif isinstance(message, messages.Invoke):
                self._invoke(message)
            elif message.fault:
                self.kill(message.fault.error())
            else:
                self.healthy, self._has_state = True, message.has_state
                self._watch(self._seconds if self._works else None)
                if not self.started.done():
                    self.started.set_result(None)
        if self._moving:
            self.follow_devices()
        self._station.source.wake()

    def _values(self, work: Work, outputs: list[Tensor], index: int | None = None) -> Values:
        """`index` counts a generator's messages."""
        assert isinstance(self.stage.work, FunctionSpec)
        values = {value_name(self.stage.name, tensor.name): tensor for tensor in outputs}
        repeatable = not self._has_state and (index is None or self.stage.work.file is None)
        if self._around.holding.outputs and repeatable:
            remade_by(values, partial(self._repeat, work.transaction, work.parts, index or 0))
        return values

    async def _repeat(self, transaction: Transaction, parts: list[Values], index: int) -> Values:
        """In a process of its own: this one may be waiting for the stage that needs the answer."""
        if self._repeater is None:
            self._repeater = FunctionRunner(
                replace(self._around, holding=Holding()), self._instance
            )
        self._repeats += 1
        try:
            self._repeater.submit(work := Repeat(transaction, parts, index))
            return await work.answer
        finally:
            self._repeats -= 1
            self._loop.call_later(_REPEATER_SECONDS, self._close_repeater)

    def _close_repeater(self) -> None:
        if self._repeater and (self._closed or not self._repeats):
            self._repeater.close()
            self._repeater = None

    def _next(self) -> Work:
        self._emitted_count = self._repeated = 0
        return self._works.popleft()

    def _applied(self, applied: messages.Applied) -> None:
        work, stats = self._next(), self._around.stats
        self._watch(self._seconds if self._works else None)
        stats.busy_ns += applied.busy_ns
        if applied.fault:
            return self._fail(work, applied.fault.error())
        stats.runs += bool(work.parts)
        return work.finish(self._values(work, applied.outputs) or None)

    def _fail(self, work: Work, error: GraphkilnError) -> None:
        self._around.stats.failures += 1
        work.fail(at_stage(self.stage.name, error))

    def _emitted(self, emitted: messages.Emitted) -> None:
        if self._repeated:
            self._repeated -= 1
        elif emitted.outputs:
            work, index = self._works[0], self._emitted_count
            self._emitted_count += 1
            work.emit(self._values(work, emitted.outputs, index))
        if emitted.waits:
            self._paused = True
            self._station.paused.append(partial(self._go_on, self.process, self._works[0]))

    def _go_on(self, process: Worker | None, work: Work) -> bool:
        if process is None or process is not self.process:
            return True
        station = self._station
        message = work.members[0]
        # A retried message may be queued behind this work, so waiting for it could deadlock.
        awaits_retry = message.lane and message.lane[0].is_retried
        holds_too_many = len(message.held) >= station.depth and not awaits_retry
        behind = holds_too_many or work.transaction.congested
        waits = not isinstance(work, Repeat) and (behind or not station.source.has_room())
        if work.wanted and waits:
            return False
        self._paused = False
        process.send(messages.Resume(work.wanted))
        return True

    def _invoke(self, invoke: messages.Invoke) -> None:
        process, work = self.process, self._works[0]
        assert process is not None

        def answer(done: asyncio.Future[list[Tensor]]) -> None:
            error = None if done.cancelled() else done.exception()
            if isinstance(error, Exception):
                process.send(messages.Invoked([], Fault.of(error)))
            elif not done.cancelled():
                process.send(messages.Invoked(done.result(), None))

        async def call() -> list[Tensor]:
            if not work.wanted:
                raise RunError("its transaction has ended.")
            return await self._around.invoke(invoke.key, invoke.inputs, work.transaction)

        self._invoking = asyncio.ensure_future(call())
        self._invoking.add_done_callback(answer)

    def _ended(self, process: Worker) -> None:
        if self._invoking:
            self._invoking.cancel()
        if self._closed:
            return
        error, was_healthy = self._verdict or died(process, self._share), self.healthy
        logger.warning("Stage %r: %s", self.stage.name, error.detail)
        self.healthy = self._paused = self._moving = False
        if isinstance(error, DeviceDownError):
            self._move(error, self._has_state and was_healthy)
        elif was_healthy:
            failed = self._next() if self._works and not self._blameless else None
            self._restart()
            if failed:
                self._fail(failed, error)
        else:
            self._cannot_start(error)
        self._station.source.wake()

    def _move(self, cause: DeviceDownError, had_state: bool) -> None:
        """Repeat the work elsewhere. Only a built-in is known to yield the same messages again."""
        assert isinstance(self.stage.work, FunctionSpec)
        lost = StateLostError(f"its state was lost: {cause.detail}") if had_state else None
        repeatable = not lost and (not self._emitted_count or self.stage.work.file is None)
        failed = self._next() if self._works and not repeatable else None
        self._repeated = self._emitted_count
        self._restart()
        if failed:
            self._fail(failed, lost or cause)
        elif lost:
            self._lost_state = lost

    def _restart(self) -> None:
        self._blameless = False
        if not self._closed:
            self.restarts += 1
            self._start()

    def _cannot_start(self, error: GraphkilnError) -> None:
        """Until the next try, messages fail at once instead of waiting for one each."""
        self.process, self._verdict = None, error
        self._watch(None)
        while self._works:
            self._fail(self._next(), error)
        if self.started.done():
            self._loop.call_later(_REST_SECONDS, self._restart)
        else:
            self.started.set_result(at_stage(self.stage.name, error))
