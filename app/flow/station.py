"""A stage at run time: its join, its queue, its batches, and the choice among its instances."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial

from app.errors import LimitError
from app.flow.batching import Batcher
from app.flow.definition import Key, Policy
from app.flow.errors import at_stage
from app.flow.joins import Join, Receiver
from app.flow.plan import GraphUse, Stage, source_of
from app.flow.transactions import Transaction, Values
from app.flow.work import Flush, Message, Outlet, Runner, Work
from app.workers.held import Held
from app.workers.tensors import Tensor, digest_of_content

DROPPED_CODE = "message_dropped"


class Scheduler:
    """Lets stations act one after another, so that a long flow needs no deep stack."""

    def __init__(self) -> None:
        self._due: dict[Callable[[], None], None] = {}
        self._running = False

    def soon(self, act: Callable[[], None]) -> None:
        if self._running:
            self._due[act] = None
            return
        self._running = True
        try:
            act()
            while self._due:
                self._due.popitem()[0]()
        finally:
            self._running = False


class Source:
    """Where messages come from: a station, or the flow's feed."""

    def __init__(self, scheduler: Scheduler, act: Callable[[], None]) -> None:
        self.wake = partial(scheduler.soon, act)
        self.receivers: list[tuple[Receiver, list[str]]] = []
        """Each with the values that it needs."""
        self.outputs: Receiver | None = None
        """Takes every message, for the flow's own outputs."""
        self.blocking: list[Station] = []

    def has_room(self) -> bool:
        for station in self.blocking:  # noqa: SIM110 (a generator takes twice as long)
            if len(station.queue) >= station.depth:
                return False
        return True

    def send(self, transaction: Transaction, values: Values | None, last: bool) -> None:
        if transaction.error:
            values = None
        for receive, needed in self.receivers:
            try:
                taken = values and {name: values[name] for name in needed}
            except KeyError:
                taken = None
            if taken or last:
                receive(transaction, taken or None, last)
        if self.outputs:
            self.outputs(transaction, values, last)


