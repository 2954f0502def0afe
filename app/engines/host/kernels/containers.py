"""A sequence is a list. An optional is its element, or None."""

from typing import Any

import numpy as np

from app.compiler.dtypes import Array


def get_optional_element(value: Any) -> Any:
    if value is None:
        raise ValueError("the optional has no element")
    return value


def has_optional_element(value: Any = None) -> Array:
    return np.array(value is not None)


def concatenate_sequence(tensors: list[Array], *, axis: int, new_axis: int) -> Array:
    return np.stack(tensors, axis) if new_axis else np.concatenate(tensors, axis)
