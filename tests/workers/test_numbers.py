import math

import numpy as np
import pytest

from app.compiler.source import numpy_dtype
from app.errors import InputError
from app.workers.numbers import array_of


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("int64", [2**63 - 1, -(2**63), 2**53 + 1, 1.0]),
        ("int64", 2**62 + 1),
        ("uint64", [2**64 - 1, 0]),
        ("int8", [[-128], [127.0]]),
        ("int4", [-8, 7]),
        ("bool", [True, 0]),
        ("float16", [1.5, 65504, -math.inf]),
        ("bfloat16", [1.5]),
        ("float32", 2),
        ("string", [["a", "日本"]]),
    ],
)
def test_values_that_fit_arrive_exactly(dtype, values):
    array = array_of("x", values, numpy_dtype(dtype))
    assert array.dtype == numpy_dtype(dtype)
    assert array.tolist() == values


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("uint8", [256]),
        ("uint8", -1),
        ("int32", [1.5]),
        ("int32", [math.nan]),
        ("int64", [2**63]),
        ("int64", [2.0**60]),
        ("int64", np.array([2.0**53])),
        ("int4", [8]),
        ("bool", [2]),
        ("float16", [70000]),
        ("float32", [1e39]),
        ("float32", [10**400]),
        ("float32", [None]),
        ("float32", ["1e999"]),
        ("float8_e4m3fn", [1000]),
        ("float8_e4m3fn", [math.inf]),
        ("float4_e2m1fn", [100]),
        ("float32", ["cat"]),
        ("float32", [[1, 2], [3]]),
        ("float32", [{}]),
        ("string", ["a", 1]),
        ("string", [["a"], "b"]),
    ],
)
def test_values_that_do_not_fit_are_refused(dtype, values):
    with pytest.raises(InputError, match="'x' expects"):
        array_of("x", values, numpy_dtype(dtype))


def test_the_spelled_out_non_finite_numbers_are_read():
    array = array_of("x", ["NaN", "Infinity", "-Infinity"], np.dtype("float32"))
    np.testing.assert_array_equal(array, [math.nan, math.inf, -math.inf])
