"""Resizing, as a weighted sum of gathers along each axis in turn."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

import numpy as np

from app.compiler.builder import Builder, UnsupportedError
from app.compiler.dtypes import FLOAT32, FLOAT64, INT64, is_float
from app.compiler.graph import Node
from app.compiler.guards import at_least, equal
from app.compiler.importer.operators.constants import checked_shape
from app.compiler.importer.operators.indexing import take
from app.compiler.importer.registry import Call, normal_axis, operator
from app.compiler.sizes import Size

_EXACT_DENOMINATOR = 64
"""A scale with a larger denominator rounds in float32."""
_LARGEST_DENOMINATOR = 4096
_LARGEST_SCALED_SIZE = 1 << 22
_LONGEST_REACH = 32
"""Each tap is a gather of its own, so a wider filter would be slow to compile."""
_TIE_TOLERANCE = 1e-6
"""As in ONNX Runtime, a coordinate this near to halfway between two pixels is a tie."""


@dataclass(frozen=True)
class _Axis:
    axis: int
    before: Size
    after: Size
    scale: float | None
    """None if the new size was given instead."""


@operator(
    "Resize", "Upsample", since=7, unless="it crops, keeps the aspect ratio or blends integers"
)
def resize(b: Builder, call: Call) -> Node:
    x, mode = call[0], call.choice("mode", "nearest", "linear", "bilinear", "cubic")
    if call.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise UnsupportedError("it keeps the aspect ratio")
    if call.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise UnsupportedError("it crops")
    if (mode != "nearest" and not is_float(x.dtype)) or 0 in x.shape:
        raise UnsupportedError("it interpolates integers, or an empty tensor")
    changes = _changes(b, call)
    if all(
        change.scale is not None and b.sizes.guard(equal(change.before, change.after), usual=False)
        for change in changes
    ):
        return x  # as in ONNX Runtime, even if the scales are not 1
    for change in changes:
        if change.scale not in (None, 1) or not b.sizes.prove(equal(change.before, change.after)):
            x = (_nearest if mode == "nearest" else _interpolated)(b, call, x, change)
    return x


def _changes(b: Builder, call: Call) -> list[_Axis]:
    x = call[0]
    axes = [normal_axis(axis, x.rank) for axis in call.get("axes") or range(x.rank)]
    if (sizes := call.optional(3)) is not None and 0 not in sizes.shape:
        pairs = zip(axes, checked_shape(b, call.sizes(3)), strict=True)
        return [_Axis(axis, x.shape[axis], size, None) for axis, size in pairs]
    scales = call.get("scales") or call.ports.constant(call[2 if call.opset >= 11 else 1]).tolist()
    if not all(scale > 0 for scale in scales):
        raise b.sizes.error(f"the scales {scales} are not all positive")
    changes = []
    for axis, scale in zip(axes, scales, strict=True):
        size = b.sizes.simplify(x.shape[axis])
        changes.append(_Axis(axis, size, b.extent(_scaled(b, call, size, scale)), scale))
    return changes


def _scaled(b: Builder, call: Call, size: Size, scale: float) -> Size:
    """The floor of a product in float32. A fraction stands for the scale as far as they agree."""
    ratio = Fraction(scale)
    if ratio.denominator > _EXACT_DENOMINATOR:
        ratio = ratio.limit_denominator(_LARGEST_DENOMINATOR)
        end = 0 if isinstance(size, int) else _first_disagreement(scale, ratio)
        if b.sizes.guard(at_least(size, end), usual=end < _LARGEST_DENOMINATOR):
            return math.floor(np.float32(scale) * np.float32(call.ports.fix(size)))
    return size * ratio.numerator // ratio.denominator


@lru_cache(maxsize=64)
def _first_disagreement(scale: float, ratio: Fraction) -> int:
    sizes = np.arange(_LARGEST_SCALED_SIZE)
    rounded = np.floor(np.float32(scale) * sizes.astype(np.float32))
    differs = rounded != sizes * ratio.numerator // ratio.denominator
    return int(differs.argmax()) if differs.any() else _LARGEST_SCALED_SIZE


def _scale(b: Builder, change: _Axis) -> Node:
    if change.scale is not None:
        return b.scalar(change.scale, FLOAT32)
    return b.map("div", b.size(change.after, FLOAT32), b.size(change.before, FLOAT32))


def _coordinates(b: Builder, call: Call, change: _Axis) -> Node:
    """Where each output position lies in the input."""
    at, scale = b.cast(b.iota(change.after), FLOAT32), _scale(b, change)
    before, after = b.size(change.before, FLOAT32), b.size(change.after, FLOAT32)
    shifted = b.map("div", b.map("add", at, 0.5), scale)
    centered, single = b.map("sub", shifted, 0.5), b.map("le", after, 1)
    match call.get("coordinate_transformation_mode", "asymmetric"):
        case "asymmetric":
            return b.map("div", at, scale)
        case "half_pixel":
            return centered
        case "tf_half_pixel_for_nn":  # a request may leave the size of this axis unchanged
            return b.map("where", b.map("eq", scale, 1), at, shifted)
        case "pytorch_half_pixel":
            return b.map("where", single, 0, centered)
        case "align_corners":
            stretched = b.map(
                "div", b.map("mul", at, b.map("sub", before, 1)), b.map("sub", after, 1)
            )
            return b.map("where", single, 0, stretched)
        case "half_pixel_symmetric":
            lost = b.map("sub", 1, b.map("div", after, b.map("mul", scale, before)))
            # ONNX Runtime rounds to float32 only at the end here, which decides its ties.
            offset = b.cast(b.map("mul", b.map("div", before, 2), lost), FLOAT64)
            shifted = b.map("div", b.map("add", b.cast(at, FLOAT64), 0.5), b.cast(scale, FLOAT64))
            return b.cast(b.map("sub", b.map("add", offset, shifted), 0.5), FLOAT32)
    raise ValueError("the coordinate transformation is unknown")


def _take_clamped(b: Builder, x: Node, positions: Node, change: _Axis) -> Node:
    indices = b.map("max", b.cast(positions, INT64), 0)
    return take(b, x, b.map("min", indices, b.size(change.before - 1, INT64)), change.axis)


def _nearest(b: Builder, call: Call, x: Node, change: _Axis) -> Node:
    oldest = "ceil" if change.scale is not None and change.scale < 1 else "floor"
    mode = call.get("nearest_mode", oldest)
    positions = _round_coordinates(b, _coordinates(b, call, change), mode)
    return _take_clamped(b, x, positions, change)


def _round_coordinates(b: Builder, coordinates: Node, mode: str) -> Node:
    if mode in ("floor", "ceil"):
        return b.map(mode, coordinates)
    below = b.map("floor", coordinates)
    past_half = b.map("sub", b.map("sub", coordinates, below), 0.5)
    limit = {"round_prefer_floor": _TIE_TOLERANCE, "round_prefer_ceil": -_TIE_TOLERANCE}[mode]
    return b.map("where", b.map("lt", limit, past_half), b.map("add", below, 1), below)


def _filter(b: Builder, call: Call, distance: Node) -> Node:
    if call.get("mode") in ("linear", "bilinear"):
        return b.map("max", b.map("sub", 1, distance), 0)

    def polynomial(*coefficients: float) -> Node:
        value = b.scalar(coefficients[0], FLOAT32)
        for coefficient in coefficients[1:]:
            value = b.map("add", b.map("mul", value, distance), coefficient)
        return value

    a = call.attributes["cubic_coeff_a"]
    far = b.map("where", b.map("lt", distance, 2), polynomial(a, -5 * a, 8 * a, -4 * a), 0)
    return b.map("where", b.map("le", distance, 1), polynomial(a + 2, -a - 3, 0, 1), far)


def _interpolated(b: Builder, call: Call, x: Node, change: _Axis) -> Node:
    squeeze = 1.0
    if call.get("antialias"):  # shrinking widens the filter
        ratio = change.scale or call.ports.fix(change.after) / call.ports.fix(change.before)
        squeeze = min(ratio, 1.0)
    reach = math.ceil((2 if call.get("mode") == "cubic" else 1) / squeeze)
    if reach > _LONGEST_REACH:
        raise UnsupportedError(f"its filter has {2 * reach} taps")
    at = _coordinates(b, call, change)
    offsets = b.constant(np.arange(1 - reach, reach + 1, dtype=FLOAT32)[:, None])
    positions = b.map("add", b.map("floor", at), offsets)
    weights = _filter(b, call, b.map("mul", b.map("abs", b.map("sub", positions, at)), squeeze))
    if call.get("exclude_outside"):
        last = b.size(change.before - 1, FLOAT32)
        inside = b.map("and", b.map("le", 0, positions), b.map("le", positions, last))
        weights = b.map("where", inside, weights, 0)
    if call.get("exclude_outside") or squeeze < 1:
        weights = b.map("div", weights, b.reduce("add", weights, [0]))
    trailing = (1,) * (x.rank - change.axis - 1)
    result = None
    for tap in range(2 * reach):
        position, weight = (b.squeeze(b.slice(n, 0, tap, 1), [0]) for n in (positions, weights))
        weight = b.cast(b.reshape(weight, (change.after, *trailing)), x.dtype)
        term = b.map("mul", _take_clamped(b, x, position, change), weight)
        result = term if result is None else b.map("add", result, term)
    assert result is not None
    return result
