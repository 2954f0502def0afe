"""The executor process: owns a device, and runs every program on it.

One thread reads the channel and does quick runs itself. Longer runs go to a thread per core, and
commands to threads of their own. The main thread watches for runs that take too long.
"""

import gc
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NoReturn

from app.errors import LimitError
from app.runtime.cache import CompileCache
from app.runtime.device import DeviceLostError
from app.runtime.devices import open_device
from app.workers import messages
from app.workers.batches import Waiting, batch_length, run_batch
from app.workers.channel import Channel
from app.workers.errors import Fault
from app.workers.messages import Message, ToExecutor, WorkerConfig
from app.workers.process import join_server
from app.workers.quotas import Quotas
from app.workers.relay import Relay
from app.workers.residency import Residency
from app.workers.run_queue import RunQueue
from app.workers.slots import Slot, failure

_WATCH_SECONDS = 0.1
_LINGER_SECONDS = 300e-6
"""After a quick run. Waking a sleeping core for the next would take longer than that run."""
_COMMAND_THREADS = 8

_Running = tuple[float, list[int]]
"""Since when a thread has been running, and for which calls."""


class Executor:
    def __init__(self, channel: Channel[ToExecutor], config: WorkerConfig) -> None:
        self._channel = channel
        self._max_run_seconds = config.max_run_seconds
        cache = CompileCache(Path(config.cache_dir), config.cache_bytes)
        self._device = open_device(
            config.device, cache, config.threads, config.max_run_bytes, config.budget_bytes
        )
        self._residency = Residency(cache, self._device)
        self._quotas = Quotas(self._device, config.device)
        self._slots: dict[int, Slot] = {}
        self._queue = RunQueue()
        self._relay = Relay(self._slots)
        self._commands = ThreadPoolExecutor(_COMMAND_THREADS)
        self._running: dict[int, _Running] = {}
        """By thread."""
        self._reader_lock = threading.Lock()
        self._reader = 0
        self._quick: deque[list[Waiting]] = deque()
        self._quick_replies: list[Message] = []

    def serve(self) -> NoReturn:
        for _ in range(self._device.threads):
            _start_thread(self._run_queued)
        self._replace_reader(None)
        while True:
            time.sleep(_WATCH_SECONDS)
            for thread, running in self._running.copy().items():
                since, calls = running
                if time.monotonic() - since > self._max_run_seconds:
                    self._give_up(calls)
                if time.monotonic() - since > _WATCH_SECONDS and thread == self._reader:
                    self._replace_reader(running)

    def _replace_reader(self, stuck_in: _Running | None) -> None:
        """A run that was expected to be quick is not: let another thread do the reading."""
        with self._reader_lock:
            if self._running.get(self._reader) is stuck_in:
                self._reader = _start_thread(self._read)

    def _give_up(self, calls: list[int]) -> NoReturn:
        """Native code cannot be interrupted, so the process ends and the server starts another."""
        error = LimitError(
            f"The run took over {self._max_run_seconds:g} s (GRAPHKILN_MAX_RUN_SECONDS).",
            "run_timeout",
        )
        self._channel.send([*(failure(call, error) for call in calls), messages.Leaving()])
        os._exit(0)

    def _read(self) -> None:
        while self._run_quick():
            self._dispatch(self._channel.receive())

    def _run_quick(self) -> bool:
        """Answer the quick batches in one packet. False if this thread was replaced meanwhile."""
        me = threading.get_ident()
        while self._quick:
            batch = self._quick.popleft()
            self._running[me] = time.monotonic(), [request.run.id for request in batch]
            replies = run_batch(batch)
            with self._reader_lock:
                del self._running[me]
                replaced = self._reader != me
            if replaced:
                self._pass_on(replies)
                return False
            final, onward = self._relay.advance(replies)
            self._quick_replies += final
            if onward:
                self._enqueue(onward)
        if self._quick_replies:
            self._send(*self._quick_replies)
            self._quick_replies.clear()
            if not self._running:
                self._channel.linger(_LINGER_SECONDS)
        return True

    def _dispatch(self, received: Sequence[ToExecutor]) -> None:
        now = time.monotonic_ns()
        requests, chains, others = [], [], []
        for message in received:
            if isinstance(message, messages.Chain):
                chains.append(message)
            elif isinstance(message, messages.Run):
                requests.append(Waiting(message, self._slots[message.program], now))
            elif isinstance(message, messages.Open):
                part = self._quotas.join(message.quota) if message.quota else None
                self._slots[message.program] = Slot(message, self._residency, self._send, part)
            elif isinstance(message, messages.Limit):
                self._slots[message.program].instances = message.instances
            elif isinstance(message, messages.OpenRegion):
                self._residency.open_region(message)
                self._commands.submit(_vital, self._residency.make_room_for_regions)
            else:
                others.append(message)
        self._enqueue(requests + self._relay.start(chains) if chains else requests)
        for other in others:
            self._handle(other)

    def _enqueue(self, requests: list[Waiting]) -> None:
        groups: dict[Hashable, list[Waiting]] = {}
        for request in requests:
            groups.setdefault(request.group, []).append(request)
        slow: list[Waiting] = []
        for group in groups.values():
            self._sort_out(group, slow)
        if slow:
            self._queue.put(slow)

    def _sort_out(self, group: list[Waiting], slow: list[Waiting]) -> None:
        slot = group[0].slot
        if group[0].instances:  # Only the queue counts the runs in flight.
            slow += group
            return
        while group:
            count = batch_length(group)
            batch, group = group[:count], group[count:]
            if sum(request.size for request in batch) <= slot.quick_bytes:
                self._quick.append(batch)
            else:
                slow += batch

    def _handle(self, message: ToExecutor) -> None:
        residency = self._residency
        match message:
            case messages.Close(program=program):
                self._commands.submit(_vital, partial(self._close, self._slots.pop(program)))
            case messages.CloseRegion(region=region):
                residency.close_region(region)
            case messages.EndSequence(handle=handle):
                residency.states.end(handle)
            case messages.Cancel(id=call):
                if self._queue.cancel(call):
                    self._send(messages.Answer(call, None))
            case messages.DescribeDevice(id=call):
                device = self._device
                used = device.budget.used + residency.mapped_bytes
                report = messages.DeviceReport(device.threads, device.scratch_bytes, used)
                self._send(messages.Answer(call, report))
            case messages.ReadRegion(id=call, span=span):
                self._transfer(call, lambda: residency.ranges.read(span))
            case messages.WriteRegion(id=call, span=span, data=data):
                self._transfer(call, lambda: residency.ranges.write(span, data))
            case _:
                assert isinstance(message, messages.Command)
                slot = self._slots[message.program]
                self._commands.submit(_vital, lambda: self._answer(slot, message))

    def _close(self, slot: Slot) -> None:
        slot.unload(forget=True)
        if slot.quota:
            self._quotas.leave(slot.quota)

    def _transfer(self, call: int, work: Callable[[], object]) -> None:
        def transfer() -> None:
            try:
                reply: Message = messages.Answer(call, self._residency.with_room(work, None))
            except Exception as error:
                reply = failure(call, error)
            self._send(reply)

        self._commands.submit(_vital, transfer)

    def _answer(self, slot: Slot, command: messages.Command) -> None:
        me = threading.get_ident()
        if isinstance(command, messages.Dump):  # A profile runs the graph.
            self._running[me] = time.monotonic(), [command.id]
        reply = slot.answer(command)
        self._running.pop(me, None)
        self._send(reply)

    def _run_queued(self) -> None:
        while True:
            self._run_and_reply(self._queue.take())

    def _run_and_reply(self, batch: list[Waiting]) -> None:
        me = threading.get_ident()
        self._running[me] = time.monotonic(), [request.run.id for request in batch]
        replies = run_batch(batch)
        del self._running[me]
        self._queue.done(batch)
        self._pass_on(replies)

    def _pass_on(self, replies: list[messages.Reply]) -> None:
        final, onward = self._relay.advance(replies)
        if onward:
            self._queue.put(onward)
        if final:
            self._send(*final)

    def _send(self, *outgoing: Message) -> None:
        self._channel.send(outgoing)


def _vital(work: Callable[[], None]) -> None:
    """A call that lost its thread would wait for ever; a new executor gets it again."""
    try:
        work()
    except (EOFError, ConnectionError):
        os._exit(0)
    except DeviceLostError as error:
        logging.getLogger("graphkiln").warning("The device was lost: %s", error)
        os._exit(1)
    except BaseException:
        logging.getLogger("graphkiln").exception("The executor failed")
        os._exit(1)


def _start_thread(work: Callable[[], None]) -> int:
    thread = threading.Thread(target=_vital, args=(work,), daemon=True)
    thread.start()
    assert thread.ident is not None
    return thread.ident


def main() -> None:
    channel, config = join_server(ToExecutor)
    try:
        executor = Executor(channel, config)
    except Exception as error:
        channel.send([messages.Started(Fault.of(error))])
        return
    channel.send([messages.Started(None)])
    gc.freeze()
    executor.serve()


if __name__ == "__main__":
    main()
