"""What a stage has in hand, and how its results leave in the order in which their causes came."""

import time
from collections import deque
from dataclasses import dataclass
from typing import Protocol

from app.errors import GraphkilnError, LimitError
from app.flow.errors import at_stage
from app.flow.joins import Receiver
from app.flow.transactions import Transaction, Values
from app.workers.tensors import size_of

_BYTES_OF_A_MESSAGE = 512


@dataclass(slots=True)
class StageStats:
    runs: int = 0
    failures: int = 0
    busy_ns: int = 0


class Message:
    """From its arrival in a stage's queue until its results have left."""

    __slots__ = (
        "arrived",
        "done",
        "held",
        "is_retried",
        "lane",
        "last",
        "parts",
        "result",
        "transaction",
    )

    def __init__(self, transaction: Transaction, parts: list[Values], last: bool) -> None:
        self.transaction = transaction
        self.parts = parts
        """One; none in a bare last message; or all of the transaction's, where a stage gathers."""
        self.last = last
        self.arrived = time.monotonic_ns()
        self.lane: deque[Message] | None = None
        self.held: list[Values] = []
        self.result: Values | None = None
        self.done = False
        self.is_retried = False
        """Whether it was queued again after its batch failed, possibly behind later messages."""


class Outlet:
    """Messages that must keep their order share a lane, in which only the first may send."""

    def __init__(self, stage: str, ordered: bool, onward: Receiver, max_bytes: int) -> None:
        self.stage = stage
        self._ordered = ordered
        self._onward = onward
        self.max_bytes = max_bytes
        self._lanes: dict[Transaction | None, deque[Message]] = {}

    def _key(self, transaction: Transaction) -> Transaction | None:
        return None if self._ordered and transaction.fed else transaction

    def open(self, message: Message) -> None:
        key = self._key(message.transaction)
        if not message.last or key is None or key in self._lanes:
            message.lane = self._lanes.setdefault(key, deque())
            message.lane.append(message)

    def emit(self, message: Message, values: Values) -> None:
        transaction = message.transaction
        transaction.streamed_bytes += size_of(list(values.values())) + _BYTES_OF_A_MESSAGE
        if transaction.streamed_bytes > self.max_bytes:
            detail = f"it emitted over {self.max_bytes:,} bytes (GRAPHKILN_MAX_QUEUED_BYTES)."
            transaction.fail(at_stage(self.stage, LimitError(detail)))
        elif message.lane is None or message.lane[0] is message:
            self._onward(transaction, values, False)
        else:
            message.held.append(values)

    def finish(self, message: Message, values: Values | None) -> None:
        lane = message.lane
        if lane is None:
            self._onward(message.transaction, values, True)
            return
        message.result, message.done = values, True
        while lane:
            first = lane[0]
            for held in first.held:
                self._onward(first.transaction, held, False)
            first.held.clear()
            if not first.done:
                return
            lane.popleft()
            self._onward(first.transaction, first.result, first.last)
        del self._lanes[self._key(message.transaction)]


class Work:
    """One run of a stage, on behalf of one message or of each in a batch."""

    __slots__ = ("members", "outlet", "parts")
    batched = False
    """Whether its graph must refuse it unless the rows of its inputs are proved independent."""

    def __init__(self, outlet: Outlet, members: list[Message], parts: list[Values]) -> None:
        self.outlet = outlet
        self.members = members
        self.parts = parts
        """The inputs, by port. Empty at the end of a stream."""

    @property
    def transaction(self) -> Transaction:
        return self.members[0].transaction

    @property
    def wanted(self) -> bool:
        return any(member.transaction.error is None for member in self.members)

    def emit(self, values: Values) -> None:
        self.outlet.emit(self.members[0], values)

    def finish(self, values: Values | None) -> None:
        self.outlet.finish(self.members[0], values)

    def blame(self, error: GraphkilnError) -> None:
        for member in self.members:
            member.transaction.fail(error)

    def fail(self, error: GraphkilnError) -> None:
        self.blame(error)
        self.finish(None)


class Flush(Work):
    """The end of a stream, which each of several instances is told of."""

    __slots__ = ("_remaining",)

    def __init__(self, outlet: Outlet, message: Message, instances: int) -> None:
        super().__init__(outlet, [message], [])
        self._remaining = instances

    @property
    def wanted(self) -> bool:
        return True

    def finish(self, values: Values | None) -> None:
        if values:
            self.emit(values)
        self._remaining -= 1
        if not self._remaining:
            super().finish(None)


class Runner(Protocol):
    """One instance of a stage."""

    window: int
    """How much work it should have at once."""

    @property
    def load(self) -> int: ...

    @property
    def healthy(self) -> bool: ...

    def submit(self, work: Work) -> None: ...

    def follow_devices(self) -> None: ...
