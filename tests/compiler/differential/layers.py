"""Steps with products and windows: matrix products, attention, convolutions and pools."""

import math

import numpy as np

from tests.compiler.differential.arithmetic import activation, broadcastable, normalize
from tests.compiler.differential.draft import BOOL, FLOAT32, fixed, is_fixed, need


def _finished(d, y):
    """What usually follows a layer, and so joins its kernel."""
    if y.is_float and d.chance(0.3):
        y = d.node(
            d.pick("Add", "Mul"), y, d.partner(broadcastable(d, y.shape), y.dtype), rounds=True
        )
    return activation(d, y) if y.is_float and y.is_finite and d.chance(0.3) else y


def matmul(d, x):
    need(x.rank)
    batch = broadcastable(d, x.shape[:-2]) if d.chance(0.4) else []
    scale = 1 / math.sqrt(max(*x.shape[-1], 1))
    if x.rank > 1 and d.chance(0.2):
        operands = d.weight([*batch, d.size(), x.shape[-2]], x.dtype), x
    elif d.chance(0.1):
        operands = x, d.partner(x.shape[-1:], x.dtype)
    elif x.rank > 1 and d.chance(0.15):
        order = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
        operands = x, d.node("Transpose", d.partner(x.shape, x.dtype), perm=order)
    else:
        operands = x, d.weight([*batch, x.shape[-1], d.size()], x.dtype, scale)
    need(all(given.is_filled for given in operands) or min(given.rank for given in operands) == 2)
    return _finished(d, d.node("MatMul", *operands, rounds=x.is_float))


def gemm(d, x):
    need(x.rank == 2 and x.is_float and x.is_filled)
    flags, columns = {name: d.between(0, 1) for name in ("transA", "transB")}, d.size()
    rows, depth = x.shape[:: -1 if flags["transA"] else 1]
    weights = d.weight([depth, columns][:: -1 if flags["transB"] else 1], x.dtype)
    bias = d.weight(broadcastable(d, [rows, columns]), x.dtype)
    factors = {name: d.pick(1.0, 1.0, 0.5, -2.0) for name in ("alpha", "beta")}
    return _finished(d, d.node("Gemm", x, weights, bias, rounds=True, **flags, **factors))


def einsum(d, x):
    need(x.rank and x.is_filled and x.is_finite and x.is_float)
    sizes = dict(zip("abcdef", x.shape, strict=False))
    left, sizes["z"] = "".join(sizes), d.size()
    right = d.random.sample(list(sizes), d.between(1, min(len(sizes), 3)))
    labels = list(dict.fromkeys([*left, *right]))
    result = d.random.sample(labels, d.between(0, len(labels)))
    other = d.partner([sizes[label] for label in right], x.dtype)
    need(other.is_filled and other.is_finite)
    equation = f"{left},{''.join(right)}->{''.join(result)}"
    return d.node("Einsum", x, other, rounds=True, equation=equation)


def attention(d, x):
    need(x.rank >= 2 and x.is_float and x.is_finite and x.is_filled)
    batch, length = x.shape[:-2], d.pick(x.shape[-2], d.size())
    shared = broadcastable(d, batch) if d.chance(0.2) else batch
    keys = d.partner([*shared, length, x.shape[-1]], x.dtype)
    values = d.partner([*shared, length, d.pick(x.shape[-1], d.size())], x.dtype)
    need(keys.is_filled and values.is_filled and keys.is_finite)
    order = [*range(keys.rank - 2), keys.rank - 1, keys.rank - 2]
    scale = d.constant(1 / math.sqrt(max(x.shape[-1])), x.dtype)
    queries = d.node("Mul", x, scale, rounds=True) if d.chance(0.4) else x
    scores = d.node("MatMul", queries, d.node("Transpose", keys, perm=order), rounds=True)
    if queries is x:
        scores = d.node("Mul", scores, scale, rounds=True)
    mask = broadcastable(d, scores.shape)
    if d.chance(0.3):
        scores = d.node("Add", scores, d.partner(mask, x.dtype), rounds=True)
        need(scores.is_finite)
    elif d.chance(0.5):
        hidden = d.constant(d.pick(-np.inf, -1e4), x.dtype)
        scores = d.node("Where", d.partner(mask, BOOL), scores, hidden)
    weights = d.node("Softmax", scores, rounds=True, axis=scores.rank - 1)
    if not weights.is_finite or d.chance(0.2):
        weights = d.node("Where", d.node("IsNaN", weights), d.constant(0, x.dtype), weights)
    return _finished(d, d.node("MatMul", weights, values, rounds=True))


