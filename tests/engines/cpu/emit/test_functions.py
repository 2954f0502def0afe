"""The float32 functions against float64, over every exponent, both signs, NaN and infinity."""

from functools import partial

import numpy as np
import pytest

from app.compiler.dtypes import FLOAT32
from app.compiler.scalars import SCALARS
from app.engines.cpu.emit.scalars import compute
from tests.engines.cpu.emit.elementwise import compile_elementwise

LIMITS = {
    "exp": (2e-7, 2e-45),
    "log": (3e-7, 0),
    "log1p": (4e-7, 0),
    "tanh": (4e-7, 0),
    "erf": (3e-7, 2e-45),
    "sin": (3e-7, 1e-10),
    "cos": (3e-7, 1e-10),
    "sigmoid": (8e-6, 2e-38),
    "gelu": (3e-7, 3e-7),
    "gelu_tanh": (3e-7, 3e-7),
}
"""The error may be the first number times the result, plus the second."""


def samples():
    everywhere = np.arange(0, 2**32, 16_411, dtype=np.uint64).astype(np.uint32).view(FLOAT32)
    usual = np.linspace(-12, 12, 100_001, dtype=FLOAT32)
    ends = np.float32([0, 1e-45, 1, 87.3, 88.72, 88.73, 103.9, 104, 3.4028235e38, np.inf])
    return np.concatenate(
        [everywhere[~np.isnan(everywhere)], usual, ends, -ends, [np.nan]], dtype="f"
    )


@pytest.mark.parametrize("name", LIMITS)
def test_the_error_is_within_its_limit(name):
    x = samples()
    actual = compile_elementwise(partial(compute, name, FLOAT32), [FLOAT32], FLOAT32)(x)
    with np.errstate(all="ignore"):
        expected = SCALARS[name].meaning(x.astype(np.float64))
        expected = np.where(np.isinf(expected.astype(FLOAT32)), expected * np.inf, expected)
    if name.startswith("gelu"):  # the formula gives NaN there, and the code its limit
        expected[x == -np.inf] = 0
    np.testing.assert_allclose(actual, expected, *LIMITS[name])
