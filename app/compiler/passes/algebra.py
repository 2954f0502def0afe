"""Removes work that changes nothing, and moves constant work into weights."""

from dataclasses import replace

import numpy as np

from app.compiler.builder import Builder
from app.compiler.dtypes import is_float
from app.compiler.folding import constant_of, scalar_of
from app.compiler.graph import Node
from app.compiler.passes.matching import operands, with_scalar
from app.compiler.primitives.indexing import Pad
from app.compiler.primitives.products import MatMul
from app.compiler.primitives.views import Reshape, Source, View
from app.compiler.primitives.windows import Convolution


def drop_neutral(b: Builder, node: Node) -> Node | None:
    """x * 1, x / 1 and x - 0. For floats, x + 0 stays: it turns -0 into 0."""
    neutral = {"mul": 1, "div": 1} | ({} if is_float(node.dtype) else {"add": 0, "sub": 0})
    for operation, value in neutral.items():
        if (found := with_scalar(node, operation)) and found[1] == value:
            return found[0]
    return None


def restore_batch_axes(b: Builder, node: Node) -> Node | None:
    """Merging the leading axes, swapping the last two and splitting again is one transpose."""
    if not isinstance(node.primitive, Reshape) or node.rank < 3:
        return None
    view = node.inputs[0]
    swap = View.of(view.shape, (Source(0), Source(2), Source(1))) if view.rank == 3 else None
    if view.primitive != swap or not isinstance(view.inputs[0].primitive, Reshape):
        return None
    merged = view.inputs[0]
    (x,) = merged.inputs
    if x.shape[-2:] == merged.shape[1:] and node.shape[-2:] == view.shape[1:]:
        return b.move_axis(b.reshape(x, node.shape[:-2] + x.shape[-2:]), -1, -2)
    return None


def fold_padding(b: Builder, node: Node) -> Node | None:
    """A convolution pads with zeros by itself. (A pooling window does not count its padding.)"""
    if not isinstance(convolution := node.primitive, Convolution):
        return None
    padded, weights = node.inputs
    if not isinstance(pad := padded.primitive, Pad) or scalar_of(padded.inputs[1]) != 0:
        return None
    if any(amount != 0 for amount in (*pad.before[:2], *pad.after[:2])):
        return None
    before = tuple(a + c for a, c in zip(convolution.geometry.before, pad.before[2:], strict=True))
    geometry = replace(convolution.geometry, before=before)
    return b.add(replace(convolution, geometry=geometry), padded.inputs[0], weights)


def _per_filter(layer: Node, operand: Node) -> bool:
    """Whether `operand` is a finite constant that varies only with the layer's filters."""
    if not isinstance(layer.primitive, Convolution | MatMul) or not is_float(layer.dtype):
        return False
    values = constant_of(operand)
    if values is None or not layer.has_one_user or operand.rank > layer.rank:
        return False
    filters = 1 if isinstance(layer.primitive, Convolution) else layer.rank - 1
    axes = enumerate(operand.shape, layer.rank - operand.rank)
    fits = all(size == 1 or (axis == filters and size == layer.shape[axis]) for axis, size in axes)
    return fits and bool(np.isfinite(values).all())


def _biased_layer(node: Node) -> tuple[Node, Node] | None:
    if node.has_one_user:
        for layer, bias in operands(node, "add"):
            if _per_filter(layer, bias):
                return layer, bias
    return None


def fold_scale(b: Builder, node: Node) -> Node | None:
    """(x @ w + bias) * scale is x @ (w * scale) + bias * scale, and so for a convolution."""
    for scaled, scale in operands(node, "mul"):
        layer, bias = _biased_layer(scaled) or (scaled, None)
        if not _per_filter(layer, scale) or scalar_of(scale) is not None:
            continue
        x, weights = layer.inputs
        if constant_of(weights) is None:
            continue
        is_convolution = isinstance(layer.primitive, Convolution)
        trailing = (1,) * (weights.rank - 1 if is_convolution else 0)
        factors = b.reshape(scale, (layer.shape[1 if is_convolution else -1], *trailing))
        b.origins |= layer.origins
        y = b.add(layer.primitive, x, b.map("mul", weights, factors))
        return y if bias is None else b.map("add", y, b.map("mul", bias, scale))
    return None


def fold_bias(b: Builder, node: Node) -> Node | None:
    """Two biases in a row are one."""
    for biased, second in operands(node, "add"):
        if (found := _biased_layer(biased)) and _per_filter(found[0], second):
            return b.map("add", found[0], b.map("add", found[1], second))
    return None
