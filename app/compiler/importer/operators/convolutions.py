"""Convolutions, and the geometry of sliding windows."""

from collections.abc import Sequence

from app.compiler.builder import Builder, UnsupportedError, static_shape
from app.compiler.graph import Node
from app.compiler.guards import at_least, equal
from app.compiler.importer.operators.normalization import per_channel
from app.compiler.importer.operators.shapes import pad_with
from app.compiler.importer.registry import Call, operator
from app.compiler.primitives.base import replaced
from app.compiler.primitives.views import Source
from app.compiler.primitives.windows import Convolution, Geometry
from app.compiler.sizes import Shape, Size, ceil_divide, maximum, product


def _steps(call: Call, name: str, rank: int) -> tuple[int, ...]:
    steps = tuple(call.get(name) or (1,) * rank)
    if len(steps) != rank or min(steps) < 1:
        raise ValueError(f"{name} does not fit the input")
    return steps


def _auto_pad(call: Call) -> str:
    return call.choice("auto_pad", "NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID", "")


def _split_padding(call: Call, amount: Size) -> tuple[Size, Size]:
    half = amount // 2
    return (half, amount - half) if _auto_pad(call) == "SAME_UPPER" else (amount - half, half)


def _explicit_padding(call: Call, axis: int, rank: int) -> tuple[int, int]:
    pads = call.get("pads") or [0] * (2 * rank)
    if len(pads) != 2 * rank or min(pads) < 0:
        raise ValueError("pads does not fit the input")
    return (0, 0) if _auto_pad(call) == "VALID" else (pads[axis], pads[axis + rank])


def compute_geometry(
    b: Builder, call: Call, sides: Shape, taps: Sequence[int]
) -> tuple[Geometry, Shape]:
    """The windows, and the padding after each axis."""
    rank = len(sides)
    strides, dilations = _steps(call, "strides", rank), _steps(call, "dilations", rank)
    if 0 in sides or min(taps) < 1:
        raise UnsupportedError("its input is empty")
    ends, output = [], []
    for axis, (size, count, stride) in enumerate(zip(sides, taps, strides, strict=True)):
        span = (count - 1) * dilations[axis] + 1
        if _auto_pad(call).startswith("SAME"):
            needed = (ceil_divide(size, stride) - 1) * stride + span - size
            before, after = _split_padding(call, maximum(needed, 0))
            length = ceil_divide(size, stride)
        else:
            before, after = padding = _explicit_padding(call, axis, rank)
            length = (size + before + after - span) // stride + 1
            if call.get("ceil_mode"):  # but no window may start in the padding after the input
                length = ceil_divide(size + before + after - span, stride) + 1
                if span - padding[1] < stride + 1 and b.sizes.guard(
                    at_least((length - 1) * stride, size + before), usual=False
                ):
                    length -= 1
        reason = f"axis {axis + 2} is too small for a window of {span}"
        b.sizes.require(reason, at_least(length, 1))
        ends.append((before, after))
        output.append(b.sizes.simplify(length))
    befores, afters = zip(*ends, strict=True)
    return Geometry(tuple(taps), strides, dilations, befores, tuple(output)), afters


