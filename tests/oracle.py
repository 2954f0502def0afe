"""Builds small models, runs them in Graphkiln, and compares with ONNX Runtime, unoptimised."""

import atexit
import contextlib
import functools
import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper

from app.compiler.dtypes import is_float
from app.compiler.pipeline import CHECK_GRAPHS_VARIABLE
from app.engines.cpu.backend import host_target
from app.engines.host.sessions import Segment, open_segment
from app.runtime.cache import CompileCache
from app.runtime.comparison import measure_sensitivities
from app.runtime.cpu.device import CpuDevice
from app.runtime.local import LocalGraph

TOLERANCES = {"float64": 1e-6, "float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
_PERTURBATION_COUNT = 8

os.environ[CHECK_GRAPHS_VARIABLE] = "1"


def parse(graph, opset=21, **weights):
    """A model from a graph in ONNX's text syntax. Each keyword adds an initializer."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}]>\n'
    model = onnx.parser.parse_model(graph if graph.lstrip().startswith("<") else header + graph)
    model.graph.initializer.extend(_tensors(weights))
    return model


def build(nodes, inputs, outputs, weights=None, opset=21):
    """`inputs` gives each name an example array or a (dtype, shape). `outputs` lists names."""
    described = []
    for name, given in inputs.items():
        dtype, shape = given if isinstance(given, tuple) else (given.dtype, given.shape)
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        described.append(helper.make_tensor_value_info(name, element, shape))
    results = [onnx.ValueInfoProto(name=name) for name in outputs]
    graph = helper.make_graph(nodes, "test", described, results, _tensors(weights or {}))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def single(op_type, *inputs, constant=(), outputs=1, opset=21, **attributes):
    """A model of one node, and its request. None skips an input; `constant` lists positions."""
    names = ["" if array is None else f"x{n}" for n, array in enumerate(inputs)]
    arrays = {name: np.asarray(array) for name, array in zip(names, inputs, strict=True) if name}
    weights = {names[n]: arrays.pop(names[n]) for n in constant if names[n]}
    results = [f"y{n}" for n in range(outputs)]
    node = helper.make_node(op_type, names, results, **attributes)
    return build([node], arrays, results, weights, opset), arrays


def _tensors(arrays):
    return [numpy_helper.from_array(np.asarray(array), name) for name, array in arrays.items()]


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def target_with(lanes):
    """The generators' shape for NEON (4), AVX2 (8) or AVX-512 (16), as code for this processor."""
    return replace(host_target(), lanes=lanes, registers=16 if lanes == 8 else 32)


@functools.cache
def _primed_cache():
    """A compile cache that holds only the scheduler, which is slow to compile."""
    folder = Path(tempfile.mkdtemp(prefix="graphkiln-test-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    CpuDevice(CompileCache(folder, 1 << 30), threads=1).close()
    return folder


@contextlib.contextmanager
def compiled(model, options=None, lanes=None, threads=2, target=None):
    """A `LocalGraph` for a model or a graph's text, with a compile cache of its own."""
    model = parse(model) if isinstance(model, str) else model
    with tempfile.TemporaryDirectory(prefix="graphkiln-test-") as folder:
        path, cache = Path(folder) / "model.onnx", Path(folder) / "cache"
        path.write_bytes(model.SerializeToString())
        shutil.copytree(_primed_cache(), cache)
        target = target_with(lanes) if lanes else target
        with LocalGraph(path, cache, options, threads, target) as graph:
            yield graph


def run(model, inputs, **how):
    """Graphkiln's outputs, by name. The keywords are those of `compiled`."""
    with compiled(model, **how) as graph:
        return graph.run(inputs)


def oracle(model):
    """A function from inputs to ONNX Runtime's outputs, by name."""
    model = parse(model) if isinstance(model, str) else model
    return open_segment(Segment(model.SerializeToString(), "onnxruntime"), threads=1)


def assert_close(actual, expected, tolerance=None, name="the result", magnitude=0):
    """Compare two arrays, or two dictionaries of arrays, element by element.

    A float may differ by `tolerance * max(abs(expected), magnitude)`; other types must be equal.
    Where an element is the result of cancellation, pass the size of its terms as `magnitude`:
    an array that broadcasts to `expected`, such as `abs(x) @ abs(w)` for a matmul, or a
    dictionary of such arrays, as `estimate_magnitudes` returns.
    """
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            own_magnitude = magnitude.get(key, 0) if isinstance(magnitude, dict) else magnitude
            assert_close(actual[key], expected[key], tolerance, key, own_magnitude)
        return
    actual_type, expected_type = (actual.dtype, actual.shape), (expected.dtype, expected.shape)
    assert actual_type == expected_type, f"{name} is {actual_type}, expected {expected_type}"
    if not is_float(expected.dtype):
        np.testing.assert_array_equal(actual, expected, err_msg=name)
        return
    tolerance = TOLERANCES[expected.dtype.name] if tolerance is None else tolerance
    # Subnormal numbers have a fixed spacing, so their error does not shrink with their value.
    smallest_normal = float(ml_dtypes.finfo(expected.dtype).smallest_normal)
    finite_values = np.nan_to_num(expected.astype(np.float64), posinf=0, neginf=0)
    scale = np.maximum(np.maximum(np.abs(finite_values), magnitude), smallest_normal)
    assert_within(actual, expected, tolerance * scale, name)


def assert_within(actual, expected, bound, name="the result"):
    """Each float differs by at most its element of `bound`. NaN and infinity must match."""
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    bound = np.broadcast_to(bound, expected.shape)
    with np.errstate(invalid="ignore"):
        is_within = (np.abs(actual - expected) <= bound) & np.isfinite(actual - expected)
    is_wrong = ~(is_within | (actual == expected) | (np.isnan(actual) & np.isnan(expected)))
    if is_wrong.any():
        index = tuple(np.argwhere(is_wrong)[0].tolist())
        raise AssertionError(
            f"{name}: {is_wrong.sum()} of {is_wrong.size} elements are out of tolerance. At "
            f"{list(index)} it is {actual[index]:.9g}, expected {expected[index]:.9g} "
            f"+/- {bound[index]:.3g}"
        )


def estimate_magnitudes(function, inputs):
    """For each float element of `function(inputs)`, the size of the terms that it depends on.

    Use it as `magnitude` for a model whose sum of absolute terms has no short formula.
    `function` maps a dictionary of arrays to another, or one array to another.
    """
    if not isinstance(inputs, dict):
        return estimate_magnitudes(lambda named: {"y": function(named["x"])}, {"x": inputs})["y"]
    return measure_sensitivities(function, inputs, function(inputs), _PERTURBATION_COUNT)


def assert_close_with_cancellation(actual, function, inputs, tolerance=None):
    """Compare with `function(inputs)`, relative to the size of each element's own terms."""
    magnitudes = estimate_magnitudes(function, inputs)
    assert_close(actual, function(inputs), tolerance, magnitude=magnitudes)


def check(model, *requests, native=True, specialized=True, tolerance=None, cancels=False, **how):
    """Each request gets the oracle's answer, the last also once specialised. Gives the summary.

    Pass `cancels` if the outputs are sums of terms of both signs: see `estimate_magnitudes`.
    """
    expected = oracle(model)

    def compare_run(graph, inputs):
        magnitudes = estimate_magnitudes(expected, inputs) if cancels else 0
        assert_close(graph.run(inputs), expected(inputs), tolerance, magnitude=magnitudes)

    with compiled(model, **how) as graph:
        for inputs in requests:
            compare_run(graph, inputs)
        summary = graph.program.summary()
        if specialized:
            graph.settle()
            compare_run(graph, requests[-1])
    assert not (native and summary.host_nodes), summary.host_nodes
    return summary
