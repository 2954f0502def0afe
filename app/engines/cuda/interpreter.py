"""Runs generated kernels on the CPU, in Triton's interpreter. `TRITON_INTERPRET=1` must be set.

The interpreter lacks NVIDIA's math library, truncates to bfloat16 and multiplies its bits, and
gives a comparison the type of its arguments. That is mended here, so that it runs a GPU's source.
"""

import math
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from app.compiler.dtypes import BFLOAT16, FLOAT32, Array
from app.compiler.scalars import SCALARS
from app.engines.cuda.functions import define
from app.engines.cuda.images import Candidate

_MEANINGS = {name: scalar.meaning for name, scalar in SCALARS.items()}
_MEANINGS |= {"rint": np.rint, "erfc": np.vectorize(math.erfc, otypes=[np.float64])}
_builder = interpreter.interpreter_builder
_one_at_a_time = threading.Lock()
"""The interpreter patches Triton's modules while it runs."""


class _MathLibrary:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        meaning = _MEANINGS[name] if name in _MEANINGS else getattr(super(), name)

        def call(*tensors: Any) -> Any:
            first = tl.broadcast(*tensors)[0] if len(tensors) > 1 else tensors[0]
            values = meaning(*(tensor.handle.data for tensor in tensors))
            result = np.asarray(values, first.handle.data.dtype)
            return tl.tensor(interpreter.TensorHandle(result, first.dtype.scalar), first.type)

        return call


def _range(count: Any) -> range:
    """Triton 3.6 converts a loop's bound in a way that NumPy 2.4 refuses."""
    return range(count if isinstance(count, int) else count.handle.data.item())


def _numbers(handle: Any) -> Array:
    data: Array = handle.data
    return data.view(BFLOAT16) if handle.dtype == tl.bfloat16 else data


def _cast(handle: Any, wanted: Any) -> Any:
    if wanted.scalar == tl.bfloat16:
        rounded = _numbers(handle).astype(BFLOAT16).view(np.uint16)
        return interpreter.TensorHandle(rounded, tl.bfloat16)
    if handle.dtype == tl.bfloat16:
        handle = interpreter.TensorHandle(_numbers(handle).astype(FLOAT32), tl.float32)
    return type(_builder).cast_impl(_builder, handle, wanted)


def _dot(left: Any, right: Any, total: Any, *_: object) -> Any:
    product = _numbers(left).astype(FLOAT32) @ _numbers(right).astype(FLOAT32)
    return interpreter.TensorHandle(product + total.data, tl.float32)


def _binary(left: Any, right: Any, operation: Any) -> Any:
    result = type(_builder).binary_op(_builder, left, right, operation)
    return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


_builder.cast_impl, _builder.create_dot, _builder.binary_op = _cast, _dot, _binary
_builder.options = replace(
    _builder.options,
    sanitize_overflow=False,
    allowed_dot_input_precisions=("ieee", "tf32", "bf16x6"),
)


class Interpreted:
    def __init__(self, candidate: Candidate) -> None:
        self._function = define(candidate.source)
        self._function.fn.__globals__.update(lib=_MathLibrary(), range=_range)
        self._types = [tl.pointer_type(getattr(tl, name)) for name in candidate.pointers]

    def __call__(self, programs: int, arguments: Sequence[int]) -> None:
        """The arguments are addresses in this process, then sizes."""
        pointers = [
            tl.tensor(interpreter.TensorHandle(np.array([address], np.uint64), kind), kind)
            for kind, address in zip(self._types, arguments, strict=False)
        ]
        with _one_at_a_time, np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            self._function[(programs,)](*pointers, *arguments[len(pointers) :])
