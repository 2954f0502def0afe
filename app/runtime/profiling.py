"""Times each task of a route on its own, in order, so that caches are as in a real run."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from app.compiler.dtypes import NATIVE, Array, is_float
from app.compiler.plan import Task
from app.compiler.slices import Observed, Port
from app.compiler.variant import HostStep
from app.engines.host.sessions import HostSession
from app.errors import RunError
from app.runtime.loaded import KernelError, LoadedVariant
from app.runtime.records import NodeRecord
from app.runtime.reports import TaskProfile
from app.runtime.routes import Leg, label_of

_LEAST_ROUNDS, _MOST_ROUNDS, _SECONDS = 3, 50, 1.0
_NOT_A_TENSOR = np.zeros(1, np.uint8)


class Profiler:
    """Takes a route's legs in order. What one computes from made-up inputs feeds the next."""

    def __init__(self, legs: int, nodes: Sequence[NodeRecord]) -> None:
        self._seconds, self._nodes = _SECONDS / max(legs, 1), nodes
        self._values: dict[str, Any] = {}
        self._generator = np.random.default_rng(0)

    def profile(self, leg: Leg, loaded: LoadedVariant) -> Iterator[TaskProfile]:
        main = [(number, step) for number, frame, step in leg.tasks() if frame == "main"]
        kernels = [(n, task, task.call) for n, task in main if isinstance(task, Task) and task.call]
        binding, inputs = loaded.bind(leg.sizes), self._inputs(leg)
        times = self._medians(lambda: binding.time_tasks(inputs))
        for (number, task, call), seconds in zip(kernels, times, strict=True):
            size = sum(leg.sizes[leg.plan.buffers[buffer].bytes] for buffer in call.buffers)
            yield TaskProfile(number, task.label, seconds, leg.sizes[call.flops], size)
        # Made-up values need not suit an operator. Its task then goes without a time.
        with suppress(KernelError, RunError, KeyError):
            results: dict[str, Any] = {}
            binding.run(inputs, results)
            self._values |= results
            self._values |= {name: self._values[port] for name, port in leg.variant.aliases.items()}
            for number, step in main:
                if isinstance(step, HostStep) and loaded.host:
                    yield self._on_host(number, label_of(step, self._nodes), step, loaded.host)

    def _on_host(self, number: int, label: str, step: HostStep, host: HostSession) -> TaskProfile:
        def one_round() -> list[float]:
            started = time.perf_counter()
            host.run(self._values)
            return [time.perf_counter() - started]

        (seconds,) = self._medians(one_round)
        crossing = (self._values[name] for name in (*step.inputs, *step.outputs))
        size = sum(value.nbytes for value in crossing if isinstance(value, np.ndarray))
        return TaskProfile(number, label, seconds, 0, size)

    def _medians(self, one_round: Callable[[], list[float]]) -> list[float]:
        rounds: list[list[float]] = []
        deadline = time.perf_counter() + self._seconds
        while len(rounds) < _LEAST_ROUNDS or (
            len(rounds) < _MOST_ROUNDS and time.perf_counter() < deadline
        ):
            rounds.append(one_round())
        return [statistics.median(times) for times in zip(*rounds, strict=True)]

    def _inputs(self, leg: Leg) -> list[Array]:
        """An array for each port. A value from an earlier leg stays if it has the right shape."""
        last, arrays = leg.piece.last, []
        for number, (port, pattern) in enumerate(
            zip(leg.piece.start.ports, leg.variant.patterns, strict=True)
        ):
            seen = last.seen[number] if last else None
            if pattern:
                shape = tuple(leg.sizes[slot] for slot in pattern.shape)
                bits = pattern.values and tuple(leg.sizes[slot] for slot in pattern.values)
                if bits or not seen or seen.shape != shape:
                    seen = Observed(pattern.dtype, shape, bits or None)
            known = self._values.get(port.name)
            if known is None and not seen:
                seen = Observed(port.dtype, _least_shape(port), None)
            if seen and seen.dtype in NATIVE:
                if not _fits(known, seen) or (pattern and pattern.values):
                    self._values[port.name] = self._made_up(seen)
            elif known is None and port.dtype == "string":
                self._values[port.name] = np.full(_least_shape(port), "text", object)
            arrays.append(self._values[port.name] if pattern else _NOT_A_TENSOR)
        return arrays

    def _made_up(self, seen: Observed) -> Array:
        """Random floats, and ones, which are valid as indices, masks and divisors.

        A small tensor may be a size, a scale or a threshold, so it keeps the values that it had.
        """
        dtype = NATIVE[seen.dtype]
        if seen.bits is not None:
            return np.array(seen.bits, f"i{dtype.itemsize}").view(dtype).reshape(seen.shape)
        if is_float(dtype):
            return np.asarray(self._generator.standard_normal(seen.shape), dtype)
        return np.ones(seen.shape, dtype)


def _fits(value: object, seen: Observed) -> bool:
    return (
        isinstance(value, np.ndarray)
        and (value.dtype.name, value.shape) == (seen.dtype, seen.shape)
        and value.flags.c_contiguous
    )


def _least_shape(port: Port) -> tuple[int, ...]:
    return tuple(size if isinstance(size, int) else 1 for size in port.shape or ())
