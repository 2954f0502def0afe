"""Where the results of fed transactions wait to be fetched. It outlives a rebuild of its flow."""

import asyncio
import itertools
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass

from app.errors import GraphkilnError
from app.flow.definition import MOST_MESSAGES, Policy, QueueSpec
from app.flow.station import DROPPED_CODE
from app.flow.transactions import Transaction, Values
from app.workers.tensors import Tensor


@dataclass(frozen=True)
class Result:
    transaction_id: str
    timestamp: float
    outputs: list[Tensor]
    last: bool
    end_of_stream: bool = False
    error: GraphkilnError | None = None


class Fed(Transaction):
    fed = True

    def __init__(
        self,
        mailbox: "Mailbox",
        name: str,
        priority: int,
        timestamp: float | None,
        wake: Callable[[], None],
    ) -> None:
        super().__init__(name, priority, timestamp)
        self.accepted: asyncio.Future[None] = asyncio.Future()
        self.wake = wake
        """Tells its flow that it is no longer congested."""
        self.announced = True
        """Off for an end of stream that no caller asked for."""
        self._mailbox = mailbox
        self._delivered = False

    @property
    def congested(self) -> bool:
        return self._mailbox.is_full_of(self.id)

    def admitted(self) -> None:
        if not self.accepted.done():
            self.accepted.set_result(None)

    def deliver(self, outputs: Values) -> None:
        self._delivered = True
        self._mailbox.put(Result(self.id, self.timestamp, list(outputs.values()), last=False))

    def complete(self) -> None:
        error, ends = self.error, self.ends_stream and self.announced
        outputs = [] if error else list(self.sole_outputs.values())
        result = Result(self.id, self.timestamp, outputs, True, ends, error)
        del self._mailbox.open[self.id]
        if outputs or ends or self._delivered or (error and error.code != DROPPED_CODE):
            self._mailbox.put(result)
        else:
            self._mailbox.note(result)


class Mailbox:
    def __init__(self, spec: QueueSpec) -> None:
        self.spec = spec
        self.dropped = 0
        self.open: dict[str, Fed] = {}
        self._results: OrderedDict[int, Result] = OrderedDict()
        self._numbers: dict[str, deque[int]] = {}
        self._next_number = itertools.count().__next__
        self._noted: OrderedDict[str, Result] = OrderedDict()
        self._fetchers: dict[str | None, dict[asyncio.Future[None], None]] = {}
        self._taken = asyncio.Event()

    def __len__(self) -> int:
        return len(self._results)

    def knows(self, name: str) -> bool:
        return name in self.open or name in self._numbers

    def expect(self, transaction: Fed) -> None:
        self._noted.pop(transaction.id, None)
        self.open[transaction.id] = transaction

    def is_full_of(self, name: str) -> bool:
        blocks = self.spec.policy is Policy.BLOCK
        return blocks and len(self._numbers.get(name, ())) >= self.spec.depth

    async def room(self) -> None:
        while self.spec.policy is Policy.BLOCK and len(self) >= self.spec.depth:
            self._taken.clear()
            await self._taken.wait()

    def put(self, result: Result) -> None:
        number = self._next_number()
        self._results[number] = result
        self._numbers.setdefault(result.transaction_id, deque()).append(number)
        while self.spec.policy is Policy.OVERWRITE and len(self) > self.spec.depth:
            self.dropped += 1
            self._take(None)
        self._notify(result.transaction_id)
        self._notify(None)

    def note(self, result: Result) -> None:
        """Keep the end of a transaction that gave nothing, only for a fetch that names it."""
        self._noted[result.transaction_id] = result
        if len(self._noted) > MOST_MESSAGES:
            self._noted.popitem(last=False)
        self._notify(result.transaction_id)

    async def fetch(self, name: str | None) -> Result:
        """The oldest result, of one transaction or of any. Cancelling this loses none."""
        try:
            while (result := self._take(name)) is None:
                woken: asyncio.Future[None] = asyncio.Future()
                self._fetchers.setdefault(name, {})[woken] = None
                try:
                    await woken
                finally:
                    del self._fetchers[name][woken]
                    if not self._fetchers[name]:
                        del self._fetchers[name]
            return result
        except asyncio.CancelledError:
            self._notify(name)
            raise

    def _notify(self, name: str | None) -> None:
        if woken := next((each for each in self._fetchers.get(name, ()) if not each.done()), None):
            woken.set_result(None)

    def _take(self, name: str | None) -> Result | None:
        if name is None and self._results:
            name = next(iter(self._results.values())).transaction_id
        if name not in self._numbers:
            return None if name is None else self._noted.pop(name, None)
        numbers = self._numbers[name]
        result = self._results.pop(numbers.popleft())
        if not numbers:
            del self._numbers[name]
        self._taken.set()
        if name in self.open:
            self.open[name].wake()
        return result
