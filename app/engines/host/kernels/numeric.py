"""Bernoulli, Cast, DFT, Erf, OneHot and Pow."""

import math

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from onnx import TensorProto, helper, numpy_helper

from app.compiler.dtypes import FLOAT32, FLOAT64, Array, is_integer

_SATURATING_TYPES = (
    TensorProto.FLOAT8E4M3FN,
    TensorProto.FLOAT8E4M3FNUZ,
    TensorProto.FLOAT8E5M2,
    TensorProto.FLOAT8E5M2FNUZ,
)


def widen_to_float(x: Array) -> Array:
    """Convert to float32, or to float64 if the type of `x` has more precision."""
    is_wide = x.itemsize >= FLOAT32.itemsize and x.dtype != FLOAT32
    return x.astype(FLOAT64 if is_wide else FLOAT32, copy=False)


def cast_tensor(x: Array, *, to: int, saturate: int = 1, round_mode: str = "up") -> Array:
    """Cast to one of the types of `ml_dtypes`, which ONNX Runtime cannot return."""
    dtype = helper.tensor_dtype_to_np_dtype(to)
    if x.dtype.hasobject:
        x = x.astype(np.float64)
    if to == TensorProto.FLOAT8E8M0:
        return numpy_helper.to_float8e8m0(x, bool(saturate), round_mode)
    if saturate and to in _SATURATING_TYPES:
        return numpy_helper.saturate_cast(widen_to_float(x), dtype)
    return x.astype(dtype)


def draw_bernoulli(probabilities: Array, *, dtype: int = 0, seed: float | None = None) -> Array:
    generator = np.random.default_rng(
        None if seed is None else int(np.float32(seed).view(np.uint32))
    )
    return np.asarray(generator.random(probabilities.shape) < probabilities)


def compute_dft(
    x: Array,
    length: Array | None = None,
    axis_input: Array | None = None,
    *,
    inverse: int,
    onesided: int,
    axis: int = -2,
) -> Array:
    """The axis is an attribute before opset 20, and an input from then on."""
    axis = normalize_axis_index(axis if axis_input is None else axis_input.item(), x.ndim)
    if axis == x.ndim - 1 or x.shape[-1] not in (1, 2):
        raise ValueError(
            f"axis={axis} with shape {list(x.shape)}; the last axis must have size 1 (real) or 2 "
            "(complex), and cannot be transformed"
        )
    signal = x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]
    size = None if length is None else length.item()
    if inverse and onesided:
        return np.fft.irfft(signal, size, axis)[..., None]
    spectrum = (np.fft.ifft if inverse else np.fft.fft)(signal, size, axis)
    if onesided:
        spectrum = spectrum.take(range(spectrum.shape[axis] // 2 + 1), axis)
    return np.stack([spectrum.real, spectrum.imag], -1)


def compute_erf(x: Array) -> Array:
    return np.array(list(map(math.erf, x.flat)), np.float64).reshape(x.shape)


def compute_power(base: Array, exponent: Array) -> Array:
    """NumPy would compute a signed base with a uint64 exponent in float64, and lose precision."""
    if is_integer(base.dtype) and is_integer(exponent.dtype):
        exponent = exponent.astype(np.int64)
    return np.asarray(np.power(base, exponent))


def encode_one_hot(indices: Array, depth: Array, values: Array, *, axis: int) -> Array:
    class_count = int(depth.item())
    if class_count < 1 or values.shape != (2,):
        raise ValueError(
            f"depth={class_count} and values of shape {list(values.shape)}; "
            "expected a positive depth and shape [2]"
        )
    classes = indices.astype(np.int64)
    if indices.dtype.kind != "u":
        classes = np.where(classes < 0, classes + class_count, classes)
    is_hot = np.moveaxis(classes[..., None] == np.arange(class_count), -1, axis)
    return values.take(is_hot.astype(np.uint8))
