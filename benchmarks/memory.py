"""Measures memory: plans against their lower bounds, and many loaded models against sessions."""

import argparse
import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from app.compiler.options import CompileOptions
from app.compiler.source import ModelFiles
from app.runtime.build import compile_graph
from app.runtime.cache import CompileCache
from app.runtime.cpu.device import CpuDevice
from app.runtime.jit import GraphSource
from app.runtime.program import Program
from app.runtime.reports import Summary
from app.system import resident_bytes
from benchmarks import report
from benchmarks.cases import CASES, SUITE, TOLERANCE
from benchmarks.oracle import Oracle, Outputs, open_session, relative_error
from benchmarks.processes import in_fresh_process
from benchmarks.report import quotient, ratio, table
from benchmarks.zoo.inputs import Inputs, images

_MOST_OVER_BOUND = 1.1
_COPIES, _BATCH, _ROUNDS = 8, 8, 3
_LARGEST_SHARE = 1 / 3
_CACHE_BYTES = 8 << 30


@dataclass(frozen=True)
class _Loaded:
    summaries: list[Summary]
    outputs: list[Outputs]
    growth: int
    """Resident bytes that loading and running added, mapped weights included."""
    after_unload: int


def _compiled(path: Path, cache: Path) -> GraphSource:
    source = GraphSource(ModelFiles.from_path(path), CompileOptions())
    compile_graph(source, CompileCache(cache, _CACHE_BYTES))
    return source


def _load_and_run(sources: Sequence[GraphSource], cache_folder: Path, inputs: Inputs) -> _Loaded:
    cache = CompileCache(cache_folder, _CACHE_BYTES)
    with closing(CpuDevice(cache)) as device:
        before = resident_bytes(os.getpid())
        programs = [Program(source, cache, device) for source in sources]
        for program in programs * _ROUNDS:
            program.run(inputs)
        growth = resident_bytes(os.getpid()) - before
        summaries = [program.summary() for program in programs]
        for program in programs:
            program.unload()
        after_unload = resident_bytes(os.getpid()) - before
        return _Loaded(summaries, [p.run(inputs) for p in programs], growth, after_unload)


def _sessions_growth(paths: Sequence[Path], inputs: Inputs) -> int:
    before = resident_bytes(os.getpid())
    sessions = [open_session(path) for path in paths]
    for session in sessions * _ROUNDS:
        session.run(None, inputs)
    return resident_bytes(os.getpid()) - before


def _with_other_weights(path: Path, seed: int, folder: Path) -> Path:
    """Each weight moves by about a percent, so no two copies share a tensor."""
    model, generator = onnx.load(path), np.random.default_rng(seed)
    for tensor in model.graph.initializer:
        array = numpy_helper.to_array(tensor)
        if array.dtype == np.float32 and array.size > 1:
            moved = array * generator.normal(1, 0.01, array.shape).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(moved, tensor.name))
    onnx.save(model, folder / f"copy-{seed}.onnx")
    return folder / f"copy-{seed}.onnx"


def _mebibytes(*sizes: int) -> list[str]:
    return [f"{size / 2**20:.1f}" for size in sizes]


def _plans(cache: Path, faults: list[str]) -> str:
    rows = []
    for case in SUITE:
        print(f"Measuring {case.name}", file=sys.stderr)
        source = _compiled(case.model.prepare(), cache)
        loaded = in_fresh_process(_load_and_run, [source], cache, case.inputs())
        (summary,) = loaded.summaries
        planned, bound = summary.refreshable_feature_bytes, summary.feature_lower_bound_bytes
        if planned > _MOST_OVER_BOUND * bound + 1024:
            faults.append(f"{case.name} plans {planned:,} bytes for a lower bound of {bound:,}")
        total = summary.const_bytes + summary.feature_bytes
        activations = (*_mebibytes(planned, bound), ratio(quotient(planned, bound)))
        rows.append(
            [case.name, *activations, *_mebibytes(total, loaded.growth, loaded.after_unload)]
        )
    header = ("Activations", "Lower bound", "Ratio", "Summary", "Measured", "After unload")
    return table(("MiB", *header), rows)


def _many_models(folder: Path, cache: Path, faults: list[str]) -> str:
    print(f"Measuring {_COPIES} models", file=sys.stderr)
    original, inputs = CASES["mobilenetv2-1"].model.prepare(), images(_BATCH)
    paths = [_with_other_weights(original, seed, folder) for seed in range(_COPIES)]
    loaded = in_fresh_process(_load_and_run, [_compiled(p, cache) for p in paths], cache, inputs)
    peer = in_fresh_process(_sessions_growth, paths, inputs)
    for path, outputs in zip(paths, loaded.outputs, strict=True):
        if (error := relative_error(outputs, Oracle(path).run(inputs))) > TOLERANCE:
            faults.append(f"the answer of {path.stem} is off by {error:.1e}")
    if loaded.growth > _LARGEST_SHARE * peer:
        faults.append("the models add over a third of what ONNX Runtime's sessions add")
    label = f"{_COPIES} MobileNetV2s with different weights, at batch {_BATCH}"
    row = (label, *_mebibytes(loaded.growth, peer), ratio(loaded.growth / peer))
    return table(("MiB added", "Graphkiln", "ONNX Runtime", "Ratio"), [row])


def main() -> None:
    argparse.ArgumentParser("python -m benchmarks.memory", description=__doc__).parse_args()
    faults: list[str] = []
    with tempfile.TemporaryDirectory(prefix="graphkiln-benchmark-") as name:
        folder, cache = Path(name), Path(name) / "cache"
        tables = [_plans(cache, faults), _many_models(folder, cache, faults)]
    note = (
        '"Summary" is const_bytes plus feature_bytes. "Measured" is the growth in resident memory, '
        "with mapped weights, of a fresh process that loads and runs what an executor does."
    )
    report.finish([*tables, note, report.machine("graphkiln", "onnxruntime")], faults)


if __name__ == "__main__":
    main()
