"""One model at one batch size, in a process of its own. Every engine goes from NumPy to NumPy."""

import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from app.compiler.dtypes import Array
from app.compiler.options import CompileOptions, Precision
from app.runtime.comparison import relative_error
from app.runtime.cuda.discovery import find_gpus
from app.runtime.local import LocalGraph
from benchmarks.gpu.models import MODELS
from benchmarks.turns import take_turns, time_round

OURS, EAGER, COMPILED = "Graphkiln", "eager", "torch.compile"
_HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_WARM_UP_RUNS = 4


@dataclass(frozen=True)
class Result:
    seconds: dict[str, float]
    errors: dict[str, float]
    """Against the model in float64."""
    compile_seconds: float
    generic_seconds: float
    """Of Graphkiln's variant for any shape, which runs until the shape is hot."""


def _peer(
    model: Callable[[torch.Tensor], torch.Tensor], x: Array, device: str, precision: Precision
) -> Callable[[], Array]:
    """It copies through pinned memory, as Graphkiln does."""
    pins = device == "cuda"
    staged = torch.empty_like(torch.from_numpy(x), pin_memory=pins)
    half = _HALVES.get(precision)

    def call() -> Array:
        staged.numpy()[...] = x
        with torch.no_grad(), torch.autocast(device, half, enabled=half is not None):
            y = model(staged.to(device, non_blocking=True)).float().to("cpu", non_blocking=pins)
        if pins:
            torch.cuda.current_stream().synchronize()
        return y.numpy().copy()

    for _ in range(_WARM_UP_RUNS):
        call()
    return call


def _measure(
    name: str, batch: int, precision: Precision, turn: Callable[[], AbstractContextManager[object]]
) -> Result:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "tf32"
    torch.set_num_threads(2)
    model, target = MODELS[name], find_gpus()[0][0].target
    device = "cpu" if target.interpreted else "cuda"
    module, x = model.seeded(), model.request(batch).numpy()
    with tempfile.TemporaryDirectory() as folder:
        model.export(module, path := Path(folder) / "model.onnx")
        given = torch.from_numpy(x).to(device)
        expected = (
            model.seeded().double().to(device)(given.double() if x.dtype.kind == "f" else given)
        )
        module = module.to(device, memory_format=torch.channels_last)
        peers = {EAGER: module, COMPILED: torch.compile(module, mode="reduce-overhead")}
        calls = {engine: _peer(each, x, device, precision) for engine, each in peers.items()}
        started = time.perf_counter()
        with LocalGraph(
            path, Path(folder) / "cache", CompileOptions(precision), target=target
        ) as graph:
            calls[OURS] = lambda: graph.run({"x": x})["y"]
            answers = [(OURS, calls[OURS]())]
            compile_seconds = time.perf_counter() - started
            graph.compile_hot()
            with turn():
                generic_seconds = time_round(calls[OURS])
                graph.settle()
                timers = {engine: partial(time_round, call) for engine, call in calls.items()}
                seconds = take_turns(timers, rounds=5)
                answers += [(engine, call()) for engine, call in calls.items()]
    errors = dict.fromkeys(calls, 0.0)
    for engine, answer in answers:
        errors[engine] = max(errors[engine], relative_error(answer, np.asarray(expected.cpu())))
    return Result(seconds, errors, compile_seconds, generic_seconds)


def measure_in_turn(
    name: str, batch: int, precision: Precision, barrier: Any, lock: Any
) -> Result | str:
    """All cases compile at once, and then have the machine one by one. A failure gives its text."""
    arrived = []

    @contextmanager
    def turn() -> Iterator[None]:
        arrived.append(barrier.wait())
        with lock:
            yield

    try:
        return _measure(name, batch, precision, turn)
    except Exception:
        return traceback.format_exc()
    finally:
        if not arrived:
            barrier.wait()
