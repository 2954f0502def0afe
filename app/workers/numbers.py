"""Turns nested lists into arrays, refusing any number that the element type cannot hold."""

import math
from functools import cache
from itertools import chain
from typing import Any

import ml_dtypes
import numpy as np

from app.errors import InputError

EXACT_IN_FLOAT64 = 2**53
_SPELLED = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


def array_of(name: str, values: Any, dtype: np.dtype) -> np.ndarray:
    """`values` is a number, a string, nested lists of them, or an array of parsed numbers."""
    if dtype.hasobject:
        return _strings(name, values)
    if dtype.kind == "c":
        raise InputError(f"Input {name!r} is {dtype.name}, which JSON lacks. Send it as .npz.")
    try:
        numbers = np.asarray(values, np.float64)
    except (OverflowError, TypeError, ValueError) as error:
        raise InputError(
            f"Input {name!r} expects {dtype.name} numbers in rows of equal length, but: "
            f"{str(error)[:200]}"
        ) from None
    norm = _measure_norm(name, values, numbers.ndim)
    if bounds := _integer_bounds(dtype):
        return _integers(name, values, numbers, norm, dtype, *bounds)
    if norm <= _largest(dtype):
        return numbers.astype(dtype)
    return _floats(name, values, numbers, dtype)


def _measure_norm(name: str, values: Any, rank: int) -> float:
    """The Euclidean norm, which bounds every element, or NaN unless all are numbers in lists.

    Refuses strings such as "2", which NumPy parses as numbers.
    """
    elements = [values]
    for _ in range(rank):
        if not (elements and isinstance(elements[0], list)):
            return math.nan
        elements = elements[0] if len(elements) == 1 else list(chain.from_iterable(elements))
    try:
        return math.hypot(*elements)
    except TypeError:
        for element in elements:
            if isinstance(element, str) and element not in _SPELLED:
                detail = f"Input {name!r} expects numbers, but got the string {element!r:.60}."
                raise InputError(detail) from None
        return math.nan


def _floats(name: str, values: Any, numbers: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if np.abs(numbers).max(initial=0) <= _largest(dtype):
        return numbers.astype(dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        array = numbers.astype(dtype)
    unusual = ~(np.abs(numbers) <= _largest(dtype))
    pairs = zip(np.asarray(values, object)[unusual].tolist(), array[unusual].tolist(), strict=True)
    for value, stored in pairs:
        if not _is_faithful(_SPELLED.get(value, value), stored):
            raise _misfit(name, value, dtype)
    return array


def _is_faithful(value: Any, stored: float) -> bool:
    """The largest float32 is written as 3.4028235e38, which is a little more than it."""
    if not isinstance(value, int | float):
        return False
    return math.isnan(stored) if math.isnan(value) else math.isclose(value, stored, rel_tol=1e-2)


@cache
def _largest(dtype: np.dtype) -> float:
    return float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]


@cache
def _integer_bounds(dtype: np.dtype) -> tuple[int, int] | None:
    if dtype.kind == "b":
        return 0, 1
    if "int" not in dtype.name:
        return None
    limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    return int(limits.min), int(limits.max)


def _integers(
    name: str, values: Any, numbers: np.ndarray, norm: float, dtype: np.dtype, low: int, high: int
) -> np.ndarray:
    exact = np.rint(numbers) == numbers
    if not norm < min(-low, high, EXACT_IN_FLOAT64 - 1):
        exact &= numbers >= max(low, 1 - EXACT_IN_FLOAT64)
        exact &= numbers <= min(high, EXACT_IN_FLOAT64 - 1)
    if exact.all():
        return numbers.astype(dtype)
    # A float this large may already have lost digits, so only true integers pass.
    originals = np.asarray(values, object)
    for value in originals[~exact].tolist():
        if not isinstance(value, int) or not low <= value <= high:
            raise _misfit(name, value, dtype)
    array = np.where(exact, numbers, 0).astype(dtype)
    array[~exact] = originals[~exact]
    return array


def _strings(name: str, values: Any) -> np.ndarray:
    array = np.array(values, object)
    for value in array.reshape(-1).tolist():
        if not isinstance(value, str):
            raise InputError(
                f"Input {name!r} expects strings in rows of equal length, but got {value!r:.60}."
            )
    return array


def _misfit(name: str, value: Any, dtype: np.dtype) -> InputError:
    shown = "null" if value is None else f"{value!r:.60}"
    return InputError(f"Input {name!r} expects {dtype.name}, which cannot hold {shown}.")
