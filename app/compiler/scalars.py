"""The table of scalar operations: what each means, and roughly what it costs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from app.compiler.dtypes import Array, DType, highest, is_float, is_integer, lowest

_erfc = np.vectorize(math.erfc, otypes=[np.float64])
_erf = np.vectorize(math.erf, otypes=[np.float64])

GELU_TANH_SCALE = math.sqrt(2 / math.pi)
GELU_TANH_CUBIC = 0.044715


@dataclass(frozen=True)
class Scalar:
    meaning: Callable[..., Any]
    cost: int = 1
    """In simple instructions."""
    predicate: bool = False
    """Whether the result is a bool, whatever the arguments are."""


def _divide(left: Array, right: Array) -> Any:
    if is_float(left.dtype):
        return left / right
    return (left - np.fmod(left, right)) // right  # integers round toward zero


def _power(base: Array, exponent: Array) -> Any:
    if is_float(base.dtype):
        return np.power(base, exponent)
    reciprocal = np.where(np.abs(base) == 1, np.power(base, exponent & 1), 0)
    return np.where(exponent < 0, reciprocal, np.power(base, np.maximum(exponent, 0)))


def _gelu_tanh(x: Array) -> Any:
    return 0.5 * x * (1 + np.tanh(GELU_TANH_SCALE * (x + GELU_TANH_CUBIC * x**3)))


SCALARS: dict[str, Scalar] = {
    "add": Scalar(np.add),
    "sub": Scalar(np.subtract),
    "mul": Scalar(np.multiply),
    "div": Scalar(_divide, 5),
    "fmod": Scalar(np.fmod, 40),  # has the dividend's sign
    "pow": Scalar(_power, 80),
    "min": Scalar(np.minimum),  # both give NaN if either argument is NaN
    "max": Scalar(np.maximum),
    "neg": Scalar(np.negative),
    "abs": Scalar(np.abs),
    "floor": Scalar(np.floor),
    "ceil": Scalar(np.ceil),
    "round": Scalar(np.rint),
    "sqrt": Scalar(np.sqrt, 6),
    "exp": Scalar(np.exp, 14),
    "log": Scalar(np.log, 20),
    "tanh": Scalar(np.tanh, 24),
    "sigmoid": Scalar(lambda x: 1 / (1 + np.exp(-x)), 20),
    "erf": Scalar(_erf, 24),
    "gelu": Scalar(lambda x: 0.5 * x * _erfc(-x / math.sqrt(2)), 20),
    "gelu_tanh": Scalar(_gelu_tanh, 22),
    "expm1": Scalar(np.expm1, 80),
    "log1p": Scalar(np.log1p, 24),
    "sin": Scalar(np.sin, 22),
    "cos": Scalar(np.cos, 22),
    "tan": Scalar(np.tan, 80),
    "asin": Scalar(np.arcsin, 80),
    "acos": Scalar(np.arccos, 80),
    "atan": Scalar(np.arctan, 80),
    "sinh": Scalar(np.sinh, 80),
    "cosh": Scalar(np.cosh, 80),
    "asinh": Scalar(np.arcsinh, 80),
    "acosh": Scalar(np.arccosh, 80),
    "atanh": Scalar(np.arctanh, 80),
    "and": Scalar(np.bitwise_and),
    "or": Scalar(np.bitwise_or),
    "xor": Scalar(np.bitwise_xor),
    "not": Scalar(np.invert),
    "shift_left": Scalar(np.left_shift),
    "shift_right": Scalar(np.right_shift),
    "eq": Scalar(np.equal, predicate=True),
    "ne": Scalar(np.not_equal, predicate=True),
    "lt": Scalar(np.less, predicate=True),
    "le": Scalar(np.less_equal, predicate=True),
    "where": Scalar(np.where),
    "cast": Scalar(lambda x: x),  # the node's type does the work
}


def can_fail(operation: str, dtype: DType) -> bool:
    """Whether a zero as the second argument is an error."""
    return operation in ("div", "fmod") and is_integer(dtype)


def identity(operation: str, dtype: DType) -> float:
    """What a reduction by `operation` gives for no elements."""
    return {"add": 0, "mul": 1, "max": lowest(dtype), "min": highest(dtype)}[operation]
