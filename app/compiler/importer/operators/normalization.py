"""Normalisation layers."""

from collections.abc import Sequence

from app.compiler.builder import Builder, UnsupportedError
from app.compiler.dtypes import FLOAT32, FLOAT64, HALVES
from app.compiler.graph import Node
from app.compiler.guards import equal
from app.compiler.importer.operators.norms import compute_norm
from app.compiler.importer.registry import Call, native_dtype, normal_axis, operator
from app.compiler.primitives.reductions import Normalize
from app.compiler.primitives.windows import Geometry, Window
from app.compiler.sizes import product


def per_channel(b: Builder, vector: Node, like: Node, axis: int = 1) -> Node:
    """A vector, shaped to broadcast along one axis of `like`."""
    (length,) = vector.shape
    b.sizes.require("{} values are given for {} channels", equal(length, like.shape[axis]))
    return b.reshape(vector, (length,) + (1,) * (like.rank - axis - 1))


def scaled(b: Builder, x: Node, scale: Node, bias: Node | None) -> Node:
    y = b.map("mul", x, b.cast(scale, x.dtype))
    return y if bias is None else b.map("add", y, b.cast(bias, x.dtype))


def _normalized(b: Builder, x: Node, first: int, call: Call, centered: bool = True) -> Node:
    return b.add(Normalize(tuple(range(first, x.rank)), call.get("epsilon"), centered), x)


@operator("BatchNormalization", since=7, unless="it is in training mode")
def batch_normalization(b: Builder, call: Call) -> Node:
    if call.get("training_mode") or not call.get("spatial", 1):
        raise UnsupportedError("it is in training mode, or not spatial")
    x = call[0]
    scale, bias, mean, variance = (per_channel(b, b.cast(v, x.dtype), x) for v in call.inputs[1:])
    factor = b.map("div", scale, b.map("sqrt", b.map("add", variance, call.get("epsilon"))))
    return scaled(b, x, factor, b.map("sub", bias, b.map("mul", mean, factor)))


@operator("InstanceNormalization")
def instance_normalization(b: Builder, call: Call) -> Node:
    x = call[0]
    return scaled(b, _normalized(b, x, 2, call), *(per_channel(b, v, x) for v in call.inputs[1:]))


@operator("GroupNormalization")
def group_normalization(b: Builder, call: Call) -> Node:
    x, groups = call[0], call.get("num_groups")
    batch, channels, *sides = x.shape
    b.sizes.require(
        f"{{}} channels do not form {groups} groups", equal(channels, channels // groups * groups)
    )
    y = _normalized(b, b.reshape(x, (batch, groups, channels // groups, *sides)), 2, call)
    if call.opset >= 21:  # before that, scale and bias were per group
        y = b.reshape(y, x.shape)
    return b.reshape(scaled(b, y, *(per_channel(b, v, y) for v in call.inputs[1:])), x.shape)


@operator("LayerNormalization", "RMSNormalization", computes=False)
def layer_normalization(b: Builder, call: Call) -> Sequence[Node]:
    x = b.cast(call[0], FLOAT32) if call[0].dtype in HALVES else call[0]
    axes = range(call.axis(x.rank), x.rank)
    y = _normalized(b, x, axes.start, call, centered=call.op_type == "LayerNormalization")
    y = b.cast(scaled(b, y, call[1], call.optional(2)), call[1].dtype)
    if not call.wants(1) and not call.wants(2):
        return [y]
    mean = b.mean(x, axes)
    deviation = b.map("sub", x, mean)
    variance = b.mean(b.map("mul", deviation, deviation), axes)
    inverse = b.map("div", 1, b.map("sqrt", b.map("add", variance, call.get("epsilon"))))
    return [y, *(b.cast(extra, native_dtype(call.get("stash_type"))) for extra in (mean, inverse))]


@operator("LpNormalization")
def lp_normalization(b: Builder, call: Call) -> Node:
    x = call[0]
    if call.get("p") not in (1, 2):
        raise ValueError("p is neither 1 nor 2")
    norm = compute_norm(b, x, call.get("p"), [call.axis(x.rank)])
    if x.dtype == FLOAT64:
        return b.map("where", b.map("eq", norm, 0), 0, b.map("div", x, norm))
    factor = b.map("where", b.map("eq", norm, 0), 0, b.map("div", 1, norm))
    return b.cast(b.map("mul", b.cast(x, FLOAT64), factor), x.dtype)


@operator("MeanVarianceNormalization")
def mean_variance_normalization(b: Builder, call: Call) -> Node:
    """ONNX's definition takes the variance as E[x^2] - E[x]^2, which cancels."""
    x = call[0]
    axes = sorted({normal_axis(axis, x.rank) for axis in call.get("axes") or range(x.rank)})
    if 0 in x.shape:
        return x
    # The differences from a row's first element are small, so their mean rounds far less than
    # that of x, and it is exactly 0 for a constant row.
    first = x
    for axis in axes:
        first = b.slice(first, axis, 0, 1)
    shifted = b.map("sub", x, first)
    centered = b.map("sub", shifted, b.mean(shifted, axes))
    count = b.size(product(x.shape[axis] for axis in axes), FLOAT64)
    deviation = b.map("div", compute_norm(b, centered, 2, axes), b.map("sqrt", count))
    factor = b.map("div", 1, b.map("add", deviation, call.get("epsilon", 1e-9)))
    return b.map("mul", centered, b.cast(factor, x.dtype))


@operator("LRN")
def local_response_normalization(b: Builder, call: Call) -> Sequence[Node]:
    x, size = call[0], call.get("size")
    if size < 1:
        raise ValueError("the size is not positive")
    batch, channels, *sides = x.shape
    squares = b.reshape(b.map("mul", x, x), (batch, 1, channels, product(sides)))
    across = Geometry((size, 1), (1, 1), (1, 1), ((size - 1) // 2, 0), squares.shape[2:])
    sums = b.reshape(b.add(Window("add", across), squares), x.shape)
    base = b.map("add", b.map("mul", sums, call.get("alpha") / size), call.get("bias"))
    return [b.map("mul", x, b.map("exp", b.map("mul", b.map("log", base), -call.get("beta"))))]
