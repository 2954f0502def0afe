"""Times several engines, which take turns so that drift falls on all alike."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping

_WARM_UP_SECONDS = 0.03
_TURN_SECONDS = 0.2


def take_turns[Engine](
    timers: Mapping[Engine, Callable[[], float]],
    rounds: int,
    pause: Callable[[], None] = lambda: None,
) -> dict[Engine, float]:
    """Each engine's median, over the rounds, of the seconds that its timer returns."""
    turns: dict[Engine, list[float]] = {engine: [] for engine in timers}
    order = list(timers)
    gc.collect()
    for _ in range(rounds):
        for engine in order:
            pause()
            turns[engine].append(timers[engine]())
        order = order[1:] + order[:1]
    return {engine: statistics.median(medians) for engine, medians in turns.items()}


def time_round(call: Callable[[], object]) -> float:
    """Warm `call` up, and return its median duration in seconds."""
    _repeat(call, _WARM_UP_SECONDS)
    return statistics.median(_repeat(call, _TURN_SECONDS))


def _repeat(call: Callable[[], object], seconds: float) -> list[float]:
    """The duration of each call, of as many as start within `seconds`."""
    durations: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or not durations:
        call()
        durations.append(time.perf_counter() - start)
    return durations
