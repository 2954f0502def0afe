"""Throughput and latency over the last seconds, from samples taken whenever a page asks.

So a server that nobody watches does no work for this.
"""

import time
from collections import deque
from dataclasses import dataclass
from itertools import accumulate, pairwise

from app.services.stats import LATENCY_BUCKETS_NS, RunStats

_HISTORY_SECONDS = 60
_RECENT_SECONDS = 3
_LEAST_STEP_SECONDS = 0.8
_TAIL = 0.99


@dataclass(frozen=True)
class _Sample:
    at: float
    successes: int = 0
    nanoseconds: int = 0
    latencies: tuple[int, ...] = (0,) * (len(LATENCY_BUCKETS_NS) + 1)


@dataclass(frozen=True)
class Load:
    """The latencies are those of the last seconds or, if nothing ran then, of all requests."""

    successes: int
    failures: int
    per_second: float | None
    mean: float | None
    tail: float | None
    """The bound of the histogram's bucket that holds the 99th percentile."""
    history: list[tuple[float, float]]
    """Throughput against time, both scaled to between 0 and 1."""


class Traffic:
    def __init__(self) -> None:
        self._samples: dict[int, deque[_Sample]] = {}
        self._tidied = 0.0

    def load(self, key: int, stats: RunStats, now: float | None = None) -> Load:
        now = time.monotonic() if now is None else now
        latest = _Sample(now, stats.successes, stats.success_ns, tuple(stats.latencies))
        samples = self._record(key, latest)
        recent = [each for each in samples if each.at <= samples[-1].at - _RECENT_SECONDS]
        start = recent[-1] if recent else samples[0]
        since = start if latest.successes > start.successes else _Sample(0)
        count = latest.successes - since.successes
        rates = [(after.at, _rate(before, after)) for before, after in pairwise(samples)]
        peak = max((rate for _, rate in rates), default=0)
        return Load(
            successes=stats.successes,
            failures=stats.failures,
            per_second=_rate(start, latest) if len(samples) > 1 else None,
            mean=(latest.nanoseconds - since.nanoseconds) / count / 1e9 if count else None,
            tail=_tail(since, latest) if count else None,
            history=[
                (1 - (now - at) / _HISTORY_SECONDS, rate / peak) for at, rate in rates if peak
            ],
        )

    def _record(self, key: int, latest: _Sample) -> deque[_Sample]:
        oldest = latest.at - _HISTORY_SECONDS
        if self._tidied < oldest:
            self._samples = {k: kept for k, kept in self._samples.items() if kept[-1].at > oldest}
            self._tidied = latest.at
        samples = self._samples.setdefault(key, deque())
        while samples and samples[0].at < oldest:
            samples.popleft()
        if not samples or latest.at - samples[-1].at >= _LEAST_STEP_SECONDS:
            samples.append(latest)
        return samples


def _rate(before: _Sample, after: _Sample) -> float:
    return (after.successes - before.successes) / (after.at - before.at)


def _tail(before: _Sample, after: _Sample) -> float | None:
    counts = [new - old for old, new in zip(before.latencies, after.latencies, strict=True)]
    bounded = zip(LATENCY_BUCKETS_NS, accumulate(counts), strict=False)
    return next((bound / 1e9 for bound, below in bounded if below >= _TAIL * sum(counts)), None)
