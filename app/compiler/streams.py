"""Puts the kernels of independent branches on separate streams, and says which events join them."""

from collections.abc import Sequence
from dataclasses import dataclass

_WINDOW = 8
"""Kernels this far apart never run at once. That bounds how long a buffer is kept from reuse."""


@dataclass(frozen=True)
class Turn:
    """Kernels are numbered from 0, and -1 is the start, on stream 0."""

    stream: int
    after: tuple[int, ...]
    """The kernels on other streams for which it must wait."""
    beside: frozenset[int]
    """The earlier kernels that may still be running when it starts."""


def take_turns(uses: Sequence[Sequence[int]], streams: int) -> list[Turn]:
    """`uses` has each kernel's buffers, of which it writes the first."""
    turns: list[Turn] = []
    clocks = {-1: [-1] + [-2] * (streams - 1)}
    """For each kernel, the last one of each stream that is done once it is."""
    tails, writers = [-1] * streams, dict[int, int]()
    for number, buffers in enumerate(uses):
        needed = {-1, *(writers.get(buffer, -1) for buffer in buffers)}
        needed.update(range(max(number - 2 * _WINDOW, 0), number - _WINDOW + 1))
        clock = [max(column) for column in zip(*(clocks[n] for n in needed), strict=True)]
        free = (s for s in range(streams) if tails[s] <= max(clock[s], -1))
        stream = next(free, tails.index(min(tails)))
        own = clocks[tails[stream]] if stream == 0 or tails[stream] >= 0 else [-2] * streams
        awaited = {n for s, n in enumerate(clock) if n > own[s]}
        implied = {n for other in awaited for n in clocks[other] if n != other}
        clock = list(map(max, clock, own))
        recent = range(max(number - _WINDOW, 0), number)
        beside = frozenset(n for n in recent if n > clock[turns[n].stream])
        turns.append(Turn(stream, tuple(sorted(awaited - implied)), beside))
        clock[stream] = tails[stream] = writers[buffers[0]] = number
        clocks[number] = clock
    return turns
