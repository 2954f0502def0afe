"""Quantization, and products of quantized tensors, for every quantized type."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from onnx import TensorProto, helper

from app.compiler.dtypes import FLOAT32, FLOAT64, HALVES, Array, DType
from app.engines.host.kernels.numeric import cast_tensor, widen_to_float


def quantize_linear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    dtype = helper.tensor_dtype_to_np_dtype(output_dtype or TensorProto.UINT8)
    divisor = _broadcast_parameter(scale, x.shape, axis, block_size)
    if precision:
        division_dtype = helper.tensor_dtype_to_np_dtype(precision)
        x, divisor = x.astype(division_dtype), divisor.astype(division_dtype)
    else:
        division_dtype = scale.dtype if scale.dtype in (*HALVES, FLOAT32) else FLOAT64
    quotient = (widen_to_float(x) / widen_to_float(divisor)).astype(division_dtype, copy=False)
    if zero_point is None:
        return _round_and_saturate(quotient, np.zeros((), dtype), saturate)
    offset = _broadcast_parameter(zero_point, x.shape, axis, block_size)
    return _round_and_saturate(quotient, offset, saturate)


def dequantize_linear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    """The caller converts the result to `output_dtype`, or else to the type of `scale`."""
    result = x.astype(np.float32)
    if zero_point is not None:
        result -= _broadcast_parameter(zero_point.astype(np.float32), x.shape, axis, block_size)
    result *= _broadcast_parameter(scale.astype(np.float32), x.shape, axis, block_size)
    return result


def multiply_quantized(
    a: Array,
    a_scale: Array,
    a_zero_point: Array,
    b: Array,
    b_scale: Array,
    b_zero_point: Array,
    y_scale: Array,
    y_zero_point: Array,
) -> Array:
    def align_rows(parameter: Array) -> Array:
        return parameter[:, None] if parameter.ndim == 1 else parameter

    rows = np.atleast_2d(a).astype(np.float64) - align_rows(a_zero_point).astype(np.float64)
    columns = (b[:, None] if b.ndim == 1 else b).astype(np.float64) - b_zero_point.astype(
        np.float64
    )
    scale = align_rows(a_scale).astype(np.float32) * b_scale.astype(np.float32)
    product = (rows @ columns).astype(np.float32) * (scale / y_scale.astype(np.float32))
    vector_axes = (-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1)
    return _round_and_saturate(product, y_zero_point, saturate=1).squeeze(vector_axes)


def convolve_integers(
    x: Array,
    w: Array,
    x_zero_point: Array | None = None,
    w_zero_point: Array | None = None,
    **attributes: Any,
) -> Array:
    """The sums are exact: they are integers in float64."""
    from onnx.reference.ops.op_conv import Conv

    def center(tensor: Array, zero_point: Array | None) -> Array:
        offset = 0 if zero_point is None else _broadcast_parameter(zero_point, tensor.shape, 0, 0)
        return tensor.astype(np.float64) - offset

    operands: list[Any] = [center(x, x_zero_point), center(w, w_zero_point)]
    return np.asarray(Conv.eval(*operands, **attributes))


def convolve_quantized(
    x: Array,
    x_scale: Array,
    x_zero_point: Array,
    w: Array,
    w_scale: Array,
    w_zero_point: Array,
    y_scale: Array,
    y_zero_point: Array,
    bias: Array | None = None,
    **attributes: Any,
) -> Array:
    sums = convolve_integers(x, w, x_zero_point, w_zero_point, **attributes)
    if bias is not None:
        sums += _broadcast_parameter(bias, sums.shape, 1, 0)
    scale = _broadcast_parameter(x_scale * w_scale / y_scale, sums.shape, 1, 0)
    return _round_and_saturate(sums.astype(np.float32) * scale, y_zero_point, saturate=1)


def _round_and_saturate(quotient: Array, zero_point: Array, saturate: int) -> Array:
    """Return `saturate(quotient + zero_point)`, with the type of `zero_point`."""
    dtype: DType = zero_point.dtype
    values, offset = widen_to_float(quotient), widen_to_float(zero_point)
    if "int" not in dtype.name:
        shifted = np.where(offset == 0, values, values + offset)  # keeps the sign of -0
        return cast_tensor(shifted, to=helper.np_dtype_to_tensor_dtype(dtype), saturate=saturate)
    limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    result = np.rint(values, out=np.empty_like(values))
    result += offset
    return np.clip(result, limits.min, limits.max, out=result).astype(np.int32).astype(dtype)


def _broadcast_parameter(
    parameter: Array, shape: tuple[int, ...], axis: int, block_size: int
) -> Array:
    """Make a per-tensor, per-axis or blocked scale or zero point broadcastable to `shape`."""
    if parameter.size == 1 and (parameter.ndim <= 1 or not block_size):
        return parameter.reshape(())
    axis = normalize_axis_index(axis, len(shape))
    expected: tuple[int, ...] = (shape[axis],)
    if block_size:
        expected = (*shape[:axis], -(-shape[axis] // block_size), *shape[axis + 1 :])
    if parameter.shape != expected:
        raise ValueError(
            f"a scale or zero point has shape {list(parameter.shape)}; expected {list(expected)} "
            f"for axis={axis} and block_size={block_size}"
        )
    if block_size:
        return parameter.take(np.arange(shape[axis]) // block_size, axis)
    return parameter.reshape(-1, *(1,) * (len(shape) - axis - 1))
