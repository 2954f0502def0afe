"""AveragePool, MaxPool and ConvTranspose."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from app.compiler.dtypes import Array
from app.compiler.scalars import identity


def compute_average_pool(x: Array, *, count_include_pad: int = 0, **geometry: Any) -> Array:
    """The part of a last window that extends beyond the padding is never counted."""
    values, indices, is_in_padded_input = _gather_windows(x, **geometry)
    is_inside = indices >= 0
    counts = (is_in_padded_input if count_include_pad else is_inside).sum(-1)
    return np.asarray(values.sum(-1, where=is_inside) / counts)


def compute_max_pool(x: Array, *, storage_order: int = 0, **geometry: Any) -> tuple[Array, Array]:
    """Return each window's first maximum or first NaN, and its index in the flattened `x`."""
    values, indices, _ = _gather_windows(x, **geometry)
    is_inside, sides = indices >= 0, x.shape[2:]
    maxima = values.max(-1, where=is_inside, initial=identity("max", x.dtype))
    is_match = is_inside & ((values == maxima[..., None]) | (values != values))
    first = np.where(is_match, indices, math.prod(sides) - 1).min(-1)
    if storage_order:
        first = np.ravel_multi_index(np.unravel_index(first, sides), sides, order="F")
    planes = np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(sides))
    return maxima, planes * math.prod(sides) + first


def convolve_transposed(
    x: Array, w: Array, bias: Array | None = None, *, group: int, **attributes: Any
) -> Array:
    """`onnx.reference` is correct only for one group, so each group gets a call of its own."""
    from onnx.reference.ops.op_conv_transpose import ConvTranspose

    groups: list[Any] = list(zip(np.split(x, group, 1), np.split(w, group), strict=True))
    y = np.concatenate([ConvTranspose.eval(*operands, **attributes) for operands in groups], 1)
    return y if bias is None else y + bias.reshape(-1, *[1] * (x.ndim - 2))


def _gather_windows(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str,
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> tuple[Array, Array, Array]:
    """Return three arrays whose last axis runs over a window.

    They hold its values, their indices in the flattened spatial axes (-1 outside the input), and
    whether they lie within the padded input.
    """
    rank = len(kernel_shape)
    indices, is_inside, is_in_padded_input = np.array(0), np.array(True), np.array(True)
    for axis, (size, tap_count) in enumerate(zip(x.shape[2:], kernel_shape, strict=True)):
        stride, dilation = (steps[axis] if steps else 1 for steps in (strides, dilations))
        span = (tap_count - 1) * dilation + 1
        before, after = pads[axis::rank] if pads and auto_pad != "VALID" else (0, 0)
        if auto_pad.startswith("SAME"):
            total = max((size - 1) // stride * stride + span - size, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        end = size + after - span + 1
        if ceil_mode:  # one more window, unless it would start after the input
            end = max(end, min(end + stride - 1, size))
        shape = [1] * (2 * rank)
        starts = np.arange(-before, end, stride)
        shape[axis], shape[rank + axis] = len(starts), tap_count
        coordinates = (starts[:, None] + np.arange(0, span, dilation)).reshape(shape)
        indices = indices * size + coordinates
        is_inside = is_inside & (coordinates >= 0) & (coordinates < size)
        is_in_padded_input = is_in_padded_input & (coordinates < size + after)
    window_shape = (*indices.shape[:rank], math.prod(kernel_shape))
    indices = np.where(is_inside, indices, -1).reshape(window_shape)
    planes = x.reshape(*x.shape[:2], math.prod(x.shape[2:]))
    return planes[:, :, indices], indices, is_in_padded_input.reshape(window_shape)
