"""Runs a graph's `strict` self on the CPU: to measure a reduced precision, and to check a GPU."""

import re
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from app.compiler.dtypes import HALVES, NATIVE, Array, is_float
from app.engines.cpu.backend import host_target
from app.engines.cuda.target import GpuTarget
from app.errors import GraphkilnError
from app.runtime.cache import CompileCache
from app.runtime.comparison import relative_error
from app.runtime.hardware import Target
from app.runtime.jit import GraphSource
from app.runtime.local import LocalGraph
from app.runtime.records import (
    GraphRecord,
    NodeRecord,
    error_name,
    graph_key,
    graph_name,
    reference_name,
)
from app.runtime.references import REDUCED, ROUNDING, Expected, Reference
from app.runtime.samples import sample_inputs, sample_shapes

_SLACK = 20
"""How many times the CPU's own spread, or the precision's rounding, a GPU may be off."""
_HALF_ROUNDING = 2**-8


def record_error(source: GraphSource, cache: CompileCache, target: Target | None = None) -> None:
    """For a compiled graph: store the largest relative error of an output, or a GPU's reference."""
    key = graph_key(source, target or host_target())
    if isinstance(target, GpuTarget):
        record = cache.read(graph_name(key), GraphRecord)
        if record and not cache.touch(reference_name(key)):
            shapes = sample_shapes(record.signature, source.options)
            try:
                outputs = _expected(
                    source, sample_inputs(record.signature, shapes), _least_tolerance(record)
                )
            except GraphkilnError:
                outputs = {}
            cache.write(reference_name(key), Reference(shapes, outputs))
    elif source.options.precision in REDUCED and not cache.touch(error_name(key)):
        try:
            with LocalGraph(source, cache, target=target) as graph:
                signature = graph.program.signature
                inputs = sample_inputs(signature, sample_shapes(signature, source.options))
                actual = graph.run(inputs)
            exact = _strict_results(source, inputs)
        except GraphkilnError:
            return
        pairs = ((actual[name], y) for name, y in exact.items() if is_float(y.dtype))
        errors = [relative_error(np.nan_to_num(x), y) for x, y in pairs if x.shape == y.shape]
        if errors := [error for error in errors if np.isfinite(error)]:
            cache.write(error_name(key), max(errors))


def _strict_results(
    source: GraphSource, inputs: Mapping[str, Any], target: Target | None = None
) -> dict[str, Array]:
    """The outputs that are numeric tensors."""
    exact = replace(source, options=replace(source.options, precision="strict"))
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalGraph(exact, Path(folder), target=target) as graph,
    ):
        results = graph.run(inputs).items()
    return {n: y for n, y in results if isinstance(y, np.ndarray) and y.dtype.name in NATIVE}


def _least_tolerance(record: GraphRecord) -> float:
    """It is chance whether a last bit moves a value to a quantiser's next step, and spreads."""
    operators = (
        node.op_type for node in msgspec.msgpack.decode(record.nodes, type=list[NodeRecord])
    )
    quantises = any(re.fullmatch(r"(Dynamic)?Quantize.*|QLinear.*", name) for name in operators)
    return 0.25 if quantises else 1e-3


def _expected(
    source: GraphSource, inputs: Mapping[str, Array], least: float
) -> dict[str, Expected]:
    """An ill-conditioned model magnifies rounding. A second run shows by how much.

    That one sums in another order, on inputs that are off by the precision's rounding. An output
    that it changes beyond recognition, such as a random one, cannot be checked.
    """
    precision, generator, usual = source.options.precision, np.random.default_rng(1), host_target()
    nudged = {
        name: np.asarray(x * (1 + ROUNDING[precision] * generator.normal(size=x.shape)), x.dtype)
        for name, x in inputs.items()
        if is_float(x.dtype)
    }
    first = _strict_results(source, inputs)
    other_order = replace(usual, lanes=8 if usual.lanes == 4 else 4)
    second = _strict_results(source, {**inputs, **nudged}, other_order)
    expected = {}
    for name, y in first.items():
        if y.shape != second[name].shape or (precision in REDUCED and not is_float(y.dtype)):
            continue
        rounding = _HALF_ROUNDING if y.dtype in HALVES else ROUNDING[precision]
        tolerance = max(least, _SLACK * max(rounding, relative_error(second[name], y)))
        if tolerance < 1:
            expected[name] = Expected(y.dtype.name, y.shape, y.tobytes(), tolerance)
    return expected
