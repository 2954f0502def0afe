"""A named value in the form in which it travels between processes and rests in the store."""

import math
import re
from functools import cache
from typing import Any

import msgspec
import numpy as np
import xxhash

from app.compiler.source import numpy_dtype
from app.errors import InputError
from app.workers.held import Held, lost_tensor
from app.workers.numbers import array_of

LARGEST_BYTES = 2**32 - 1
"""MessagePack's limit for one block of bytes."""
_INTEGER_KEY = re.compile("0|-?[1-9][0-9]{0,19}")


class Tensor(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """`data` is little-endian bytes in C order, or a flat list of strings.

    For a sequence, map or optional it is a list that holds the one value as lists and dicts.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]
    data: memoryview | list[Any] | Held

    @property
    def content(self) -> memoryview | list[Any]:
        """`data`, which must be here. A worker is left a `Held` only if fetching it failed."""
        if isinstance(self.data, Held):
            raise lost_tensor()
        return self.data


element_type = cache(numpy_dtype)


def is_container(dtype: str) -> bool:
    """Whether a `TensorSpec.dtype` is a sequence, map or optional."""
    return dtype.endswith(")")


@cache
def _dtype_name(dtype: np.dtype) -> str:
    return "string" if dtype.kind in "OU" else dtype.name


def tensor_of(name: str, array: np.ndarray) -> Tensor:
    """Wrap an array of native byte order; a C-contiguous one is not copied."""
    dtype, flat = _dtype_name(array.dtype), array.ravel()
    data = flat.tolist() if dtype == "string" else flat.view(np.uint8).data
    return Tensor(name, dtype, array.shape, data)


def container_of(name: str, dtype: str, value: Any) -> Tensor:
    return Tensor(name, dtype, (), [_plain(value)])


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def value_of(tensor: Tensor) -> Any:
    """An array over the tensor's own bytes, or a container as the runtime takes it."""
    data = tensor.content
    if isinstance(data, list):
        if is_container(tensor.dtype):
            return _typed(tensor.name, tensor.dtype, data[0])
        flat = np.array(data, object)
    elif tensor.dtype == "bool":
        flat = np.frombuffer(data, np.uint8) != 0
    else:
        flat = np.frombuffer(data, element_type(tensor.dtype))
    try:
        return flat.reshape(tensor.shape)
    except ValueError as error:
        raise InputError(f"Input {tensor.name!r} has an impossible shape: {error}") from None


def _typed(name: str, dtype: str, value: Any) -> Any:
    if not is_container(dtype):
        return array_of(name, value, element_type(dtype))
    kind, inner = dtype[:-1].split("(", 1)
    if kind == "optional":
        return None if value is None else _typed(name, inner, value)
    if kind == "seq" and isinstance(value, list):
        return [_typed(name, inner, item) for item in value]
    if kind == "map" and isinstance(value, dict):
        key_type, item_type = inner.split(",", 1)
        keys = list(value) if key_type == "string" else [_parse_key(name, key) for key in value]
        keys = _typed(name, key_type, keys).tolist()
        items = [_plain(_typed(name, item_type, item)) for item in value.values()]
        return dict(zip(keys, items, strict=True))
    raise InputError(f"Input {name!r} expects {dtype}, but got {value!r:.60}.")


def _parse_key(name: str, key: str) -> int:
    """An integer has one accepted spelling, so that two keys of a JSON object never merge."""
    if not _INTEGER_KEY.fullmatch(key):
        raise InputError(f"Input {name!r} expects integer keys, but got {key!r:.60}.")
    return int(key)


def size_of(tensors: list[Tensor]) -> int:
    """Roughly the bytes that these tensors take."""
    size = 0
    for tensor in tensors:
        data = tensor.data
        size += len(msgspec.msgpack.encode(data)) if isinstance(data, list) else len(data)
    return size


def digest_of_content(content: memoryview | list[Any]) -> int:
    data = content if isinstance(content, memoryview) else repr(content).encode()
    return xxhash.xxh3_64_intdigest(data)


def row_size(tensor: Tensor) -> int:
    """The items of `data` for each index of axis 0."""
    count = math.prod(tensor.shape[1:])
    return count if tensor.dtype == "string" else count * element_type(tensor.dtype).itemsize
