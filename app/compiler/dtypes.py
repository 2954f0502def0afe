"""The element types that native code handles."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

type DType = np.dtype[Any]
type Array = NDArray[Any]

BOOL: DType = np.dtype(np.bool_)
UINT8: DType = np.dtype(np.uint8)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

HALVES = (FLOAT16, BFLOAT16)
"""Stored and moved as they are, but computed in float32."""

NATIVE: dict[str, DType] = {
    dtype.name: dtype
    for dtype in (
        BOOL,
        *HALVES,
        FLOAT32,
        FLOAT64,
        *map(np.dtype, ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]),
    )
}


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def lowest(dtype: DType) -> float:
    if dtype == BOOL:
        return False
    return -np.inf if is_float(dtype) else int(np.iinfo(dtype).min)


def highest(dtype: DType) -> float:
    if dtype == BOOL:
        return True
    return np.inf if is_float(dtype) else int(np.iinfo(dtype).max)
