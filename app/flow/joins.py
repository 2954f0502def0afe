"""Pairs the messages that reach a stage from several others, by their transaction."""

from collections import deque
from collections.abc import Callable

from app.errors import RunError
from app.flow.errors import at_stage
from app.flow.transactions import Transaction, Values

Receiver = Callable[[Transaction, Values | None, bool], None]
"""Takes a message: its transaction, its values if it has any, and whether it is the last."""


class _Partial:
    __slots__ = ("counts", "ended", "sole", "streams")

    def __init__(self) -> None:
        self.sole: dict[int, Values] = {}
        self.streams: dict[int, deque[Values]] = {}
        self.counts: dict[int, int] = {}
        self.ended = 0


class Join:
    """Streams are paired in order, and a sole message goes with each pair.

    If a source has nothing for a transaction, the stage is passed over for it.
    """

    def __init__(self, stage: str, sources: list[str], onward: Receiver) -> None:
        self._stage = stage
        self._sources = sources
        self._onward = onward
        self._partial: dict[Transaction, _Partial] = {}

    def __len__(self) -> int:
        return len(self._partial)

    def receive(
        self, source: int, transaction: Transaction, values: Values | None, last: bool
    ) -> None:
        partial = self._partial.get(transaction)
        if partial is None:
            partial = self._partial[transaction] = _Partial()
        if values is not None and last:
            partial.sole[source] = values
        elif values is not None:
            partial.streams.setdefault(source, deque()).append(values)
            partial.counts[source] = partial.counts.get(source, 0) + 1
        complete = len(partial.sole) + len(partial.streams) == len(self._sources)
        while complete and partial.streams and all(partial.streams.values()):
            heads = [stream.popleft() for stream in partial.streams.values()]
            self._onward(transaction, _merged([*partial.sole.values(), *heads]), False)
        partial.ended += last
        if partial.ended < len(self._sources):
            return
        del self._partial[transaction]
        if complete and any(partial.streams.values()):
            counts = {self._sources[index]: count for index, count in partial.counts.items()}
            error = RunError(f"its sources sent unequal numbers of messages: {counts}.")
            transaction.fail(at_stage(self._stage, error))
        whole = complete and not partial.streams
        self._onward(transaction, _merged(list(partial.sole.values())) if whole else None, True)


def _merged(parts: list[Values]) -> Values:
    return {name: tensor for part in parts for name, tensor in part.items()}
