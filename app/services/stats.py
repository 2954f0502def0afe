"""Counts of a version's runs since the server started."""

from bisect import bisect_left
from dataclasses import dataclass, field

from app.workers.messages import Ran

LATENCY_BUCKETS_NS = tuple(step * 10**power for power in range(5, 11) for step in (1, 2, 5))


@dataclass(slots=True)
class RunStats:
    waiting: int = 0
    """Requests that are accepted and not yet answered."""
    successes: int = 0
    success_ns: int = 0
    failures: int = 0
    failure_ns: int = 0
    executions: int = 0
    queue_ns: int = 0
    input_ns: int = 0
    infer_ns: int = 0
    output_ns: int = 0
    last_success_ns: int = 0
    """On the monotonic clock."""
    latencies: list[int] = field(default_factory=lambda: [0] * (len(LATENCY_BUCKETS_NS) + 1))

    def succeeded(self, ran: Ran, started: int, ended: int) -> None:
        self.successes += 1
        self.success_ns += ended - started
        self.executions += ran.executions
        self.queue_ns += ran.queue_ns
        self.input_ns += ran.input_ns
        self.infer_ns += ran.infer_ns
        self.output_ns += ran.output_ns
        self.last_success_ns = ended
        self.latencies[bisect_left(LATENCY_BUCKETS_NS, ended - started)] += 1

    def failed(self, nanoseconds: int) -> None:
        self.failures += 1
        self.failure_ns += nanoseconds
