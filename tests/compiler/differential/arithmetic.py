"""Steps that compute: element-wise operations, reductions and normalisation."""

import math

import numpy as np
from onnx import helper

from tests.compiler.differential.draft import BOOL, DTYPES, FLOAT32, INT64, fixed, need, times


def broadcastable(d, shape):
    shape = [fixed(1)[0] if d.chance(0.3) else size for size in shape]
    return shape[d.between(0, len(shape)) :] if d.chance(0.4) else shape


def _operands(d, x):
    shape = x.shape if d.chance(0.4) else broadcastable(d, x.shape)
    if d.chance(0.15):
        shape = [d.size() if size == fixed(1)[0] else size for size in x.shape]
        shape = d.shape(d.between(0, 1)) + shape
    other = d.partner(shape, x.dtype)
    return (x, other) if d.chance(0.7) else (other, x)


def unary(d, x):
    if not x.is_float:
        return d.node(d.pick("Abs", "Neg", "Sign", "Not", "BitwiseNot", "Relu"), x)
    if d.chance(0.35):
        return d.node(d.pick("Abs", "Neg", "Floor", "Ceil", "Round", "IsNaN", "IsInf"), x)
    curves = ("Exp", "Log", "Sqrt", "Reciprocal", "Tanh", "Sigmoid", "Erf", "Sin", "Cos", "Atan")
    return d.node(d.pick(*curves), x, rounds=True)


def activation(d, x):
    need(x.is_float and x.is_finite)
    if d.chance(0.4):
        return d.node("Relu", x)
    if d.chance(0.3):
        sloped = d.pick("LeakyRelu", "Elu", "Celu", "Selu", "HardSigmoid", "ThresholdedRelu")
        return d.node(sloped, x, rounds=True, alpha=d.pick(0.1, 0.5, 2.0))
    if d.chance(0.15):
        return d.node("PRelu", x, d.weight(broadcastable(d, x.shape), x.dtype), rounds=True)
    plain = ("Softplus", "Softsign", "HardSwish", "Gelu", "Mish", "Sign", "Shrink")
    return d.node(d.pick(*plain), x, rounds=True)


def binary(d, x):
    left, right = _operands(d, x)
    if x.dtype == BOOL:
        return d.node(d.pick("And", "Or", "Xor"), left, right)
    if x.is_float:
        op_type = d.pick("Add", "Add", "Sub", "Mul", "Mul", "Div", "Min", "Max", "Sum", "Mean")
        return d.node(op_type, left, right, rounds=True)
    op_type = d.pick("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "BitwiseAnd", "BitwiseXor")
    if op_type in ("Div", "Mod"):
        divisor = np.abs(d.values([d.pick(1, size[0]) for size in x.shape[-1:]], x.dtype)) + 2
        signed = divisor * d.pick(1, -1) if x.dtype.kind == "i" else divisor
        left, right = x, d.constant(signed, x.dtype)
    return d.node(op_type, left, right)


def with_scalar(d, x):
    value = d.constant(np.reshape(d.pick(1, 2, 3, 0.5, 0), [1] * d.pick(0, 0, 1, 2)), x.dtype)
    need(x.is_float or value.arrays[0].all())
    op_type = d.pick("Add", "Sub", "Mul", "Div", "Pow" if x.is_float else "Max")
    return d.node(op_type, x, value, rounds=x.is_float)


def clip(d, x):
    need(x.is_finite)
    low, high = d.pick(0, 1), d.pick(1, 2, 6)
    if d.opset < 11:
        return d.node("Clip", x, min=float(low), max=float(high))
    return d.node("Clip", x, *(d.pick(None, d.constant(n, x.dtype)) for n in (low, high)))


def choose(d, x):
    tests = ("Less", "Greater", "Equal", "LessOrEqual", "GreaterOrEqual")
    if d.chance(0.5):
        condition = d.node(d.pick(*tests), *_operands(d, x))
    else:
        condition = d.partner(broadcastable(d, x.shape), BOOL)
    return condition if d.chance(0.2) else d.node("Where", condition, *_operands(d, x))


def cast(d, x):
    dtype = FLOAT32 if x.dtype != FLOAT32 and d.chance(0.6) else d.pick(*DTYPES)
    if x.is_float and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        need(all(((limits.min <= a) & (a < min(limits.max, 2**15))).all() for a in x.arrays))
    return d.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))


def _reduced(d, op_type, x, axes, **attributes):
    since = 13 if op_type == "ReduceSum" else 18
    return d.node_with(op_type, x, since, "axes", axes, rounds=x.is_float, **attributes)


def _in_range(kind, y):
    """Parts of ONNX Runtime's products overflow where the whole does not."""
    need(kind != "Prod" or y.is_finite)
    return y


def reduce(d, x):
    kinds = ["Sum", "Sum", "Max", "Min", "L1"]
    kinds += ["Mean", "Mean", "L2", "SumSquare", "LogSumExp", "Prod"] * x.is_float
    kind, keep = d.pick(*kinds), d.between(0, 1)
    need(x.is_finite or kind in ("Sum", "Mean", "L1"))
    need(x.is_filled or kind == "Sum")
    need(x.is_float or all((np.abs(a.astype(float)) < 1e4).all() for a in x.arrays))
    if d.chance(0.1):
        return _in_range(kind, d.node("Reduce" + kind, x, rounds=x.is_float, keepdims=keep))
    axes = [d.axis(x.rank, axis) if x.is_filled else axis for axis in d.some_axes(x.rank)[:3]]
    y = _in_range(kind, _reduced(d, "Reduce" + kind, x, axes, keepdims=keep))
    return d.node(d.pick("Sub", "Mul"), x, y, rounds=x.is_float) if keep and d.chance(0.5) else y


