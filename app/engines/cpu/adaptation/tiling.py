"""Brings a product into the form that the tiles take: padded, and in whole words."""

from dataclasses import replace

import numpy as np

from app.compiler.builder import Builder
from app.compiler.dtypes import INT32, DType
from app.compiler.graph import Node
from app.compiler.primitives.base import known, replaced
from app.compiler.primitives.indexing import Pad
from app.compiler.primitives.maps import Map
from app.compiler.primitives.products import MatMul
from app.compiler.primitives.sources import Constant
from app.compiler.primitives.windows import Convolution, Geometry
from app.compiler.sizes import Size, maximum
from app.engines.cpu.adaptation.primitives import Tiled
from app.engines.cpu.kernels.words import FLOATS, Words

Product = MatMul | Convolution


def depth_axes(operation: Product, x: Node, weights: Node) -> tuple[int, int]:
    """The axis of each input that is summed over."""
    return (x.rank - 1, weights.rank - 2) if isinstance(operation, MatMul) else (1, 1)


def tiled(
    b: Builder, operation: Product, x: Node, weights: Node, words: Words, fill: Node | None = None
) -> Node | None:
    """A convolution is padded with `fill`, or zeros. None if its groups would split a word."""
    x, weights = _narrowed(b, x, words.left), b.cast(weights, words.right)
    along, across = depth_axes(operation, x, weights)
    is_rectified = words == FLOATS and isinstance(operation, Convolution) and _is_rectified(x)
    before: tuple[Size, ...] = (0,) * x.rank
    after = before
    if isinstance(operation, Convolution):
        # A padded copy costs little beside the products, and spares their loops all bounds checks.
        geometry = operation.geometry
        before, after = (0, 0, *geometry.before), (0, 0, *_overhang(geometry, x.shape[2:]))
        operation = replace(operation, geometry=replace(geometry, before=(0,) * (x.rank - 2)))
    if words.count > 1 and (spare := -known([weights.shape[across]])[0] % words.count):
        if isinstance(operation, Convolution) and operation.groups > 1:
            return None
        after = replaced(after, {along: spare})
        assert isinstance(weights.primitive, Constant)
        amounts = [(0, spare * (axis == across)) for axis in range(weights.rank)]
        weights = b.constant(np.pad(weights.primitive.array, amounts))
    if any(size != 0 for size in (*before, *after)):
        x = b.add(Pad(before, after), x, b.cast(fill, x.dtype) if fill else b.scalar(0, x.dtype))
    return b.add(Tiled(operation, words, is_rectified), x, weights)


def _is_rectified(x: Node) -> bool:
    """Return whether `x` is the maximum of something and zero."""
    return x.primitive == Map("max", x.dtype) and any(
        isinstance(operand.primitive, Constant) and not operand.primitive.array.any()
        for operand in x.inputs
    )


def _narrowed(b: Builder, x: Node, dtype: DType) -> Node:
    """Bytes that were widened for arithmetic are taken from where they still are bytes."""
    widened = x.primitive == Map("cast", INT32) and x.inputs[0].dtype == dtype
    return x.inputs[0] if widened else b.cast(x, dtype)


def _overhang(geometry: Geometry, sides: tuple[Size, ...]) -> list[Size]:
    """How far the last window reaches past the end of each axis."""
    last = geometry.source(
        tuple(n - 1 for n in geometry.output), tuple(n - 1 for n in geometry.taps)
    )
    return [maximum(reach + 1 - size, 0) for reach, size in zip(last, sides, strict=True)]
