"""Each scalar operation's machine code against its NumPy meaning, on awkward values."""

import itertools

import numpy as np
import pytest

from app.compiler.dtypes import BOOL, HALVES, NATIVE, is_float
from app.compiler.primitives.maps import Map
from app.compiler.scalars import SCALARS
from app.engines.cpu.emit import scalars
from tests.engines.cpu.emit.elementwise import compile_elementwise

BINARY = {
    *("add", "sub", "mul", "div", "fmod", "pow", "min", "max", "and", "or", "xor"),
    *("shift_left", "shift_right", "eq", "ne", "lt", "le"),
}
BITWISE = {"and", "or", "xor", "not", "shift_left", "shift_right"}
OF_KIND = {
    "f": SCALARS.keys() - BITWISE - {"cast", "where"},
    "i": BINARY | {"neg", "abs", "not"},
    "u": BINARY | {"neg", "abs", "not"},
    "b": {"and", "or", "xor", "not", "eq", "ne", "add", "mul", "min", "max"},
}


def awkward(dtype):
    if is_float(dtype):
        sizes = [0, 1e-30, 1e-3, 0.5, 1, 1.5, 2, 2.5, 7, 100.7, 6e4, np.inf]
        return np.array([*sizes, *(-float(size) for size in sizes), np.nan]).astype(dtype)
    if dtype == BOOL:
        return np.array([False, True])
    limits, bits = np.iinfo(dtype), 8 * dtype.itemsize
    small = [n for n in (-7, -2, -1, 0, 1, 2, 3, bits - 1, bits, 100) if n >= limits.min]
    return np.array([limits.min, limits.min + 1, *small, limits.max - 1, limits.max], dtype)


@pytest.mark.parametrize("dtype", [t for t in NATIVE.values() if t not in HALVES], ids=str)
def test_operations_have_their_numpy_meaning(dtype):
    left, right = map(np.array, zip(*itertools.product(awkward(dtype), repeat=2), strict=True))
    for operation in sorted(OF_KIND[dtype.kind]):
        arguments = [left, right] if operation in BINARY else [left]
        if operation in ("div", "fmod") and not is_float(dtype):
            arguments = [x[right != 0] for x in arguments]
        if operation.startswith("gelu"):  # the formula gives NaN there, and the code its limit
            arguments = [left[left != -np.inf]]
        result = BOOL if SCALARS[operation].predicate else dtype
        native = compile_elementwise(
            lambda *values, name=operation: scalars.compute(name, dtype, *values),
            [dtype] * len(arguments),
            result,
        )
        actual, expected = native(*arguments), Map(operation, result).evaluate(*arguments)
        if is_float(result):
            np.testing.assert_allclose(actual, expected, 1e-6, 2e-7, err_msg=operation)
        else:
            np.testing.assert_array_equal(actual, expected, err_msg=operation)


@pytest.mark.parametrize("source", NATIVE.values(), ids=str)
def test_casts_have_their_numpy_meaning(source):
    for target in NATIVE.values():
        x = awkward(source)
        if is_float(source) and target.kind in "iu":  # ONNX leaves the others undefined
            wide = x.astype(np.float64)
            x = x[(wide > np.iinfo(target).min - 1) & (wide < np.iinfo(target).max)]
        native = compile_elementwise(
            lambda value, target=target: scalars.cast(value, source, target), [source], target
        )
        actual, expected = native(x), Map("cast", target).evaluate(x)
        if is_float(target):
            actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        np.testing.assert_array_equal(actual, expected, err_msg=f"to {target}")