class Station:
    """Serves one stage, or a run of graph stages that hand over inside the executor."""

    def __init__(self, stages: list[Stage], scheduler: Scheduler, max_bytes: int) -> None:
        self.stages = stages
        self.stage = stage = stages[0]
        self.depth = stage.queue.depth
        self.queue: deque[Message] = deque()
        self.length = 0
        """The messages in the queue that have values."""
        self.runners: list[Runner] = []
        self.source = Source(scheduler, self._act)
        self.paused: list[Callable[[], bool]] = []
        """Generators that wait for room. Each tries to go on, and says whether it did."""
        self.join: Join | None = None
        self.dropped = self.taken = self.waited_ns = 0
        ordered = any(each.node.ordered for each in stages)
        self._outlet = Outlet(stage.name, ordered, self.source.send, max_bytes)
        self._overwrites = stage.queue.policy is Policy.OVERWRITE
        self._upstream: list[Source] = []
        self._gathered: dict[Transaction, list[Values]] = {}
        self._gathers = getattr(stage.work, "gathers", False)
        self._ready: deque[Work] = deque()
        self.batcher: Batcher | None = None
        if batch := stage.batch:
            self.batcher = Batcher(stage, batch, self._outlet, self._ready.append, self.source.wake)

    def connect(self, sources: dict[str, Source]) -> None:
        """`sources` is by the name of the stage."""
        needs: dict[Source, list[str]] = {}
        for value in self.stage.inputs.values():
            needs.setdefault(sources[source_of(value)], []).append(value)
        if len(needs) > 1:
            self.join = Join(self.stage.name, [each[0] for each in needs.values()], self._arrive)
        for index, (source, needed) in enumerate(needs.items()):
            receive = self._arrive if self.join is None else partial(self.join.receive, index)
            source.receivers.append((receive, needed))
            if not self._overwrites:
                source.blocking.append(self)
                self._upstream.append(source)

    def _arrive(self, transaction: Transaction, values: Values | None, last: bool) -> None:
        parts = [values] if values else []
        if self._gathers:
            self._gathered.setdefault(transaction, []).extend(parts)
            if not last:
                return
            parts = self._gathered.pop(transaction)
        self.length += bool(parts)
        key = self.stage.node.key
        if parts and isinstance(key, Key) and len(self.runners) > 1:
            tensor = parts[0][self.stage.inputs[key.input]]
            if isinstance(tensor.data, Held):
                tensor.data.digest(tensor)  # Ahead of its turn, so that the waits overlap.
        if transaction.ends_stream and last and parts:
            self.queue.append(Message(transaction, parts, False))
            parts = []
        self.queue.append(Message(transaction, parts, last))
        self.source.wake()

    def _act(self) -> None:
        queue, ready, was_full = self.queue, self._ready, len(self.queue) >= self.depth
        if self.paused:
            self.paused[:] = [go_on for go_on in self.paused if not go_on()]
        while (queue or ready or self._is_overdue()) and self.source.has_room():
            if ready:
                if not self._dispatch(ready[0]):
                    break
                ready.popleft()
            elif not queue:
                assert self.batcher is not None
                self.batcher.flush()
            elif self._has_free_runner():
                self._take(queue.popleft())
            else:
                break
        while self._overwrites and self.length > self.depth:
            self._drop(queue.popleft())
        if was_full and len(queue) < self.depth:
            for source in self._upstream:
                source.wake()

    @property
    def has_waiting(self) -> bool:
        return bool(self.queue or self._ready)

    def _is_overdue(self) -> bool:
        return self.batcher is not None and self.batcher.overdue

    def _has_free_runner(self) -> bool:
        for runner in self.runners:  # noqa: SIM110
            if runner.load < runner.window:
                return True
        return False

    def _drop(self, message: Message) -> None:
        if message.parts and not message.transaction.error:
            self.dropped += 1
            error = LimitError("a newer message overwrote this one in its queue.", DROPPED_CODE)
            message.transaction.fail(at_stage(self.stage.name, error))
        self._take(message)

    def _take(self, message: Message) -> None:
        self._outlet.open(message)
        self.length -= bool(message.parts)
        if message.parts and not message.transaction.error:
            self.taken += 1
            self.waited_ns += time.monotonic_ns() - message.arrived
            if self.batcher is not None:
                self.batcher.add(message)
                return
            inputs = self.stage.inputs.items()
            parts = [{port: part[value] for port, value in inputs} for part in message.parts]
            self._ready.append(Work(self._outlet, [message], parts))
            return
        if message.transaction.ends_stream and message.last:
            if self.batcher is not None:
                self.batcher.end_stream()
            if not isinstance(self.stage.work, GraphUse):
                self._ready.append(Flush(self._outlet, message, len(self.runners)))
                return
        self._outlet.finish(message, None)

    def _dispatch(self, work: Work) -> bool:
        if not work.parts:
            for runner in self.runners:
                runner.submit(work)
            return True
        chosen = self.runners[0] if len(self.runners) == 1 else self._choose(work)
        if chosen is None or chosen.load >= chosen.window:
            return False
        chosen.submit(work)
        return True

    def _choose(self, work: Work) -> Runner | None:
        key = self.stage.node.key
        if key is None:
            return min(self.runners, key=lambda runner: (not runner.healthy, runner.load))
        if isinstance(key, Key):
            digest = self._digest(work.parts[0][key.input])
        else:
            digest = digest_of_content([work.transaction.id])
        return None if digest is None else self.runners[digest % len(self.runners)]

    def _digest(self, tensor: Tensor) -> int | None:
        """None until the node that has the tensor has told it."""
        if not isinstance(tensor.data, Held):
            return digest_of_content(tensor.data)
        if (asked := tensor.data.digest(tensor)).done():
            return asked.result()
        asked.add_done_callback(lambda _: self.source.wake())
        return None
