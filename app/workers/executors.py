"""The server's handle on a device's executor: calls, and a new process when it dies."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from app.runtime.jit import VariantRequest
from app.workers import messages
from app.workers.channel import encode_packet
from app.workers.errors import DeviceDownError, Fault, WorkerError
from app.workers.messages import Call, FromExecutor, Open, Reply, WorkerConfig
from app.workers.nodes import Node
from app.workers.process import Worker

CRASH_CODE = "executor_crashed"

_DEATHS_BEFORE_RUNNING_ALONE = 2
_REST_SECONDS = 1
_LONGEST_REST_SECONDS = 60
_HEARTBEAT_SECONDS = 1
_HEARTBEAT = messages.DescribeDevice(id=0, program=0)
"""The executor's reading thread answers it. No call has the id 0, so the reply is dropped."""
_UNRESPONSIVE_SECONDS = 5
_MIN_HUNG_SECONDS = 60

logger = logging.getLogger("graphkiln")


@dataclass(slots=True)
class _Pending:
    call: Call
    reply: asyncio.Future[Reply]
    deaths: int = 0


class Executor:
    """Calls outlive the process. One that has seen two deaths is tried alone, so that only the
    call which causes them fails. While the device is down, calls fail at once."""

    def __init__(
        self, device: str, node: Node, next_id: Callable[[], int], on_health: Callable[[], None]
    ) -> None:
        self.config = node.config
        self.next_id = next_id
        self._device, self._node, self._on_health = device, node, on_health
        self._loop = asyncio.get_running_loop()
        self._programs: dict[int, tuple[Open, Callable[[VariantRequest], None]]] = {}
        self._regions: dict[int, messages.OpenRegion] = {}
        self._closing: set[int] = set()
        self._sent: dict[int, _Pending] = {}
        self._held: deque[_Pending] = deque()
        self._alone: _Pending | None = None
        self._leaving = False
        self._stopped = False
        self._rest: float = _REST_SECONDS
        self.process: Worker | None = None
        self.failure: Fault | None = None
        """Why the device is down."""
        self.loaded: set[int] = set()
        self.restarts = 0
        self.runs = 0
        self._silent_seconds = 0
        """Counted in heartbeats, so that a pause of the server itself adds nothing."""
        self._heartbeat_timer = self._loop.call_later(_HEARTBEAT_SECONDS, self._check_heartbeat)

    @property
    def is_unresponsive(self) -> bool:
        """Whether the device is up, but no message has come from its executor for some seconds."""
        return not self.failure and self._silent_seconds > _UNRESPONSIVE_SECONDS

    @property
    def load(self) -> int:
        """The calls that have no reply yet."""
        return len(self._sent) + len(self._held)

    @property
    def programs(self) -> int:
        return len(self._programs)

    def start(self, config: WorkerConfig) -> None:
        """When its node has joined, or come back."""
        self.config = config
        if not self._node.alive:
            self._set_health(f"is down: node {self._node.number} is not in the cluster.")
        elif not self.restarts:  # Calls wait for its first executor, as on any new device.
            self._set_health(None)
        self._revive()

    def limit(self, program: Open) -> None:
        self._programs[program.program] = program, self._programs[program.program][1]
        self.notify(messages.Limit(program.program, program.instances))

    def open(self, program: Open, on_hot: Callable[[VariantRequest], None]) -> None:
        encode_packet([program])  # Raise now: every later process would be sent it too.
        self._programs[program.program] = program, on_hot
        self.notify(program)

    def open_region(self, region: messages.OpenRegion) -> None:
        self._regions[region.region] = region
        self.notify(region)

    def has_lost(self, region: int) -> bool:
        return region in self._regions and self._regions[region].lost

    def close_region(self, region: int) -> None:
        del self._regions[region]
        self.notify(messages.CloseRegion(region))

    def notify(self, notice: messages.Notice) -> None:
        """Tell the present process, if there is one."""
        if self.process:
            self.process.send(notice)

    async def ask(self, kind: type[Call], *arguments: Any) -> Any:
        """The answer to a call that concerns no program."""
        reply = await self.call(kind(self.next_id(), 0, *arguments))
        if isinstance(reply, messages.CallFailed):
            raise reply.fault.error()
        assert isinstance(reply, messages.Answer)
        return reply.value

    def close(self, program: int) -> None:
        """Free a program, once the abandoned calls that it may still have are over."""
        self._closing.add(program)
        self._close_unused()

    def call(self, call: Call) -> asyncio.Future[Reply]:
        pending = _Pending(call, self._loop.create_future())
        if self.failure:
            pending.reply.set_result(messages.CallFailed(call.id, self.failure))
        elif self.process and not self._held and not self._alone:
            self._sent[call.id] = pending
            self.process.send(call)
        else:
            self._held.append(pending)
            self._release_held()
        return pending.reply

    def cancel(self, call: int) -> None:
        if self.process and call in self._sent:
            self.process.send(messages.Cancel(call))

    async def stop(self) -> None:
        self._stopped = True
        self._heartbeat_timer.cancel()
        if process := self.process:
            process.kill()
            await process.ended

    def _check_heartbeat(self) -> None:
        """Ping an idle executor. Replace one that is silent for longer than any run may take."""
        self._heartbeat_timer = self._loop.call_later(_HEARTBEAT_SECONDS, self._check_heartbeat)
        self._silent_seconds = 0 if self.failure else self._silent_seconds + _HEARTBEAT_SECONDS
        if not self.process or not self._silent_seconds:
            return
        if self._silent_seconds > max(_MIN_HUNG_SECONDS, self.config.max_run_seconds):
            logger.warning("The executor of %s has stopped answering", self._device)
            self._silent_seconds = _UNRESPONSIVE_SECONDS + 1  # Until its successor answers.
            self.process.kill()
        elif self._silent_seconds == 2 * _HEARTBEAT_SECONDS:  # No message for a whole interval.
            self.process.send(_HEARTBEAT)

    def _start(self) -> None:
        """If no process can be started, the device is down until the next attempt."""
        try:
            self.process = process = self._node.start_worker(
                "app.workers.executor_main", FromExecutor, self._receive, self.config
            )
        except OSError as error:
            self._set_health(f"cannot start its executor: {error}.")
            self._loop.call_later(self._rest, self._revive)
            return
        process.ended.add_done_callback(lambda _: self._recover(process))
        for region in self._regions.values():
            process.send(region)
        for program, _ in self._programs.values():
            process.send(program)

    def _receive(self, received: list[FromExecutor]) -> None:
        self._silent_seconds = 0
        for message in received:
            if isinstance(message, Reply):
                if pending := self._sent.pop(message.id, None):
                    self.runs += isinstance(message, messages.Ran | messages.Relayed)
                    self._finish(pending, message)
            elif isinstance(message, messages.Residency):
                (self.loaded.add if message.loaded else self.loaded.discard)(message.program)
            elif isinstance(message, messages.Leaving):
                self._leaving = True
            elif isinstance(message, messages.Started):
                fault = message.fault
                self._set_health(f"cannot be opened. {fault.detail}" if fault else None)
            elif message.program in self._programs:
                self._programs[message.program][1](message.request)
        if self._held:
            self._release_held()
        if self._closing:
            self._close_unused()

    def _finish(self, pending: _Pending, reply: Reply) -> None:
        if pending is self._alone:
            self._alone = None
        if not pending.reply.done():
            pending.reply.set_result(reply)

    def _release_held(self) -> None:
        while self._held and not self._alone and not self._stopped:
            if not self.process:
                self._start()
            if not self.process:
                return
            pending = self._held[0]
            if not pending.reply.done():
                if pending.deaths >= _DEATHS_BEFORE_RUNNING_ALONE:
                    if self._sent:
                        return
                    self._alone = pending
                self._sent[pending.call.id] = pending
                self.process.send(pending.call)
            self._held.popleft()

    def _close_unused(self) -> None:
        unused = self._closing - {pending.call.program for pending in self._sent.values()}
        self._closing -= unused
        for program in unused:
            del self._programs[program]
            self.notify(messages.Close(program))

    def _set_health(self, trouble: str | None) -> None:
        was, self.failure = self.failure, None
        if trouble:
            self.failure = Fault.of(DeviceDownError(f"The device {self._device} {trouble}"))
            for pending in (*self._sent.values(), *self._held):
                self._finish(pending, messages.CallFailed(pending.call.id, self.failure))
            self._sent.clear()
            self._held.clear()
            self._close_unused()
        else:
            self._rest = _REST_SECONDS
        if self.failure != was:
            if self.failure and (self.restarts or self.process):
                logger.warning("%s", self.failure.detail)
            elif self.restarts:
                logger.info("The device %s is up again", self._device)
            self._on_health()

    def _recover(self, process: Worker) -> None:
        self.process, ending = None, process.ended.result()
        if self._stopped:
            return
        self.restarts += 1
        self.loaded.clear()
        for number, region in self._regions.items():
            self._regions[number] = msgspec.structs.replace(region, lost=region.file is None)
        if process.lost:
            self._set_health(f"is down: {ending.rstrip('.')}.")
        if self.failure:
            self._rest = min(2 * self._rest, _LONGEST_REST_SECONDS)
        else:
            logger.warning("The executor of %s ended (%s); starting another", self._device, ending)
        if self._alone and not self._leaving:
            error = WorkerError(f"This request crashes the executor ({ending}).", CRASH_CODE)
            call = self._alone.call.id
            self._finish(self._sent.pop(call), messages.CallFailed(call, Fault.of(error)))
        for pending in self._sent.values():
            pending.deaths += not self._leaving
        self._held.extendleft(reversed(self._sent.values()))
        self._sent.clear()
        self._alone, self._leaving = None, False
        self._release_held()
        # With nobody waiting there is no hurry, and an executor that cannot start does not spin.
        self._loop.call_later(self._rest, self._revive)

    def _revive(self) -> None:
        if not self.process and not self._stopped and self._node.has(self.config.device):
            self._start()