def _window(d, x, dilated):
    sides = x.shape[2:]
    need(1 <= len(sides) <= 3 and x.is_filled)
    same = d.pick(1, 2, 3, 3, 3, 5)
    taps = [same if d.chance(0.8) else d.between(1, 4) for _ in sides]
    stride = d.pick(1, 1, 1, 2, 2, 3)
    strides = [stride if d.chance(0.8) else d.between(1, 2) for _ in sides]
    window = {"kernel_shape": taps, "strides": strides}
    if d.chance(0.12) and all(n >= step for n, step in zip(taps, strides, strict=True)):
        return window | {"auto_pad": d.pick("SAME_UPPER", "SAME_LOWER")}
    if dilated and d.chance(0.2):
        window["dilations"] = [d.between(1, 2) for _ in sides]
    window["pads"] = [n // 2 if d.chance(0.7) else d.between(0, n - 1) for n in taps * 2]
    return window


def _fits(x, window):
    """ONNX Runtime rounds the count of windows toward zero where none fits."""
    rank = x.rank - 2
    pads, dilations = window.get("pads"), window.get("dilations", [1] * rank)
    return pads is None or all(
        min(x.shape[2 + a]) + pads[a] + pads[a + rank]
        > (window["kernel_shape"][a] - 1) * dilations[a]
        for a in range(rank)
    )


def convolution(d, x):
    window = _window(d, x, dilated=True)
    need(is_fixed(x.shape[1]) and x.is_float and _fits(x, window))
    channels, taps = x.shape[1][0], window["kernel_shape"]
    groups = d.pick(1, 1, channels, d.pick(*(n for n in range(1, 9) if channels % n == 0)))
    each = d.pick(1, 1, 1, 2) if groups == channels > 1 else max(*d.size(), 1)
    scale = 1 / math.sqrt(channels // groups * math.prod(taps))
    op_type, shape = "Conv", fixed(groups * each, channels // groups, *taps)
    if d.chance(0.15):
        need(x.is_finite)
        op_type, shape = "ConvTranspose", fixed(channels, each, *taps)
        window["output_padding"] = [d.between(0, n - 1) for n in window["strides"]]
    weights = d.weight(shape, x.dtype, scale)
    need(weights.is_finite)
    bias = d.pick(None, d.weight(fixed(groups * each), x.dtype))
    y = d.node(op_type, x, weights, bias, rounds=True, group=groups, **window)
    return normalize(d, y) if d.chance(0.15) else _finished(d, y)


def pool(d, x):
    need(x.is_finite)
    op_type = d.pick("MaxPool", "MaxPool", "AveragePool", "AveragePool", "Global")
    if op_type == "Global":
        need(x.is_filled)
        return d.node(d.pick("GlobalAveragePool", "GlobalMaxPool"), x, rounds=True)
    window = _window(d, x, dilated=d.opset >= (10 if op_type == "MaxPool" else 19))
    need(_fits(x, window))
    if d.opset >= 10 and "pads" in window:
        window["ceil_mode"] = d.pick(0, 0, 1)
    if op_type == "AveragePool":
        window["count_include_pad"] = d.between(0, 1)
    need("dilations" not in window or min(map(min, x.shape[2:])) > 1)
    return d.node(op_type, x, rounds=op_type == "AveragePool", **window)


def wide_layer(d):
    """A first layer that is large enough for the kernels which trade products for sums."""
    if d.chance(0.5):
        depth, columns = d.pick(131, 256, 259, 288), d.pick(205, 256, 270)
        x = d.input(
            [d.pick(*d.symbols, *fixed(1, 9, 33, 41)), *fixed(d.between(1, 7), depth)], FLOAT32
        )
        weights = d.weight(fixed(depth, columns), FLOAT32, depth**-0.5)
        return _finished(d, d.node("MatMul", x, weights, rounds=True))
    depth, filters = d.pick(16, 19, 32, 48), d.pick(16, 21, 32, 40)
    sides = [d.pick(*d.symbols, *fixed(7, 12, 14)) for _ in range(2)]
    x = d.input([d.pick(*d.symbols[:1], *fixed(1, 2)), *fixed(depth), *sides], FLOAT32)
    window = {"kernel_shape": [3, 3], "pads": [d.pick(0, 1, 1, 1) for _ in range(4)]}
    weights = d.weight(fixed(filters, depth, 3, 3), FLOAT32, (9 * depth) ** -0.5)
    need(x.is_filled and weights.is_finite and _fits(x, window))
    return _finished(d, d.node("Conv", x, weights, rounds=True, **window))


def integer_layer(d, x):
    need(x.dtype == FLOAT32 and x.rank >= 2 and x.is_finite and x.is_filled and not x.errors)
    need(d.half is None)
    zero = d.constant(d.between(100, 140), np.uint8)
    stored = d.node("QuantizeLinear", x, d.constant(0.03, FLOAT32), zero)
    if x.rank == 4 and is_fixed(x.shape[1]) and _fits(x, window := _window(d, x, dilated=True)):
        shape = [*fixed(d.between(1, 20)), x.shape[1], *fixed(*window["kernel_shape"])]
        return d.node("ConvInteger", stored, d.weight(shape, np.dtype(np.uint8)), zero, **window)
    weights = d.weight([x.shape[-1], d.size()], np.dtype(d.pick(np.int8, np.uint8)))
    return d.node(
        "MatMulInteger", stored, weights, zero, d.constant(d.between(0, 3), weights.dtype)
    )


STEPS = {
    matmul: 7,
    gemm: 3,
    einsum: 1.5,
    attention: 2.5,
    convolution: 22,
    pool: 9,
    integer_layer: 1,
}
