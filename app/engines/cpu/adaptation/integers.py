"""Quantised products, whose factors fit in far fewer than 32 bits."""

import numpy as np

from app.compiler.builder import Builder
from app.compiler.dtypes import FLOAT32, INT32, Array
from app.compiler.folding import constant_of
from app.compiler.graph import Node
from app.compiler.passes.integer_bounds import fits, span_of
from app.compiler.passes.matching import operands, operation_of, with_scalar
from app.compiler.primitives.products import MatMul
from app.engines.cpu.adaptation.primitives import Tiled
from app.engines.cpu.adaptation.tiling import Product, tiled
from app.engines.cpu.kernels.words import BYTES, SHORTS
from app.engines.cpu.target import Target

_DEEPEST_EXACT_SUM = 2**31 // 255**2
_SAMPLE = 16


def integer_product(
    b: Builder, operation: Product, x: Node, weights: Node, target: Target
) -> Node | None:
    if target.byte_products and fits(span_of(weights), BYTES.right) and (found := _as_bytes(b, x)):
        raw, zero = found
        if product := tiled(b, operation, raw, weights, BYTES, fill=zero):
            sums = b.reduce("add", weights, _summed_axes(operation, weights.rank))
            return b.map("sub", product, b.map("mul", zero, _per_filter(b, operation, sums)))
    if fits(span_of(weights), SHORTS.right) and fits(span_of(x), SHORTS.left):
        return tiled(b, operation, x, weights, SHORTS)
    return None


def dequantized_product(
    b: Builder, operation: Product, x: Node, weights: Array, target: Target
) -> Node | None:
    """A product of two tensors that were just dequantised, as in a QDQ model, done on integers."""
    if not (found := _dequantized(x)):
        return None
    (whole, scale), axes = found, _summed_axes(operation, weights.ndim)
    shallow = np.prod([weights.shape[axis] for axis in axes]) <= _DEEPEST_EXACT_SUM
    steps = _steps_of(weights, axes) if shallow and max(map(abs, span_of(whole))) <= 255 else None
    if steps is None:
        return None
    product = integer_product(
        b, operation, whole, b.constant(np.rint(weights / steps).astype(INT32)), target
    )
    factors = _per_filter(b, operation, b.constant((steps * scale).astype(FLOAT32)))
    return product and b.map("mul", b.cast(product, FLOAT32), factors)


def fold_requantization(b: Builder, node: Node) -> Node | None:
    """`round((sums * factors + bias) / step)` needs no division, where the sums are a product's."""
    found = operation_of(node) == "round" and with_scalar(node.inputs[0], "div")
    if not (found and found[0].has_one_user and 2.0**-60 < found[1] < 2.0**60):
        return None
    x, step = found
    for scaled, bias in (*operands(x, "add"), (x, b.scalar(0, x.dtype))):
        for sums, factors in operands(scaled, "mul"):
            fixed = constant_of(factors) is not None and constant_of(bias) is not None
            if fixed and scaled.has_one_user and _is_integer_product(sums):
                y = b.map("mul", sums, b.map("div", factors, step))
                return b.map("round", b.map("add", y, b.map("div", bias, step)))
    return None


def _is_integer_product(node: Node) -> bool:
    while operation_of(node) in ("cast", "sub"):
        node = node.inputs[0]
    return isinstance(node.primitive, Tiled) and node.dtype == INT32


def _summed_axes(operation: Product, rank: int) -> tuple[int, ...]:
    """Of the weights."""
    return (rank - 2,) if isinstance(operation, MatMul) else tuple(range(1, rank))


def _per_filter(b: Builder, operation: Product, reduced: Node) -> Node:
    """Weights reduced to one value for each filter, shaped to broadcast over the result."""
    return reduced if isinstance(operation, MatMul) else b.squeeze(reduced, [1])


def _dequantized(x: Node) -> tuple[Node, float] | None:
    """The integers and the scale that `x` is the product of."""
    scaled = with_scalar(x, "mul")
    if scaled and operation_of(scaled[0]) == "cast" and scaled[0].inputs[0].dtype == INT32:
        return scaled[0].inputs[0], scaled[1]
    return None


def _steps_of(weights: Array, axes: tuple[int, ...]) -> Array | None:
    """For each filter, a step such that each of its weights is at most 255 whole steps.

    Folding has made the weights floats, but the largest of a filter is some number of steps.
    """
    peaks = np.abs(weights).max(axes, keepdims=True)
    if not np.isfinite(peaks).all():
        return None
    peaks = np.where(peaks > 0, peaks, 1)
    shares = np.moveaxis(weights / peaks, axes, range(-len(axes), 0)).reshape(peaks.size, -1)
    counts = np.zeros(peaks.size, FLOAT32)

    def is_whole(steps: Array) -> Array:
        return np.asarray(np.isclose(np.rint(steps), steps, rtol=5e-7, atol=0).all(axis=1))

    for count in (127, *range(1, 256)):
        (open_,) = np.nonzero(counts == 0)
        likely = open_[is_whole(shares[open_, :_SAMPLE] * count)]
        counts[likely[is_whole(shares[likely] * count)]] = count
        if counts.all():
            return np.asarray(peaks / counts.reshape(peaks.shape))
    return None


def _as_bytes(b: Builder, x: Node) -> tuple[Node, Node] | None:
    """Unsigned bytes and a scalar whose difference is `x`, both still as int32."""
    raw, zero = next(operands(x, "sub"), (x, b.scalar(0, INT32)))
    low, high = span_of(raw)
    least, most = span_of(zero)  # it must be a byte too, to pad with
    if zero.rank or not fits((min(low, least) - low, max(high, most) - low), BYTES.left):
        return None
    return (b.map("sub", raw, low), b.map("sub", zero, low)) if low else (raw, zero)
