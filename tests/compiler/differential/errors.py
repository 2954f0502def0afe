"""Estimates, for each element of a node's float results, how far two implementations may differ.

The estimate is the element's own rounding, plus its largest change when the node's inputs are
perturbed by their errors. No element borrows from the size of another.
"""

import math

import numpy as np

_ROUNDING = {2: 1e-3, 4: 1e-6, 8: 1e-7}
"""By the size of a float. Attributes are float32 even where the data is float64."""
_UNDERFLOW = {2: 6e-8, 4: 1e-37, 8: 1e-300}
_PERTURBATION_COUNT = 4
"""Each is tried with both signs, since a node such as Relu responds to only one."""

_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum")
_SUBTRACTS_FROM_ONE = ("Sigmoid", "Elu", "Celu", "Selu", "Softplus", "Mish", "Gelu", "LogSoftmax")
"""ONNX Runtime computes the small results of these as differences of numbers near 1."""


def get_largest(array):
    return float(np.abs(array[np.isfinite(array)]).max(initial=1))


def get_rounding_unit(array):
    return _ROUNDING[array.itemsize]


def estimate_rounding(array):
    """The error of each element that one operation may add."""
    magnitude = np.nan_to_num(np.abs(array.astype(np.float64)), posinf=0)
    return get_rounding_unit(array) * magnitude + _UNDERFLOW[array.itemsize]


def measure_changes(run, inputs, input_errors, results, random):
    """For each result, each element's largest change. Infinite if a shape or an integer changes."""
    changes = {name: np.zeros(y.shape) for name, y in results.items()}
    for _ in range(_PERTURBATION_COUNT):
        noises = {
            name: error
            * random.choice([-1, 1], error.shape)
            * random.uniform(0.7, 1.3, error.shape)
            for name, error in input_errors.items()
        }
        for sign in (1, -1):
            with np.errstate(over="ignore"):
                perturbed = {
                    name: np.asarray(inputs[name] + sign * noise, inputs[name].dtype)
                    for name, noise in noises.items()
                }
            for name, y in run(inputs | perturbed).items():
                changes[name] = np.maximum(changes[name], _measure_distance(y, results[name]))
    return changes


def estimate_cancellation(op_type, run, inputs, results):
    """For each result, the error from terms that cancel inside the operator."""
    if op_type in _PRODUCTS:
        terms = run({name: np.where(np.isfinite(x), np.abs(x), 0) for name, x in inputs.items()})
        return {name: estimate_rounding(y) for name, y in terms.items()}
    unit_count = op_type in _SUBTRACTS_FROM_ONE
    return {name: unit_count * get_rounding_unit(y) for name, y in results.items()}


def _measure_distance(left, right):
    if left.shape != right.shape:
        return math.inf
    if left.dtype.kind != "f":
        return np.where(left == right, 0, math.inf)
    with np.errstate(all="ignore"):
        is_same = (left == right) | (np.isnan(left) & np.isnan(right))
        gaps = np.abs(left.astype(np.float64) - right)
    return np.where(is_same, 0, np.nan_to_num(gaps, nan=math.inf, posinf=math.inf))
