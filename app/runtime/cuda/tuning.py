"""Finds a kernel's fastest candidate by timing those that agree with its plainest one."""

import contextlib
import logging
from collections.abc import Callable, Sequence

import numpy as np

from app.compiler.dtypes import NATIVE, Array, is_float
from app.engines.cuda.images import KernelImage
from app.engines.cuda.target import GpuTarget
from app.errors import RunError
from app.runtime.cache import CompileCache
from app.runtime.comparison import relative_error
from app.runtime.cuda.gpu import KernelRun, Queue, Step
from app.runtime.jit import digest_of

_PATTERN = 100_003
"""Elements after which made-up data repeats. It is prime, so that no two rows are alike."""


def made_up(dtype: str, size: int) -> Array:
    """`size` bytes of random floats, or of ones."""
    kind = NATIVE[dtype]
    values = np.random.default_rng(size).standard_normal(_PATTERN) if is_float(kind) else np.ones(1)
    return np.resize(values.astype(kind), size // kind.itemsize)


def fastest(
    image: KernelImage,
    target: GpuTarget,
    cache: CompileCache,
    queue: Queue,
    prepare: Callable[[], Sequence[KernelRun]],
) -> int:
    """`prepare` gives a run of each candidate, all on the same operands."""
    sources = [(candidate.source, candidate.library) for candidate in image.candidates]
    name = "choices/" + digest_of(target, sources)
    if (choice := cache.read(name, int)) is None:
        assert image.tolerance is not None
        choice = _measure(prepare(), queue, image.tolerance)
        with contextlib.suppress(OSError):
            cache.write(name, choice)
    return choice


def _measure(runs: Sequence[KernelRun], queue: Queue, tolerance: float) -> int:
    stored, dtype = runs[0].pointers[0], NATIVE[runs[0].candidate.pointers[0]]

    def result(run: KernelRun) -> Array:
        stored.write(np.zeros(len(stored), np.uint8))
        queue.play([Step(run)])
        return stored.read().view(dtype)

    expected, times = result(runs[0]), {0: queue.time(runs[0])}
    for number, run in enumerate(runs[1:], 1):
        try:
            error = relative_error(result(run), expected)
            if error > tolerance:
                raise RunError(f"It is off by {error:.1e}.")
            times[number] = queue.time(run)
        except RunError as problem:
            logging.getLogger("graphkiln").warning(
                "A kernel's candidate (%s) is not used. %s", run.candidate.description, problem
            )
    return min(times, key=times.__getitem__)
