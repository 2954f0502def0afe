"""Measures what new shapes, long use and restarts cost: waits, memory and load time."""

import argparse
import itertools
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from app.compiler.options import CompileOptions
from app.compiler.source import ModelFiles
from app.runtime.build import compile_graph
from app.runtime.cache import CompileCache
from app.runtime.cpu.device import CpuDevice
from app.runtime.jit import GraphSource, NeedsCompile
from app.runtime.program import Program
from app.system import resident_bytes
from benchmarks import report
from benchmarks.cases import CASES, TOLERANCE, Case
from benchmarks.oracle import Oracle, Outputs, open_session, relative_error
from benchmarks.processes import in_fresh_process
from benchmarks.report import figure, ratio, table
from benchmarks.zoo.inputs import Inputs, bert_tokens

_MINILM = CASES["minilm-1x16"]
_RESNET50 = CASES["resnet50-1"]
_SHAPES = list(itertools.product(range(1, 9), range(1, 126)))
"""1,000 (batch, length) pairs."""
_PAIRS = 200
_CYCLES = 200
_LOADS = 5
_QUARTERS = 4
_CACHE_BYTES = 8 << 30


@dataclass(frozen=True)
class _Graph:
    """A model and its compile cache, in a form that another process can open."""

    case: Case
    source: GraphSource
    cache_folder: Path

    @classmethod
    def compile(cls, case: Case, cache_folder: Path) -> "_Graph":
        source = GraphSource(ModelFiles.from_path(case.model.prepare()), CompileOptions())
        graph = cls(case, source, cache_folder)
        compile_graph(source, graph.cache())
        return graph

    def cache(self) -> CompileCache:
        return CompileCache(self.cache_folder, _CACHE_BYTES)

    @contextmanager
    def open(self) -> Iterator[Program]:
        cache = self.cache()
        with closing(CpuDevice(cache)) as device:
            yield Program(self.source, cache, device)

    def run(self, program: Program, inputs: Inputs) -> tuple[Outputs, bool]:
        """The answer, and whether it had to wait for a compile."""
        waited = False
        while True:
            try:
                return program.run(inputs), waited
            except NeedsCompile as miss:
                if miss.request is None:
                    raise
                compile_graph(self.source, self.cache(), miss.request)
                program.adopt(miss.request)
                waited = True


def _random_pairs(graph: _Graph) -> tuple[float, int]:
    """The worst error over random shapes, and how many after the first waited for a compile."""
    oracle = Oracle(graph.case.model.prepare())
    errors, waits = [], []
    with graph.open() as program:
        for shape in random.Random(0).sample(_SHAPES, _PAIRS):
            inputs = bert_tokens(*shape)
            outputs, waited = graph.run(program, inputs)
            errors.append(relative_error(outputs, oracle.run(inputs)))
            waits.append(waited)
    return max(errors), sum(waits[1:])


def _resident_over(count: int, step: Callable[[int], object]) -> list[int]:
    """Resident bytes now, and after each quarter of `count` steps."""
    samples = [resident_bytes(os.getpid())]
    for index in range(count):
        step(index)
        if (index + 1) % (count // _QUARTERS) == 0:
            samples.append(resident_bytes(os.getpid()))
    return samples


def _memory_over_shapes(graph: _Graph) -> list[int]:
    shapes = random.Random(0).sample(_SHAPES, len(_SHAPES))
    with graph.open() as program:
        # Scratch memory follows the largest request, which is no leak.
        graph.run(program, bert_tokens(*max(_SHAPES)))
        return _resident_over(len(shapes), lambda at: graph.run(program, bert_tokens(*shapes[at])))


def _memory_over_cycles(graph: _Graph) -> list[int]:
    inputs = graph.case.inputs()
    with graph.open() as program:

        def cycle(_: int) -> None:
            program.load()
            graph.run(program, inputs)
            program.unload()

        cycle(0)
        return _resident_over(_CYCLES, cycle)


def _start_graphkiln(graph: _Graph) -> tuple[float, float]:
    """Seconds until the model is loaded, and until it has answered."""
    inputs = graph.case.inputs()
    start = time.perf_counter()
    with graph.open() as program:
        program.load()
        loaded = time.perf_counter()
        graph.run(program, inputs)
        return loaded - start, time.perf_counter() - start


def _start_onnxruntime(graph: _Graph) -> tuple[float, float]:
    path, inputs = graph.case.model.prepare(), graph.case.inputs()
    start = time.perf_counter()
    session = open_session(path)
    loaded = time.perf_counter()
    session.run(None, inputs)
    return loaded - start, time.perf_counter() - start


def _load_rows(graph: _Graph) -> Iterator[list[str]]:
    turns = [
        (in_fresh_process(_start_graphkiln, graph), in_fresh_process(_start_onnxruntime, graph))
        for _ in range(_LOADS)
    ]
    for index, moment in enumerate(("loaded", "first answer")):
        own = statistics.median(own[index] for own, _ in turns)
        peer = statistics.median(peer[index] for _, peer in turns)
        label = f"{graph.case.model.name}, {moment}"
        yield [label, figure(own * 1e3), figure(peer * 1e3), ratio(peer / own)]


def _memory_row(label: str, samples: Sequence[int]) -> list[str]:
    mebibytes = [sample / 2**20 for sample in samples]
    growth = mebibytes[-1] - mebibytes[0]
    return [label, *(f"{value:.1f}" for value in mebibytes), f"{growth:+.1f}"]


def main() -> None:
    argparse.ArgumentParser("python -m benchmarks.shapes", description=__doc__).parse_args()
    with tempfile.TemporaryDirectory(prefix="graphkiln-benchmark-") as folder:
        minilm, resnet50 = (_Graph.compile(case, Path(folder)) for case in (_MINILM, _RESNET50))
        print("Running random shapes", file=sys.stderr)
        error, waits = in_fresh_process(_random_pairs, minilm)
        print("Watching memory", file=sys.stderr)
        over_shapes = in_fresh_process(_memory_over_shapes, minilm)
        over_cycles = in_fresh_process(_memory_over_cycles, minilm)
        print("Timing loads", file=sys.stderr)
        loads = [*_load_rows(minilm), *_load_rows(resnet50)]

    faults = [f"an answer is off by {error:.1e}"] if error > TOLERANCE else []
    faults += [f"{waits} requests after the first waited for a compile"] if waits else []
    report.finish(
        [
            table(
                ("minilm", "Worst error", "Waits for a compile after the first"),
                [(f"{_PAIRS} random (batch, length) pairs", f"{error:.1e}", str(waits))],
            ),
            table(
                ("Resident MiB, minilm", "Start", "25%", "50%", "75%", "End", "Growth"),
                [
                    _memory_row(f"{len(_SHAPES):,} distinct shapes", over_shapes),
                    _memory_row(f"{_CYCLES} cycles of load, run and unload", over_cycles),
                ],
            ),
            table(("Start", "Graphkiln from its cache, ms", "ONNX Runtime ms", "Ratio"), loads),
            f"Each measurement has a fresh process that runs what an executor runs. Starts are "
            f"medians of {_LOADS}, after imports, with the files in the page cache.",
            report.machine("graphkiln", "onnxruntime"),
        ],
        faults,
    )


if __name__ == "__main__":
    main()
