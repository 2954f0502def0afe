"""A tensor's values from and to JSON."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson

from app.errors import InputError
from app.workers.numbers import array_of
from app.workers.tensors import Tensor, element_type, tensor_of, value_of

_WRITTEN_AS_THEY_ARE = {"bool", "float32", "float64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


def read_values(name: str, dtype: str, values: Any, shape: Sequence[int] | None) -> Tensor:
    """Nested values; or, with a shape, flat or nested ones."""
    array = array_of(name, values, element_type(dtype))
    tensor = tensor_of(name, array)
    if shape is None:
        return tensor
    nested_otherwise = array.ndim > 1 and array.size and array.shape != tuple(shape)
    if array.size != math.prod(shape) or nested_otherwise:
        raise InputError(
            f"Input {name!r} has the shape {list(shape)}, which takes {math.prod(shape)} values, "
            f"but its data has {array.size} in the shape {list(array.shape)}."
        )
    return Tensor(name, dtype, tuple(shape), tensor.data)


def widened(array: np.ndarray) -> np.ndarray:
    """The same values in a type that NumPy itself has, for bfloat16, int4 and their kin."""
    return array.astype(np.int8 if "int" in array.dtype.name else np.float32)


def write_values(tensor: Tensor, *, flat: bool) -> orjson.Fragment:
    """NaN and the infinities, which JSON lacks, become "NaN", "Infinity" and "-Infinity"."""
    if isinstance(tensor.data, list):
        return orjson.Fragment(dump_plain(_listed(tensor, flat)))
    array = value_of(tensor)
    if flat:
        array = array.reshape(-1)
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], -1)
    elif tensor.dtype not in _WRITTEN_AS_THEY_ARE:
        array = widened(array)
    if not array.ndim or not array.size:
        return orjson.Fragment(dump_plain(array.tolist()))
    aligned = array if array.flags.aligned else array.copy()
    text = orjson.dumps(aligned, option=orjson.OPT_SERIALIZE_NUMPY)
    has_null = b"n" in text
    return orjson.Fragment(dump_plain(array.tolist()) if has_null else text)


def _listed(tensor: Tensor, flat: bool) -> Any:
    if tensor.dtype != "string":
        return tensor.content[0]
    return tensor.data if flat else value_of(tensor).tolist()


def dump_plain(value: Any) -> bytes:
    return orjson.dumps(_spelled(value))


def _spelled(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, dict):
        return {key: _spelled(item) for key, item in value.items()}
    return [_spelled(item) for item in value] if isinstance(value, list) else value