def _convolve(b: Builder, x: Node, weights: Node, groups: int, geometry: Geometry) -> Node:
    filters, depth = static_shape(weights)[:2]
    if x.dtype != weights.dtype or filters % groups or not depth:
        raise ValueError("the weights do not fit the input")
    b.sizes.require(
        "the input has {} channels, the weights need {}", equal(x.shape[1], depth * groups)
    )
    x = b.reshape(x, replaced(x.shape, {1: depth * groups}))
    if depth == 1 and 1 < groups < filters:  # repeat channels, to have one filter for each
        spread = (x.shape[0], groups, filters // groups, *x.shape[2:])
        x = b.view(x, spread, [Source(axis + (axis > 1)) for axis in range(x.rank)])
        x, groups = b.reshape(x, (x.shape[0], filters, *x.shape[3:])), filters
    return b.add(Convolution(groups, geometry), x, weights)


def convolution(b: Builder, call: Call, x: Node, weights: Node, bias: Node | None) -> Node:
    weights = call.with_fixed_shape(b, weights)
    taps = static_shape(weights)[2:]
    if tuple(call.get("kernel_shape") or taps) != taps:
        raise b.sizes.error(f"kernel_shape is not that of the weights, {list(taps)}")
    geometry, _ = compute_geometry(b, call, x.shape[2:], taps)
    return _biased(b, _convolve(b, x, weights, call.get("group"), geometry), bias)


def _biased(b: Builder, y: Node, bias: Node | None) -> Node:
    return y if bias is None else b.map("add", y, per_channel(b, bias, y))


@operator("Conv", unless="the image is empty")
def conv(b: Builder, call: Call) -> Node:
    return convolution(b, call, call[0], call[1], call.optional(2))


@operator("ConvTranspose")
def conv_transpose(b: Builder, call: Call) -> Node:
    """One convolution gives every phase of the output, and a shuffle interleaves them.

    With stride s, y[q*s + r] is the sum over j of x[q - j] * w[j*s + r].
    """
    x, groups = call[0], call.get("group")
    batch, _, *sides = x.shape
    rank = len(sides)
    strides = _steps(call, "strides", rank)
    weights = _dilated(b, call.with_fixed_shape(b, call[1]), _steps(call, "dilations", rank))
    each, *spans = static_shape(weights)[1:]
    crops, lengths = zip(
        *(_transposed_extent(b, call, a, sides, strides[a], spans[a]) for a in range(rank)),
        strict=True,
    )
    weights = _by_phase(b, weights, groups, strides)
    taps = static_shape(weights)[2:]
    counts = tuple(map(ceil_divide, (c + n for c, n in zip(crops, lengths, strict=True)), strides))
    geometry = Geometry(taps, (1,) * rank, (1,) * rank, tuple(n - 1 for n in taps), counts)
    y = b.reshape(
        _convolve(b, x, weights, groups, geometry), (batch, groups, *strides, each, *counts)
    )
    interleaved = (axis for a in range(rank) for axis in (3 + rank + a, 2 + a))
    y = b.transpose(y, [0, 1, 2 + rank, *interleaved])
    y = b.reshape(y, (batch, groups * each, *map(product, zip(counts, strides, strict=True))))
    for axis, (crop, length) in enumerate(zip(crops, lengths, strict=True), 2):
        y = b.slice(y, axis, crop, length)
    return _biased(b, y, call.optional(2))


def _transposed_extent(
    b: Builder, call: Call, axis: int, sides: Sequence[Size], stride: int, span: int
) -> tuple[Size, Size]:
    """Where the output starts within the full result, and its length."""
    rank, size = len(sides), sides[axis]
    full = (size - 1) * stride + span + (call.get("output_padding") or [0] * rank)[axis]
    if call.get("output_shape") or _auto_pad(call).startswith("SAME"):
        length = (
            call.get("output_shape")[axis - rank] if call.get("output_shape") else size * stride
        )
        return _split_padding(call, maximum(full - length, 0))[0], length
    before, after = _explicit_padding(call, axis, rank)
    b.sizes.require("the output would have size {}", at_least(full - before - after, 1))
    return before, full - before - after


def _padded_after(b: Builder, x: Node, axis: int, amount: int) -> Node:
    after = replaced((0,) * x.rank, {axis: amount})
    return pad_with(b, x, (0,) * x.rank, after, b.scalar(0, x.dtype))


def _dilated(b: Builder, weights: Node, dilations: Sequence[int]) -> Node:
    """The weights with zeros between their taps."""
    for axis, dilation in enumerate(dilations, 2):
        shape = weights.shape
        apart = b.reshape(weights, (*shape[: axis + 1], 1, *shape[axis + 1 :]))
        apart = _padded_after(b, apart, axis + 1, dilation - 1)
        merged = b.reshape(apart, replaced(shape, {axis: shape[axis] * dilation}))
        weights = b.slice(merged, axis, 0, (shape[axis] - 1) * dilation + 1)
    return weights


def _by_phase(b: Builder, weights: Node, groups: int, strides: Sequence[int]) -> Node:
    """[channels, filters, spans...] as [groups * phases * filters, depth, reversed taps...]."""
    channels, each, *spans = static_shape(weights)
    if channels % groups:
        raise ValueError("the channels do not form groups")
    taps = [-(-span // stride) for span, stride in zip(spans, strides, strict=True)]
    for axis, (count, stride, span) in enumerate(zip(taps, strides, spans, strict=True), 2):
        weights = _padded_after(b, weights, axis, count * stride - span)
    pairs = (size for pair in zip(taps, strides, strict=True) for size in pair)
    split = b.reshape(weights, (groups, channels // groups, each, *pairs))
    tap_axes = range(3, split.rank, 2)
    for axis, count in zip(tap_axes, taps, strict=True):
        split = b.slice(split, axis, count - 1, count, -1)
    moved = b.transpose(split, [0, *range(4, split.rank, 2), 2, 1, *tap_axes])
    return b.reshape(moved, (groups * product(strides) * each, channels // groups, *taps))
