"""Stores the default values of optional inputs in the compile cache, and maps them from there.

An executor on another machine has the cache, but no model file.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from app.compiler.dtypes import Array
from app.compiler.source import numpy_dtype
from app.runtime.cache import CompileCache
from app.runtime.weights import TensorIndex, WeightWriter


@dataclass(frozen=True)
class _StoredTensor:
    dtype: str
    shape: tuple[int, ...]
    file: str
    offset: int


@dataclass(frozen=True)
class _DefaultsRecord:
    tensors: dict[str, _StoredTensor]
    strings: dict[str, tuple[tuple[int, ...], list[str]]]
    """The shape and the flat elements of each string tensor."""


def write_default_values(
    cache: CompileCache, record_name: str, values: Mapping[str, Array], index: TensorIndex
) -> set[str]:
    """Returns the names of the cache files that hold `values`. Those in `index` are shared."""
    numeric = {name: array for name, array in values.items() if not array.dtype.hasobject}
    with cache.new_file() as file:
        writer = WeightWriter(cache, file, index)
        locations = {name: writer.add(array) for name, array in numeric.items()}
        files = [weight_file.name for weight_file in writer.finish()]
    tensors = {
        name: _StoredTensor(numeric[name].dtype.name, numeric[name].shape, files[block], offset)
        for name, (block, offset) in locations.items()
    }
    strings = {
        name: (array.shape, array.ravel().tolist())
        for name, array in values.items()
        if name not in numeric
    }
    cache.write(record_name, _DefaultsRecord(tensors, strings))
    return {record_name, *files}


def read_default_values(cache: CompileCache, record_name: str) -> dict[str, Array] | None:
    """Returns None if a file is missing or damaged."""
    record = cache.read(record_name, _DefaultsRecord)
    if record is None:
        return None
    files = {name: cache.map_weights(name) for name in {t.file for t in record.tensors.values()}}
    values: dict[str, Array] = {
        name: np.array(elements, object).reshape(shape)
        for name, (shape, elements) in record.strings.items()
    }
    for name, tensor in record.tensors.items():
        if (content := files[tensor.file]) is None:
            return None
        dtype, count = numpy_dtype(tensor.dtype), math.prod(tensor.shape)
        values[name] = np.frombuffer(content, dtype, count, tensor.offset).reshape(tensor.shape)
    return values
