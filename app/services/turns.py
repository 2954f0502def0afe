"""Orders work that shares something: a stream, a sequence, or a variable that it writes."""

import asyncio
from collections.abc import Hashable, Iterable
from typing import Self


class Turns:
    """Work goes in the order in which it asked. It asks for all at once, so none can deadlock."""

    def __init__(self) -> None:
        self.queues: dict[Hashable, dict[Turn, None]] = {}

    def take(self, keys: Iterable[Hashable]) -> "Turn":
        turn = Turn(self, frozenset(keys))
        for key in turn.keys:
            self.queues.setdefault(key, {})[turn] = None
        turn.look()
        return turn


class Turn:
    """A place in the queue of each key, until the `with` block ends."""

    def __init__(self, turns: Turns, keys: frozenset[Hashable]) -> None:
        self._queues, self.keys = turns.queues, keys
        self._first = asyncio.Event()
        self.wait = self._first.wait

    def look(self) -> None:
        if all(next(iter(self._queues[key])) is self for key in self.keys):
            self._first.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for key in self.keys:
            del self._queues[key][self]
        for key in self.keys:
            if self._queues[key]:
                next(iter(self._queues[key])).look()
            else:
                del self._queues[key]
