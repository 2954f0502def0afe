"""How far a computed value is from the expected one."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from app.compiler.dtypes import Array, is_float

_TOLERANCES = {"float64": 1e-6, "complex128": 1e-6, "float16": 1e-2, "bfloat16": 5e-2}
_FLOAT32_TOLERANCE = 1e-3


class Distance(NamedTuple):
    error: float | None
    tolerance: float
    detail: str

    @property
    def matches(self) -> bool:
        return self.error is not None and self.error <= self.tolerance

    @property
    def rank(self) -> tuple[bool, float]:
        return not self.matches, float("inf") if self.error is None else self.error


def relative_error(actual: Array, expected: Array) -> float:
    """The norm of the difference over that of the expected values, where those are finite."""
    found, wanted = actual.astype(np.float64).ravel(), expected.astype(np.float64).ravel()
    finite = np.isfinite(wanted)
    with np.errstate(all="ignore"):
        gap = np.linalg.norm(found[finite] - wanted[finite])
        return float(np.nan_to_num(gap and gap / np.linalg.norm(wanted[finite]), nan=np.inf))


def measure_sensitivities(
    run: Callable[[dict[str, Any]], Mapping[str, Any]],
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    run_count: int,
) -> dict[str, Array]:
    """For each float element of `outputs`, which `run(inputs)` gave, the size of its terms.

    This is the element's largest change under `run_count` random relative perturbations of the
    float inputs, divided by their size. For a matmul it is near the root of the sum of squared
    terms. It is 0 for an element that no perturbation changed.
    """
    random = np.random.default_rng(0)
    float_inputs = {name: x for name, x in inputs.items() if _is_float_array(x)}
    step = 2**-6 if any(x.itemsize == 2 for x in float_inputs.values()) else 2**-14
    sensitivities = {name: np.zeros(y.shape) for name, y in outputs.items() if _is_float_array(y)}
    for _ in range(run_count if float_inputs else 0):
        with np.errstate(over="ignore"):
            perturbed = {
                name: np.asarray(x * (1 + step * random.uniform(-1, 1, x.shape))).astype(x.dtype)
                for name, x in float_inputs.items()
            }
        results = run({**inputs, **perturbed})
        for name, so_far in sensitivities.items():
            if results[name].shape == so_far.shape:  # a node such as NonZero may change it
                with np.errstate(invalid="ignore"):
                    change = results[name].astype(np.float64) - outputs[name].astype(np.float64)
                np.maximum(so_far, np.nan_to_num(np.abs(change), posinf=0) / step, out=so_far)
    return sensitivities


def _is_float_array(value: object) -> bool:
    return isinstance(value, np.ndarray) and is_float(value.dtype)


def distance(
    actual: Any, expected: Any, tolerance: float | None, sensitivity: Array | None = None
) -> Distance:
    """A float may be off by `tolerance` of its scale; the rest must be equal.

    An element's scale is the larger of its value and its `sensitivity`, up to the tensor's largest
    value. That largest value is also the scale where the sensitivity is unknown or 0.
    """
    if isinstance(expected, dict):
        actual, expected = list(actual.items()), list(expected.items())
    if isinstance(expected, list | tuple):
        if len(actual) != len(expected):
            return Distance(None, 0, f"It has {len(actual)} items, not {len(expected)}.")
        each = (distance(*pair, tolerance) for pair in zip(actual, expected, strict=True))
        return max(each, key=lambda found: found.rank, default=Distance(0, 0, "Both are empty."))
    return _array_distance(np.asarray(actual), np.asarray(expected), tolerance, sensitivity)


def _array_distance(
    actual: Array, expected: Array, tolerance: float | None, sensitivity: Array | None
) -> Distance:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        found, wanted = (f"{a.dtype.name}{list(a.shape)}" for a in (actual, expected))
        return Distance(None, 0, f"It is {found}, not {wanted}.")
    name = expected.dtype.name
    if "float" not in name and "complex" not in name:
        return _exact_distance(actual, expected, np.asarray(actual != expected), 0)
    if tolerance is None:
        tolerance = _TOLERANCES.get(name, _FLOAT32_TOLERANCE)
    limits = ml_dtypes.finfo(expected.dtype)  # type: ignore[no-untyped-call]
    wide = np.complex128 if "complex" in name else np.float64
    actual, expected = actual.astype(wide), expected.astype(wide)
    finite = np.isfinite(actual) & np.isfinite(expected)
    unequal = (actual != expected) & ~(np.isnan(actual) & np.isnan(expected))
    largest = np.abs(expected[finite]).max(initial=0)
    if not largest or not unequal.any():
        return _exact_distance(actual, expected, unequal, tolerance)
    if (unequal & ~finite).any():
        return _exact_distance(actual, expected, unequal & ~finite, tolerance)
    gaps = np.abs(np.where(finite, actual, 0) - np.where(finite, expected, 0))
    scales = np.full(expected.shape, largest)
    if sensitivity is not None:
        own_scales = np.fmax(
            np.abs(expected), np.maximum(sensitivity, float(limits.smallest_normal))
        )
        scales = np.where(sensitivity > 0, np.minimum(own_scales, largest), largest)
    errors = gaps / scales
    return Distance(
        float(errors.max()), tolerance, _describe(actual, expected, int(errors.argmax()))
    )


def _exact_distance(actual: Array, expected: Array, wrong: Array, tolerance: float) -> Distance:
    if not wrong.any():
        return Distance(0, tolerance, "All values are equal.")
    first = _describe(actual, expected, int(wrong.argmax()))
    return Distance(None, tolerance, f"{wrong.sum():,} of {wrong.size:,} values differ. {first}")


def _describe(actual: Array, expected: Array, flat: int) -> str:
    index = [int(each) for each in np.unravel_index(flat, expected.shape)]
    found, wanted = (array.item(flat) for array in (actual, expected))
    style = ".7g" if isinstance(wanted, float) else ""
    return f"At {index} it is {found:{style}}, and the host engine has {wanted:{style}}."
