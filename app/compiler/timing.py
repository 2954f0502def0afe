"""Records the time and effect of each step of a compile."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class PassReport:
    name: str
    seconds: float
    nodes_before: int
    nodes_after: int
    rewrites: int


@dataclass
class Effect:
    """Filled in by the step that is being timed."""

    nodes_after: int
    rewrites: int = 0


class PassLog:
    def __init__(self, nodes: int) -> None:
        self.reports: list[PassReport] = []
        self.after_step: Callable[[], None] | None = None
        """Runs after each step, outside its measured time."""
        self._nodes = nodes

    @contextmanager
    def step(self, name: str) -> Iterator[Effect]:
        effect, started = Effect(self._nodes), time.perf_counter()
        try:
            yield effect
            seconds = time.perf_counter() - started
            if self.after_step:
                self.after_step()
        except Exception as error:
            error.add_note(f"in the compiler's step {name!r}")
            raise
        self.reports.append(
            PassReport(name, seconds, self._nodes, effect.nodes_after, effect.rewrites)
        )
        self._nodes = effect.nodes_after
