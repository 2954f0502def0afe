"""Runs a model on a chosen shape of the generators, and tells which kernels it got."""

import contextlib
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from app.compiler.options import CompileOptions
from app.runtime.local import LocalGraph
from app.runtime.reports import DebugFlag
from tests.oracle import assert_within, target_with


@contextlib.contextmanager
def on_target(model, lanes=8, precision="fp32", threads=2, **traits):
    with tempfile.TemporaryDirectory(prefix="graphkiln-test-") as folder:
        path = Path(folder) / "model.onnx"
        path.write_bytes(model.SerializeToString())
        target, options = replace(target_with(lanes), **traits), CompileOptions(precision)
        with LocalGraph(path, Path(folder) / "cache", options, threads, target) as graph:
            yield graph


def schedules(graph):
    return " | ".join(k.schedule for k in graph.program.debug({DebugFlag.KERNELS}).kernels)


def relative_error(actual, expected, axis=None):
    difference = np.sqrt(np.square(actual - expected).sum(axis))
    return np.max(difference / np.sqrt(np.square(expected).sum(axis)))


def convolved(x, weights, padding=1):
    """In float64."""
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *[(padding, padding)] * 2])
    windows = np.lib.stride_tricks.sliding_window_view(padded, weights.shape[2:], (2, 3))
    with np.errstate(invalid="ignore"):
        return np.einsum("nchwij,fcij->nfhw", windows, weights.astype(np.float64), optimize=True)


def assert_convolution_within_bound(actual, x, weights, padding=1):
    """Each element is within 2e-5 of its own sum of absolute terms."""
    absolute_sums = convolved(np.abs(x), np.abs(weights), padding)
    assert_within(actual, convolved(x, weights, padding), 2e-5 * absolute_sums)
