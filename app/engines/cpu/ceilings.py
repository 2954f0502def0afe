"""Measures the most that this processor can multiply and read, with all its threads at once."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import reduce
from typing import NamedTuple

import numpy as np

from app.compiler.dtypes import Array
from app.engines.cpu.backend import Library, compile_module
from app.engines.cpu.emit.function import Function, Module, Variable
from app.engines.cpu.emit.values import I64, POINTER, Type, Value
from app.engines.cpu.target import Target
from app.system import map_memory

_CHAINS = 12
"""Independent sums: more than the latency of a multiply-add times the units that do one."""
_MULTIPLY_ROUNDS = 2_000_000
_READ_BYTES = 256 << 20
"""What all threads read together in one trial. It is more than a last-level cache holds."""
_TRIALS = 12
_UNDISTURBED = 0.85
"""The share of a trial's time for which every thread must have had a core."""

_Probe = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


class Rate(NamedTuple):
    per_second: float
    disturbed: bool
    """Whether other work took cores away even in the best trial."""


def _store_total(place: Value, sums: list[Variable]) -> None:
    """Keeps LLVM from dropping the work."""
    place.store(reduce(Value.__add__, (each.value for each in sums)))


def _multiply(function: Function, vector: Type) -> None:
    data, _, rounds = function.parameters
    factor = data.load(vector)
    sums = [Variable(factor + chain) for chain in range(_CHAINS)]
    with function.loop(rounds):
        for each in sums:
            each.value = factor.multiply_add(factor, each.value)
    _store_total(data, sums)


def _read(function: Function, vector: Type) -> None:
    data, count, rounds = function.parameters
    sums = [Variable(function.constant(vector, 0)) for _ in range(_CHAINS)]
    step = _CHAINS * vector.lanes
    with function.loop(rounds), function.loop(count - step, step=step) as start:
        for chain, each in enumerate(sums):
            each.value += data.offset(start + chain * vector.lanes).load(vector)
    _store_total(data, sums)


def measure(target: Target, threads: int) -> tuple[Rate, Rate, Rate]:
    """float32 operations, bytes from memory and bytes from the second-level cache, per second."""
    module, vector = Module(), Type("float", target.lanes)
    for name, emit in (("multiply", _multiply), ("stream", _read)):
        emit(module.function(name, [POINTER, I64, I64]), vector)
    share = _READ_BYTES // threads // 4096 * 4096
    blocks = [np.frombuffer(map_memory(share), np.float32) for _ in range(threads)]
    for block in blocks:
        block.fill(0)  # Pages that were never written are all one page.
    library = Library(compile_module(module, target), ("multiply", "stream"))
    with closing(library), ThreadPoolExecutor(threads) as pool:

        def rate(name: str, size: int, rounds: int, amount: int) -> Rate:
            probe = _Probe(library.addresses[name])

            def work(block: Array) -> float:
                started = time.thread_time()
                probe(block.ctypes.data, size // 4, rounds)
                return time.thread_time() - started

            def trial() -> Rate:
                started = time.perf_counter()
                busy = max(pool.map(work, blocks))
                took = time.perf_counter() - started
                return Rate(threads * rounds * amount / took, busy < _UNDISTURBED * took)

            return max(trial() for _ in range(_TRIALS))

        cached = min(target.cache_bytes // 2, share)
        return (
            rate("multiply", 0, _MULTIPLY_ROUNDS, 2 * _CHAINS * target.lanes),
            rate("stream", share, 1, share),
            rate("stream", cached, _READ_BYTES // cached, cached),
        )