def position(d, x):
    need(x.is_finite and x.is_filled)
    last = {"select_last_index": d.between(0, 1)} if d.opset >= 12 else {}
    op_type = d.pick("ArgMax", "ArgMin")
    return d.node(op_type, x, axis=d.axis(x.rank), keepdims=d.between(0, 1), **last)


def running_sum(d, x):
    flags = {name: d.between(0, 1) for name in ("exclusive", "reverse")}
    return d.node("CumSum", x, d.constant(d.axis(x.rank)), rounds=x.is_float, **flags)


def softmax(d, x):
    need(x.is_finite)
    op_type = d.pick("Softmax", "Softmax", "LogSoftmax", "Hardmax")
    return d.node(op_type, x, rounds=True, axis=d.axis(x.rank))


def normalize(d, x):
    need(x.is_float and x.is_finite and x.is_filled and x.rank)
    op_type = d.pick("Layer", "Layer", "RMS", "Instance", "Batch", "Lp") + "Normalization"
    if op_type == "LpNormalization":
        return d.node(op_type, x, rounds=True, axis=d.axis(x.rank), p=d.between(1, 2))
    if op_type in ("LayerNormalization", "RMSNormalization"):
        axis = d.pick(x.rank - 1, d.between(0, x.rank - 1))
        count = d.between(1, 2) if op_type == "LayerNormalization" else 1
        parameters = [d.weight(x.shape[axis:], x.dtype) for _ in range(count)]
        return d.node(op_type, x, *parameters, rounds=True, axis=d.axis(x.rank, axis))
    need(x.rank >= 2)
    # ONNX Runtime loses the bias's low digits where the variance is 0.
    need(op_type == "BatchNormalization" or min(times(x.shape[2:])) > 1)
    parameters = [d.weight(x.shape[1:2], x.dtype) for _ in range(2)]
    if op_type == "BatchNormalization":
        variance = d.node("Exp", d.weight(x.shape[1:2], x.dtype), rounds=True)
        parameters += [d.weight(x.shape[1:2], x.dtype), variance]
    return d.node(op_type, x, *parameters, rounds=True)


def spelled_out(d, x):
    """GELU, normalisation or softmax as exporters write them, at times with a slip."""
    need(x.is_float and x.is_finite and x.is_filled)

    def step(op_type, *operands):
        given = (d.constant(v, x.dtype) if isinstance(v, int | float) else v for v in operands)
        return d.node(op_type, *given, rounds=True)

    def usually(value, slip):
        return slip if d.chance(0.1) else value

    if d.chance(0.3):
        curve = step("Add", step("Erf", step("Div", x, usually(math.sqrt(2), 1.5))), 1)
        return step("Mul", step("Mul", x, curve), usually(0.5, 0.6))
    axes = d.some_axes(x.rank)[: d.between(1, 2)]

    def along(op_type, y):
        return _reduced(d, op_type, y, usually(axes, d.some_axes(x.rank)), keepdims=1)

    if d.chance(0.3):
        powers = step("Exp", step("Sub", x, along("ReduceMax", x)))
        return step("Div", powers, along("ReduceSum", powers))
    centered = step("Sub", x, along("ReduceMean", x)) if d.chance(0.7) else x
    variance = along("ReduceMean", step("Pow", centered, usually(2, 4)))
    return step("Div", usually(centered, x), step("Sqrt", step("Add", variance, 0.01)))


def size_arithmetic(d, x):
    """Sizes become values: as numbers, or as the length of a range."""
    size = d.node("Gather", d.node("Shape", x), d.constant(d.between(0, x.rank - 1)))
    for _ in range(d.between(0, 3)):
        op_type = d.pick("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max")
        size = d.node(op_type, size, d.constant(d.pick(-3, 2, 3, 5)))
    if d.chance(0.5):
        return d.node("Range", d.constant(d.between(-2, 2)), size, d.constant(d.pick(1, 1, 2, -1)))
    need(x.is_float or x.dtype == INT64)
    number = d.node("Cast", size, to=helper.np_dtype_to_tensor_dtype(x.dtype))
    return d.node("Add", x, number, rounds=x.is_float)


def quantize(d, x):
    need(x.dtype == FLOAT32 and x.is_finite and d.half is None)
    scale = d.constant(d.pick(0.03, 0.11), FLOAT32)
    zero = d.constant(d.between(0, 100), d.pick(np.int8, np.uint8))
    stored = d.node("QuantizeLinear", x, scale, zero)
    return d.node("DequantizeLinear", stored, scale, zero, rounds=True)


STEPS = {
    unary: 5,
    activation: 5,
    binary: 12,
    with_scalar: 3,
    clip: 1,
    choose: 3,
    cast: 3,
    reduce: 7,
    position: 1,
    running_sum: 1,
    softmax: 3,
    normalize: 4,
    spelled_out: 2,
    size_arithmetic: 2,
    quantize: 1,
}
