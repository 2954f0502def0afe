"""The right answers: those of ONNX Runtime with its optimiser off."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.zoo.inputs import Inputs

Outputs = Mapping[str, np.ndarray]


def open_session(
    path: Path, options: onnxruntime.SessionOptions | None = None
) -> onnxruntime.InferenceSession:
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def output_names(session: onnxruntime.InferenceSession) -> list[str]:
    return [output.name for output in session.get_outputs()]


class Oracle:
    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = open_session(path, options)

    def run(self, inputs: Inputs) -> Outputs:
        values = self._session.run(None, inputs)
        return dict(zip(output_names(self._session), values, strict=True))


def relative_error(actual: Outputs, expected: Outputs) -> float:
    """The worst output's |actual - expected| / |expected|.

    Infinite where an output is missing, has another shape or type, or holds NaN.
    """
    if actual.keys() != expected.keys():
        return math.inf
    return max(_tensor_error(actual[name], right) for name, right in expected.items())


def _tensor_error(actual: np.ndarray, expected: np.ndarray) -> float:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return math.inf
    right = expected.astype(np.float64)
    # Not `linalg.norm`: it wakes BLAS threads, which go on spinning.
    error = math.sqrt(np.square(actual - right).sum() / (np.square(right).sum() or 1))
    return math.inf if math.isnan(error) else error
