"""Reductions, running sums and the softmax family."""

import math
from collections.abc import Sequence

from app.compiler.builder import Builder, UnsupportedError
from app.compiler.dtypes import BOOL, FLOAT32, FLOAT64, INT64, highest, is_float
from app.compiler.graph import Node
from app.compiler.guards import at_least
from app.compiler.importer.operators.indexing import take_along
from app.compiler.importer.operators.norms import compute_norm
from app.compiler.importer.operators.shapes import pad_with
from app.compiler.importer.registry import Call, normal_axis, operator
from app.compiler.primitives.reductions import Accumulate, Softmax
from app.compiler.primitives.sources import Input
from app.compiler.scalars import identity
from app.compiler.sizes import product

_PLAIN = {"Sum": "add", "Prod": "mul", "Max": "max", "Min": "min"}
_DERIVED = ("Mean", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")
_MOST_TOP_PASSES = 8


def _reduced(b: Builder, kind: str, x: Node, axes: Sequence[int]) -> Node:
    if kind == "Prod" and x.dtype == FLOAT32:  # else one part may overflow while another vanishes
        return b.cast(b.reduce("mul", b.cast(x, FLOAT64), axes), FLOAT32)
    if kind in _PLAIN:
        return b.reduce(_PLAIN[kind], x, axes)
    if not is_float(x.dtype) and kind in ("L2", "LogSum", "LogSumExp"):
        return b.cast(_reduced(b, kind, b.cast(x, FLOAT64), axes), x.dtype)
    match kind:
        case "Mean":
            return b.mean(x, axes) if is_float(x.dtype) else _average_integers(b, x, axes)
        case "L1":
            return b.reduce("add", b.map("abs", x), axes)
        case "SumSquare":
            return b.reduce("add", b.map("mul", x, x), axes)
        case "L2":
            return b.cast(compute_norm(b, x, 2, axes), x.dtype)
        case "LogSum":
            return b.map("log", b.reduce("add", x, axes))
    peak = b.reduce("max", x, axes)
    total = b.map("add", _compute_log_sum_exp(b, b.map("sub", x, peak), axes), peak)
    return b.map("where", b.map("lt", b.map("abs", peak), math.inf), total, peak)


def _compute_log_sum_exp(b: Builder, shifted: Node, axes: Sequence[int]) -> Node:
    """For rows whose maximum is 0. `log1p` of the other terms keeps their precision."""
    is_peak = b.map("eq", shifted, 0)
    others = b.reduce("add", b.map("where", is_peak, 0, b.map("exp", shifted)), axes)
    ties = b.map("sub", b.reduce("add", b.cast(is_peak, shifted.dtype), axes), 1)
    return b.map("log1p", b.map("add", others, ties))


def _average_integers(b: Builder, x: Node, axes: Sequence[int]) -> Node:
    """The exact mean, rounded toward zero, even where the sum does not fit the type of `x`."""
    count = product(x.shape[axis] for axis in axes)
    if count == 0:
        return b.reduce("add", x, axes)
    if x.dtype.itemsize < INT64.itemsize:
        return b.cast(b.mean(b.cast(x, INT64), axes), x.dtype)
    divisor = b.size(count, x.dtype)
    quotients, remainders = (
        b.reduce("add", b.map(operation, x, divisor), axes) for operation in ("div", "fmod")
    )
    mean = b.map("add", quotients, b.map("div", remainders, divisor))
    # The exact mean is mean + remainder / count, which is nearer to zero if their signs differ.
    remainder = b.map("fmod", remainders, divisor)
    is_high = b.map("and", b.map("lt", 0, mean), b.map("lt", remainder, 0))
    is_low = b.map("and", b.map("lt", mean, 0), b.map("lt", 0, remainder))
    return b.map("add", b.map("sub", mean, b.cast(is_high, x.dtype)), b.cast(is_low, x.dtype))


@operator(*(f"Reduce{kind}" for kind in (*_PLAIN, *_DERIVED)))
def reduce(b: Builder, call: Call) -> Node:
    x = call[0]
    axes = sorted({normal_axis(axis, x.rank) for axis in call.integers(1, "axes") or ()})
    if not axes and not call.get("noop_with_empty_axes"):
        axes = list(range(x.rank))
    y = _reduced(b, call.op_type.removeprefix("Reduce"), x, axes)
    return y if call.get("keepdims") else b.squeeze(y, axes)


@operator("GlobalAveragePool", "GlobalMaxPool")
def global_pool(b: Builder, call: Call) -> Node:
    kind = "Mean" if call.op_type == "GlobalAveragePool" else "Max"
    return _reduced(b, kind, call[0], range(2, call[0].rank))


@operator("GlobalLpPool", since=2)
def global_lp_pool(b: Builder, call: Call) -> Node:
    x = call[0]
    return b.cast(compute_norm(b, x, call.get("p"), range(2, x.rank)), x.dtype)


def position_of(b: Builder, extreme: str, x: Node, axis: int, last: bool) -> Node:
    """Where the extreme is. NaN counts as the most extreme, as in NumPy."""
    size = x.shape[axis]
    b.sizes.require("an axis of size {} has no extreme", at_least(size, 1))
    hit = b.map("eq", x, b.reduce(extreme, x, [axis]))
    if is_float(x.dtype):
        hit = b.map("or", hit, b.map("ne", x, x))
    positions = b.map("where", hit, b.iota(size, axis, x.rank), b.size(-1 if last else size, INT64))
    return b.reduce("max" if last else "min", positions, [axis])


@operator("ArgMax", "ArgMin")
def arg_extreme(b: Builder, call: Call) -> Node:
    axis, extreme = call.axis(call[0].rank), call.op_type.removeprefix("Arg").lower()
    y = position_of(b, extreme, call[0], axis, bool(call.get("select_last_index")))
    return y if call.get("keepdims") else b.squeeze(y, [axis])


@operator(
    "TopK", unless=f"k is above {_MOST_TOP_PASSES}, or the model computes it for each request"
)
def top_k(b: Builder, call: Call) -> Sequence[Node]:
    """One pass over the axis for each result. NaN counts as the largest value."""
    x, axis = call[0], call.axis(call[0].rank)
    (k,) = [call.get("k")] if call.opset < 10 else call.sizes(1) or []
    b.sizes.require("an axis of size {} has no top {}", at_least(x.shape[axis], k))
    if not isinstance(k, int) and not (
        isinstance(call[1].primitive, Input) and call.ports.is_from_outside(k)
    ):
        raise UnsupportedError("each value that the model computes for k would need new code")
    is_short = b.sizes.guard(at_least(_MOST_TOP_PASSES, k), usual=False)
    if not is_short or (count := call.ports.fix(k)) < 1:
        raise UnsupportedError(f"native code finds the top 1 to {_MOST_TOP_PASSES} only")
    extreme = "max" if call.get("largest", 1) else "min"
    keys, tie_order = x, b.iota(x.shape[axis], axis, x.rank)
    size = b.size(x.shape[axis], INT64)
    if is_float(x.dtype):  # NaN ties with infinity, and an offset of one `size` breaks that tie
        is_nan = b.map("ne", x, x)
        keys = b.map("where", is_nan, math.inf, x)
        nan_order = b.map("sub" if extreme == "max" else "add", tie_order, size)
        tie_order = b.map("where", is_nan, nan_order, tie_order)
    free, found = b.scalar(True, BOOL), []
    for _ in range(count):
        best = b.reduce(extreme, b.map("where", free, keys, identity(extreme, x.dtype)), [axis])
        hit = b.map("and", free, b.map("eq", keys, best))
        found.append(b.reduce("min", b.map("where", hit, tie_order, highest(INT64)), [axis]))
        free = b.map("and", free, b.map("ne", tie_order, found[-1]))
    indices = b.concat(found, axis)
    if is_float(x.dtype):
        indices = b.map("fmod", b.map("add", indices, size), size)
    return take_along(b, x, indices, axis), indices


@operator("CumSum", "CumProd")
def accumulate(b: Builder, call: Call) -> Node:
    x, operation = call[0], "add" if call.op_type == "CumSum" else "mul"
    (axis,) = (normal_axis(axis, x.rank) for axis in call.integers(1) or ())
    size = x.shape[axis]
    if size == 0:
        return x

    def oriented(node: Node) -> Node:
        return b.slice(node, axis, size - 1, size, -1) if call.get("reverse") else node

    x = oriented(x)
    if call.get("exclusive"):
        before = [int(other == axis) for other in range(x.rank)]
        start = b.scalar(identity(operation, x.dtype), x.dtype)
        x = b.slice(pad_with(b, x, before, [0] * x.rank, start), axis, 0, size)
    return oriented(x if size == 1 else b.add(Accumulate(axis, operation), x))


@operator("Softmax", "LogSoftmax", "Hardmax")
def softmax(b: Builder, call: Call) -> Node:
    x = call[0]
    axis = call.axis(x.rank)
    if 0 in x.shape:
        return x
    if call.opset < 13:  # all axes from `axis` on are one row
        x = b.reshape(x, (*x.shape[:axis], product(x.shape[axis:])))
    if call.op_type == "Softmax":
        y = b.add(Softmax((axis,)), x)
    elif call.op_type == "LogSoftmax":
        shifted = b.map("sub", x, b.reduce("max", x, [axis]))
        y = b.map("sub", shifted, _compute_log_sum_exp(b, shifted, [axis]))
    else:
        first = position_of(b, "max", x, axis, last=False)
        y = b.cast(b.map("eq", b.iota(x.shape[axis], axis, x.rank), first), x.dtype)
    return b.reshape(y, call[0].shape)
