"""The values of variables from and to JSON, .npy and .npz."""

import io
import math
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import orjson

from api.formats import npz
from api.formats.json_body import JsonBody
from api.formats.json_tensors import read_values, write_values
from api.wire import Reply, SizeLimit
from app.compiler.dtypes import NATIVE
from app.compiler.signature import Signature, TensorSpec
from app.errors import InputError
from app.services.holdings import Variable
from app.services.run_requests import Shape
from app.workers.tensors import Tensor, value_of

_DEFAULT_DTYPE = "float32"
_EXACT_IN_FLOAT32 = 2**24


class VariableValue(msgspec.Struct, forbid_unknown_fields=True):
    """Nested `data`, flat `data` with a `shape`, or a `shape` alone for zeros."""

    dtype: str | None = None
    """By default the variable's present type, or float32 for a new variable."""
    shape: Shape | None = None
    data: Any = None


class VariableValues(msgspec.Struct, forbid_unknown_fields=True):
    variables: dict[str, VariableValue]


_ONE = JsonBody(VariableValue, 'a .npy file, or JSON like {"dtype": "float32", "data": [1, 2]}')
_SEVERAL = JsonBody(VariableValues, 'a .npz file, or JSON like {"variables": {"w": {"data": [1]}}}')


def read_one(name: str, body: bytes, limit: SizeLimit, existing: Mapping[str, Variable]) -> Tensor:
    if body.startswith(npz.NPY_MAGIC):
        # NumPy saves bfloat16 as plain pairs of bytes.
        return npz.read_npy(body, Signature((TensorSpec(name, "bfloat16", None),), ()))[0]
    return _read_all({name: _ONE.parse(body)}, limit, existing)[0]


def read_several(body: bytes, limit: SizeLimit, existing: Mapping[str, Variable]) -> list[Tensor]:
    if body.startswith(npz.NPZ_MAGIC):
        return npz.read_npz(body, Signature((), ()), limit)
    return _read_all(_SEVERAL.parse(body).variables, limit, existing)


def _read_all(
    values: dict[str, VariableValue], limit: SizeLimit, existing: Mapping[str, Variable]
) -> list[Tensor]:
    tensors, zeros = [], 0
    for name, value in values.items():
        dtype = value.dtype
        if dtype is None:
            dtype = existing[name].dtype if name in existing else _DEFAULT_DTYPE
        if dtype not in NATIVE:
            detail = f"The type of a variable is one of {list(NATIVE)}, not {dtype!r:.40}."
            raise InputError(detail, "invalid_datatype")
        if value.data is not None:
            tensors.append(read_values(name, dtype, value.data, value.shape))
            if value.dtype is None and name not in existing:
                _check_integers_kept(tensors[-1], value.data)
        elif value.shape is not None:
            size = math.prod(value.shape) * NATIVE[dtype].itemsize
            limit.check(zeros := zeros + size)
            tensors.append(Tensor(name, dtype, value.shape, memoryview(bytes(size))))
        else:
            raise InputError(
                f"The variable {name!r:.140} needs data, or a shape to fill with zeros."
            )
    return tensors


def _check_integers_kept(tensor: Tensor, data: Any) -> None:
    """Data that is all integers must not be rounded to a type that the caller never chose."""
    stored = value_of(tensor).ravel()
    large = np.abs(stored) >= _EXACT_IN_FLOAT32
    if not large.any():
        return
    elements = np.asarray(data, object).ravel()
    if all(isinstance(element, int) for element in elements):
        for element, rounded in zip(elements[large], stored[large].tolist(), strict=True):
            if element != rounded:
                raise InputError(
                    f"The new variable {tensor.name!r:.140} has no dtype, and {_DEFAULT_DTYPE} "
                    f"would round {element} to {rounded:.0f}. Give a dtype, such as int64."
                )


def write_one(value: Tensor, as_file: bool) -> Reply:
    if as_file:
        content = io.BytesIO()
        np.save(content, value_of(value), allow_pickle=False)
        return Reply(content.getvalue(), b"application/octet-stream")
    data = write_values(value, flat=False)
    return Reply(orjson.dumps({"dtype": value.dtype, "shape": value.shape, "data": data}))
