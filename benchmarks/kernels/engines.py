"""Each engine, made ready to answer one request again and again."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial
from pathlib import Path
from subprocess import PIPE, Popen

import numpy as np
import onnxruntime

from app.compiler.options import CompileOptions, Precision
from app.engines.cpu.backend import host_target
from app.engines.cpu.target import AVX2, Target
from app.runtime.local import LocalGraph
from app.runtime.reports import Summary
from benchmarks.environments import prepare_environment
from benchmarks.oracle import Outputs, open_session, output_names
from benchmarks.turns import time_round
from benchmarks.zoo.inputs import Inputs

_HEATING_SECONDS = 3.0


class Engine(StrEnum):
    GRAPHKILN = "graphkiln"
    GENERIC = "generic"
    """Graphkiln with no variant specialised to the request's shapes."""
    ONNXRUNTIME = "onnxruntime"
    OPENVINO = "openvino"


PEERS = (Engine.ONNXRUNTIME, Engine.OPENVINO)


@dataclass(frozen=True)
class Job:
    path: Path
    inputs: Inputs
    threads: int
    pin_peers: bool
    """Whether the peers are told the inputs' sizes before they compile."""
    precision: Precision = "fp32"
    """For Graphkiln and OpenVINO. ONNX Runtime has only fp32."""
    avx2: bool = False
    """Whether Graphkiln and OpenVINO do without the processor's newer instructions."""


@dataclass(frozen=True)
class Compilation:
    cold_seconds: float
    """From an empty cache to the first answer."""
    host_nodes: int
    specialized: bool


@dataclass(frozen=True)
class Runner:
    time_round: Callable[[], float]
    """Returns the median seconds of the engine's own entry point, with nothing around it."""
    answer: Callable[[], Outputs]
    compilation: Compilation | None = None


@contextmanager
def _graphkiln(job: Job, specialize: bool) -> Iterator[Runner]:
    options = CompileOptions(job.precision, specialize=specialize)
    target = _held_to_avx2() if job.avx2 else None
    with tempfile.TemporaryDirectory(prefix="graphkiln-benchmark-") as cache:
        start = time.perf_counter()
        with LocalGraph(job.path, Path(cache), options, job.threads, target) as graph:
            call = partial(graph.run, job.inputs)
            call()
            cold_seconds = time.perf_counter() - start
            if specialize:
                _make_hot(graph, call)
            summary = graph.program.summary()
            compilation = Compilation(cold_seconds, len(summary.host_nodes), _is_static(summary))
            yield Runner(partial(time_round, call), call, compilation)


def _held_to_avx2() -> Target:
    host = host_target()
    return replace(AVX2, cache_bytes=host.cache_bytes, spare_adders=host.spare_adders)


def _make_hot(graph: LocalGraph, call: Callable[[], object]) -> None:
    """Repeats the request until it has earned its own variant, as it would on a server."""
    spent, runs = 0.0, 1
    while spent < _HEATING_SECONDS and not _is_static(graph.program.summary()):
        start = time.perf_counter()
        for _ in range(runs):
            call()
        spent += time.perf_counter() - start
        runs *= 2
        graph.settle()


def _is_static(summary: Summary) -> bool:
    return summary.static or all(
        any(variant.kind == "specialized" for variant in part.variants) for part in summary.slices
    )


@contextmanager
def _onnxruntime(job: Job) -> Iterator[Runner]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job.threads
    if job.pin_peers:
        for spec in open_session(job.path).get_inputs():
            for dimension, size in zip(spec.shape, job.inputs[spec.name].shape, strict=True):
                if isinstance(dimension, str):
                    options.add_free_dimension_override_by_name(dimension, size)
    session = open_session(job.path, options)
    names = output_names(session)
    call = partial(session.run, names, job.inputs)
    yield Runner(partial(time_round, call), lambda: dict(zip(names, call(), strict=True)))


@contextmanager
def _openvino(job: Job) -> Iterator[Runner]:
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    if job.avx2:
        environment["ONEDNN_MAX_CPU_ISA"] = "AVX2"
    with tempfile.TemporaryDirectory(prefix="graphkiln-benchmark-") as directory:
        np.savez(Path(directory, "inputs.npz"), **job.inputs)
        command = [prepare_environment("openvino"), "-m", f"{__package__}.openvino_peer"]
        command += [job.path, directory, job.precision, str(job.threads)]
        command += ["--static-shapes"] if job.pin_peers else []
        with Popen(command, stdin=PIPE, stdout=PIPE, env=environment, text=True) as peer:

            def send_command(name: str) -> str:
                assert peer.stdin and peer.stdout
                print(name, file=peer.stdin, flush=True)
                if not (response := peer.stdout.readline()):
                    raise RuntimeError(f"OpenVINO's process ended with status {peer.wait()}.")
                return response

            def compute_outputs() -> Outputs:
                send_command("run")
                with np.load(Path(directory, "outputs.npz")) as outputs:
                    return dict(outputs)

            yield Runner(lambda: float(send_command("time")), compute_outputs)


STARTERS: dict[Engine, Callable[[Job], AbstractContextManager[Runner]]] = {
    Engine.GRAPHKILN: partial(_graphkiln, specialize=True),
    Engine.GENERIC: partial(_graphkiln, specialize=False),
    Engine.ONNXRUNTIME: _onnxruntime,
    Engine.OPENVINO: _openvino,
}
