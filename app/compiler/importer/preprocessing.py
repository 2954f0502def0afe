"""The steps of an image input as primitives, generic in the image's size.

Between steps an image is [batch, height, width, channels]. It is uint8 until it is normalised, and
so is rounded after each step, as in Pillow.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import assert_never

import numpy as np

from app.compiler import images
from app.compiler.builder import Builder
from app.compiler.dtypes import FLOAT32, FLOAT64, INT32, INT64, NATIVE, UINT8, DType, is_integer
from app.compiler.graph import Node
from app.compiler.guards import at_least, equal
from app.compiler.images import LARGEST_SIDE, Format, Layout, Step
from app.compiler.importer.operators.indexing import take
from app.compiler.importer.operators.shapes import pad_with
from app.compiler.importer.ports import Ports
from app.compiler.primitives.indexing import Addressing, Gather
from app.compiler.signature import TensorSpec
from app.compiler.sizes import Size, ceil_divide, maximum, minimum

_HEIGHT, _WIDTH, _CHANNELS = 1, 2, 3
_FRACTION_BITS = 22
_UINT32 = np.dtype(np.uint32)


def unpack(b: Builder, x: Node, source: Format) -> Node:
    for side in x.shape[1:]:
        b.sizes.require("the image has a side of {}", at_least(side, 1))
    if source == "xrgb8888":
        return b.slice(x, _CHANNELS, 1, 3)
    return _from_planes(b, x, source == "nv12") if source in ("nv12", "nv21") else x


def _from_planes(b: Builder, x: Node, u_first: bool) -> Node:
    """A plane of Y, then one of U and V pairs, each of which serves 2 x 2 pixels."""
    batch, rows, width = x.shape
    b.sizes.require(
        "its rows must be 3/2 of an even height, but {} is left over", equal(rows % 3, 0)
    )
    b.sizes.require("the width must be even, but {} is left over", equal(width % 2, 0))
    height = 2 * maximum(rows // 3, 1)
    down, across = b.iota(height, 0, 3), b.iota(width, 1, 3)
    is_luma = b.constant(np.array([True, False, False]))
    within_pair = b.constant(np.array([0, 0, 1] if u_first else [0, 1, 0], INT64))
    chroma_row = b.map("add", b.map("div", down, 2), b.size(height, INT64))
    chroma_column = b.map("add", b.map("mul", b.map("div", across, 2), 2), within_pair)
    row = b.map("where", is_luma, down, chroma_row)
    column = b.map("where", is_luma, across, chroma_column)
    return b.add(Gather(Addressing((batch, height, width, 3), (0, None, None))), x, row, column)


def as_model_input(b: Builder, x: Node, original: TensorSpec, layout: Layout) -> Node:
    x = _rounded(b, x, NATIVE[original.dtype])
    sides = ["batch size", "height", "width", "channel count"]
    if layout == "nchw":
        x, sides = b.move_axis(x, _CHANNELS, 1), [sides[axis] for axis in (0, 3, 1, 2)]
    wanted = original.shape or (None,) * 4
    for axis, size in enumerate(wanted, 4 - len(wanted)):
        if isinstance(size, int):
            reason = f"the steps leave a {sides[axis]} of {{}}, but the model takes {{}}"
            b.sizes.require(reason, equal(x.shape[axis], size))
            x = b.slice(x, axis, 0, size)
    return x if len(wanted) == 4 else b.squeeze(x, [0])


def apply_step(b: Builder, ports: Ports, step: Step, x: Node, given: Mapping[str, Node]) -> Node:
    """`given` has the step's parameters: constants, or in dynamic mode inputs."""

    def size(field: str, least: int) -> Size:
        value = ports.sizes(given[field]).item()
        b.sizes.require(f"{field} is {{}}, and must be at least {{}}", at_least(value, least))
        b.sizes.require(f"{field} may be up to {{}}, not {{}}", at_least(LARGEST_SIDE, value))
        return minimum(maximum(value, least), LARGEST_SIDE)

    match step:
        case images.Swap(order):
            reason = "the image has {} channels, and the order needs {}"
            b.sizes.require(reason, at_least(x.shape[_CHANNELS], max(order) + 1))
            return take(b, x, given["order"], _CHANNELS)
        case images.Crop():
            for axis, side, start in ((_HEIGHT, "height", "top"), (_WIDTH, "width", "left")):
                x = _crop(
                    b, x, axis, side, size(side, 1), size(start, 0) if start in given else None
                )
            return x
        case images.Resize(shortest_side=None):
            return _resize(b, x, size("height", 1), size("width", 1), step.filter)
        case images.Resize():
            short, sides = size("shortest_side", 1), x.shape[_HEIGHT:_CHANNELS]
            height, width = (maximum(short * side // minimum(*sides), short) for side in sides)
            for length in (height, width):
                reason = "a side may be up to {}, but so narrow an image would get one of {}"
                b.sizes.require(reason, at_least(LARGEST_SIDE, length))
            height, width = minimum(height, LARGEST_SIDE), minimum(width, LARGEST_SIDE)
            return _resize(b, x, height, width, step.filter)
        case images.Color():
            return _convert_color(b, x, given["matrix"], given["bias"])
        case images.Normalize():
            return _normalize(b, x, given)
        case images.Pad():
            top, left, bottom, right = (size(n, 0) for n in ("top", "left", "bottom", "right"))
            fill = _rounded(b, given["value"], x.dtype)
            return pad_with(b, x, (0, top, left, 0), (0, bottom, right, 0), fill)
        case _:
            assert_never(step)


def _crop(b: Builder, x: Node, axis: int, side: str, length: Size, start: Size | None) -> Node:
    reason = f"the image has a {side} of {{}}, and the crop needs {{}}"
    b.sizes.require(reason, at_least(x.shape[axis], length + (0 if start is None else start)))
    centered = maximum(x.shape[axis] - length, 0) // 2
    return b.slice(x, axis, centered if start is None else start, length)


def _rounded(b: Builder, x: Node, dtype: DType) -> Node:
    if is_integer(dtype) and x.dtype != dtype:
        limits = np.iinfo(dtype)
        nearest = b.map("floor", b.map("add", b.cast(x, FLOAT32), 0.5))
        x = b.map("min", b.map("max", nearest, limits.min), limits.max)
    return b.cast(x, dtype)


def _convert_color(b: Builder, x: Node, matrix: Node, bias: Node) -> Node:
    b.sizes.require("the image has {} channels, not {}", equal(x.shape[_CHANNELS], 3))
    result = bias
    for channel in range(3):
        column = b.squeeze(b.slice(matrix, 1, channel, 1), [1])
        plane = b.cast(b.slice(x, _CHANNELS, channel, 1), FLOAT32)
        result = b.map("add", result, b.map("mul", plane, column))
    return _rounded(b, result, x.dtype)


def _normalize(b: Builder, x: Node, given: Mapping[str, Node]) -> Node:
    for field, values in given.items():
        if values.shape not in ((), (1,)):
            reason = f"the image has {{}} channels, but {field} has {{}} values"
            b.sizes.require(reason, equal(x.shape[_CHANNELS], values.shape[0]))
    centered = b.map("sub", b.map("sub", b.cast(x, FLOAT32), given["mean"]), given["min"])
    return b.map("mul", centered, given["scale"])


def _resize(b: Builder, x: Node, height: Size, width: Size, kind: str) -> Node:
    """Across first, as Pillow does unless the height shrinks far more than the width."""
    for axis, size in ((_WIDTH, width), (_HEIGHT, height)):
        positions, weights = _taps(b, x.shape[axis], size, kind)
        weights = b.reshape(weights, weights.shape + (1,) * (_CHANNELS - axis))
        x = b.squeeze(_weighted_sum(b, take(b, x, positions, axis), weights, axis + 1), [axis + 1])
    return x


def _weighted_sum(b: Builder, x: Node, weights: Node, axis: int) -> Node:
    """Bytes are summed in Pillow's fixed point, which decides how ties round."""
    if x.dtype != UINT8:
        return b.reduce("add", b.map("mul", x, b.cast(weights, x.dtype)), [axis])
    half = b.map("where", b.map("lt", weights, 0), b.scalar(-0.5, FLOAT64), 0.5)
    steps = b.cast(b.map("add", b.map("mul", weights, 1 << _FRACTION_BITS), half), INT32)
    total = b.reduce("add", b.map("mul", b.cast(x, INT32), steps), [axis])
    nearest = b.cast(b.map("max", b.map("add", total, 1 << _FRACTION_BITS - 1), 0), _UINT32)
    return b.cast(b.map("min", b.map("shift_right", nearest, _FRACTION_BITS), 255), UINT8)


def _taps(b: Builder, before: Size, after: Size, kind: str) -> tuple[Node, Node]:
    """For each new position, the old ones that it averages and their weights."""
    reach = 2 if kind == "bicubic" else 1
    count = 2 * maximum(ceil_divide(reach * before, after), reach) + 1
    end = b.size(before, FLOAT64)
    scale = b.map("div", end, b.size(after, FLOAT64))
    widening = b.map("max", scale, 1)
    center = b.map("mul", b.map("add", b.cast(b.iota(after, 0, 2), FLOAT64), 0.5), scale)
    first = b.map("floor", b.map("add", b.map("sub", center, b.map("mul", widening, reach)), 0.5))
    positions = b.map("add", b.map("max", first, 0), b.cast(b.iota(count, 1, 2), FLOAT64))
    distance = b.map("div", b.map("sub", b.map("add", positions, 0.5), center), widening)
    weights = _filter(b, b.map("abs", distance), kind)
    weights = b.map("where", b.map("lt", positions, end), weights, 0)
    weights = b.map("div", weights, b.reduce("add", weights, [1]))
    inside = b.map("min", positions, b.map("sub", end, 1))
    return b.cast(inside, INT64), weights


def _filter(b: Builder, distance: Node, kind: str) -> Node:
    rest = b.map("sub", 1, distance)
    if kind == "bilinear":
        return b.map("max", rest, 0)
    # Keys' cubic with a = -1/2, factored: (1 - d)(1 + d - 3d^2/2), then (1 - d)(2 - d)^2/2.
    near = b.map("add", b.map("mul", distance, b.map("sub", 1, b.map("mul", distance, 1.5))), 1)
    to_end = b.map("max", b.map("sub", 2, distance), 0)
    far = b.map("mul", b.map("mul", to_end, to_end), 0.5)
    return b.map("mul", rest, b.map("where", b.map("lt", distance, 1), near, far))
