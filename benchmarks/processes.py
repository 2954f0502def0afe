"""Keeps one measurement from disturbing the next."""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

_QUIET_SHARE = 0.15


def in_fresh_process[**P, T](function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args, **kwargs).result()


def busy_share(cpu_seconds: Callable[[], float], window: float) -> float:
    """The share of one core that the clock `cpu_seconds` uses in the next `window` seconds."""
    before = cpu_seconds()
    time.sleep(window)
    return (cpu_seconds() - before) / window


def wait_until_quiet(cpu_seconds: Callable[[], float], window: float, patience: float) -> None:
    """Waits, for at most `patience` seconds, until spinning threads and background work end."""
    deadline = time.monotonic() + patience
    while busy_share(cpu_seconds, window) > _QUIET_SHARE and time.monotonic() < deadline:
        pass
