"""A transaction: one request's way through a flow.

From each stage to the next, a transaction is any number of messages, of which exactly the final
one is `last`. That one has values only if it is the transaction's sole message there. A failed
transaction still sends its last message, without values, so that every stage forgets it.
"""

import asyncio
import itertools
import secrets
import time
from abc import ABC, abstractmethod

from app.errors import GraphkilnError, RunError
from app.flow.arrays import concatenated
from app.workers.messages import DEFAULT_PRIORITY
from app.workers.tensors import Tensor

Values = dict[str, Tensor]
"""By the name of the value. A tensor's own name is that of the last port which it passed."""


_PREFIX = secrets.token_hex(6)
_numbers = itertools.count(1)


def new_id() -> str:
    return f"{_PREFIX}-{next(_numbers)}"


def renamed(tensor: Tensor, name: str) -> Tensor:
    return Tensor(name, tensor.dtype, tensor.shape, tensor.data)


class Transaction(ABC):
    fed = False
    """Fed transactions keep their order; the others are independent of each other."""
    ends_stream = False

    def __init__(self, name: str, priority: int, timestamp: float | None) -> None:
        self.id = name
        self.priority = priority
        self.timestamp = time.time() if timestamp is None else timestamp
        self.error: GraphkilnError | None = None
        self.input_bytes = 0
        self.streamed_bytes = 0
        self.sole_outputs: Values = {}
        self.ended_sources = 0

    def fail(self, error: GraphkilnError) -> None:
        self.error = self.error or error

    @property
    def congested(self) -> bool:
        """Whether its caller has fallen behind its outputs."""
        return False

    def admitted(self) -> None:  # noqa: B027
        """All its inputs have entered their queues."""

    @abstractmethod
    def deliver(self, outputs: Values) -> None:
        """Take a message of the flow's outputs, after which more may come."""

    @abstractmethod
    def complete(self) -> None:
        """Nothing more will come. `sole_outputs` has those that came as a single message."""


class Call(Transaction):
    """Its caller waits for one answer, in which an output's messages are concatenated."""

    def __init__(self, name: str, priority: int = DEFAULT_PRIORITY) -> None:
        super().__init__(name, priority, None)
        self.answer: asyncio.Future[Values] = asyncio.get_running_loop().create_future()
        self._streams: dict[str, list[Tensor]] = {}

    def fail(self, error: GraphkilnError) -> None:
        super().fail(error)
        self._streams.clear()
        if not self.answer.done():
            self.answer.set_exception(error)

    def deliver(self, outputs: Values) -> None:
        for name, tensor in outputs.items():
            self._streams.setdefault(name, []).append(tensor)

    def complete(self) -> None:
        for name, tensors in self._streams.items():
            try:
                self.sole_outputs[name] = concatenated(name, tensors)
            except ValueError as error:
                detail = f"The messages of the output {name!r} {error}. Use feed and fetch."
                self.fail(RunError(detail))
                return
        if not self.answer.done():
            self.answer.set_result(self.sole_outputs)
