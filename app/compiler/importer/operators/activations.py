"""Activation functions."""

import math

from app.compiler.builder import Builder
from app.compiler.dtypes import FLOAT64, is_float
from app.compiler.graph import Node
from app.compiler.importer.registry import Call, operator


def _below_zero(b: Builder, x: Node, negative: Node) -> Node:
    return b.map("where", b.map("lt", x, 0), negative, x)


def _expm1(b: Builder, x: Node) -> Node:
    """By exp(x) - 1 = tanh(x / 2) * (exp(x) + 1), which is vector code and exact near 0."""
    return b.map("mul", b.map("tanh", b.map("mul", x, 0.5)), b.map("add", b.map("exp", x), 1))


def _hard_sigmoid(b: Builder, x: Node, slope: float, offset: float) -> Node:
    return b.map("min", b.map("max", b.map("add", b.map("mul", x, slope), offset), 0), 1)


@operator("Relu")
def relu(b: Builder, call: Call) -> Node:
    return b.map("max", call[0], 0)


@operator("LeakyRelu")
def leaky_relu(b: Builder, call: Call) -> Node:
    return _below_zero(b, call[0], b.map("mul", call[0], call.get("alpha")))


@operator("PRelu", since=7)
def parametric_relu(b: Builder, call: Call) -> Node:
    return _below_zero(b, call[0], b.map("mul", call[0], call[1]))


@operator("ThresholdedRelu")
def thresholded_relu(b: Builder, call: Call) -> Node:
    return b.map("where", b.map("lt", call.get("alpha"), call[0]), call[0], 0)


@operator("Elu", "Selu")
def exponential_unit(b: Builder, call: Call) -> Node:
    y = _below_zero(b, call[0], b.map("mul", _expm1(b, call[0]), call.get("alpha")))
    return b.map("mul", y, call.get("gamma")) if call.op_type == "Selu" else y


@operator("Celu")
def celu(b: Builder, call: Call) -> Node:
    x, alpha = call[0], call.get("alpha")
    curved = b.map("mul", _expm1(b, b.map("div", x, alpha)), alpha)
    return b.map("add", b.map("max", x, 0), b.map("min", curved, 0))


@operator("HardSigmoid")
def hard_sigmoid(b: Builder, call: Call) -> Node:
    return _hard_sigmoid(b, call[0], call.get("alpha"), call.get("beta"))


@operator("HardSwish")
def hard_swish(b: Builder, call: Call) -> Node:
    return b.map("mul", call[0], _hard_sigmoid(b, call[0], 1 / 6, 0.5))


@operator("Softplus")
def softplus(b: Builder, call: Call) -> Node:
    x = call[0]
    return b.map(
        "add", b.map("max", x, 0), b.map("log1p", b.map("exp", b.map("neg", b.map("abs", x))))
    )


@operator("Softsign")
def softsign(b: Builder, call: Call) -> Node:
    return b.map("div", call[0], b.map("add", b.map("abs", call[0]), 1))


@operator("Shrink")
def shrink(b: Builder, call: Call) -> Node:
    """ONNX's definition casts `lambd` and `bias` to the input's type, which drops fractions."""
    x, threshold, bias = call[0], call.get("lambd"), call.get("bias")
    real = x if is_float(x.dtype) else b.cast(x, FLOAT64)
    above = b.map("where", b.map("lt", threshold, real), _add_offset(b, x, -bias), 0)
    return b.map("where", b.map("lt", real, -threshold), _add_offset(b, x, bias), above)


def _add_offset(b: Builder, x: Node, offset: float) -> Node:
    """`x + offset`. For integers, the exact sum is rounded toward zero."""
    if is_float(x.dtype):
        return b.map("add", x, offset)
    is_negative = b.map("lt", b.cast(x, FLOAT64), -offset)
    up, down = (b.map("add", x, rounded(offset)) for rounded in (math.ceil, math.floor))
    return b.map("where", is_negative, up, down)


@operator("Gelu")
def gelu(b: Builder, call: Call) -> Node:
    return b.map({"none": "gelu", "tanh": "gelu_tanh"}[call.get("approximate")], call[0])
