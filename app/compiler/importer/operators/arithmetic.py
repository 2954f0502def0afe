"""Element-wise arithmetic, comparisons, logic and casts."""

import functools
import math

from app.compiler.builder import Builder
from app.compiler.dtypes import BOOL, FLOAT64, INT64, is_float
from app.compiler.folding import scalar_of
from app.compiler.graph import Node
from app.compiler.importer.registry import Call, native_dtype, operator

_SAME_NAME = (
    *("Abs", "Neg", "Floor", "Ceil", "Round", "Sqrt", "Not"),
    *("Exp", "Log", "Tanh", "Sigmoid", "Erf", "Expm1", "Log1p"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"),
)
_COMBINED = {
    **{
        name: name.lower()
        for name in ("Add", "Sub", "Mul", "Div", "And", "Or", "Xor", "Min", "Max")
    },
    **{f"Bitwise{name}": name.lower() for name in ("And", "Or", "Xor")},
    "Sum": "add",
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
}


@operator(*_SAME_NAME, "BitwiseNot")
def unary(b: Builder, call: Call) -> Node:
    operation = call.op_type.removeprefix("Bitwise").lower()
    if is_float(call[0].dtype) or operation in ("abs", "neg", "not"):
        return b.map(operation, call[0])
    return b.cast(b.map(operation, b.cast(call[0], FLOAT64)), call[0].dtype)


@operator(*_COMBINED, since=7)
def combined(b: Builder, call: Call) -> Node:
    return functools.reduce(functools.partial(b.map, _COMBINED[call.op_type]), call.inputs)


@operator("Greater", "GreaterOrEqual", since=7)
def greater(b: Builder, call: Call) -> Node:
    return b.map("lt" if call.op_type == "Greater" else "le", call[1], call[0])


@operator("Mean")
def mean(b: Builder, call: Call) -> Node:
    summed = functools.reduce(functools.partial(b.map, "add"), call.inputs)
    return b.map("div", summed, len(call.inputs))


@operator("Reciprocal")
def reciprocal(b: Builder, call: Call) -> Node:
    return b.map("div", 1, call[0])


@operator("Sign")
def sign(b: Builder, call: Call) -> Node:
    x = call[0]
    return b.map("where", b.map("lt", 0, x), 1, b.map("where", b.map("lt", x, 0), -1, x))


@operator("Pow", since=7)
def power(b: Builder, call: Call) -> Node:
    x, exponent = call[0], call[1]
    if exponent.rank <= x.rank:
        known = scalar_of(exponent)
        if known in (1, 2, 3, 4):
            return functools.reduce(functools.partial(b.map, "mul"), [x] * int(known))
        if known == 0.5 and is_float(x.dtype):
            return b.map("where", b.map("eq", x, -math.inf), math.inf, b.map("sqrt", x))
    if x.dtype == exponent.dtype:
        return b.map("pow", x, exponent)
    wide = FLOAT64 if is_float(x.dtype) or is_float(exponent.dtype) else INT64
    return b.cast(b.map("pow", b.cast(x, wide), b.cast(exponent, wide)), x.dtype)


@operator("Mod")
def modulo(b: Builder, call: Call) -> Node:
    divisor = call[1]
    rest = b.map("fmod", call[0], divisor)
    if call.get("fmod"):
        return rest
    opposite = b.map("xor", b.map("lt", rest, 0), b.map("lt", divisor, 0))
    moved = b.map("where", opposite, b.map("add", rest, divisor), rest)
    zero = b.map("where", b.map("lt", divisor, 0), -0.0, b.scalar(0, rest.dtype))
    return b.map("where", b.map("eq", rest, 0), zero, moved)


@operator("BitShift")
def bit_shift(b: Builder, call: Call) -> Node:
    operation = {"LEFT": "shift_left", "RIGHT": "shift_right"}[call.get("direction")]
    return b.map(operation, call[0], call[1])


@operator("IsNaN")
def is_nan(b: Builder, call: Call) -> Node:
    return b.map("ne", call[0], call[0])


@operator("IsInf")
def is_inf(b: Builder, call: Call) -> Node:
    found = b.full(call[0].shape, False, BOOL)
    for attribute, value in (("detect_positive", math.inf), ("detect_negative", -math.inf)):
        if call.get(attribute):
            found = b.map("or", found, b.map("eq", call[0], value))
    return found


@operator("Where", computes=False)
def where(b: Builder, call: Call) -> Node:
    if call[0].dtype != BOOL:
        raise TypeError("the condition is not a bool")
    return b.map("where", call[0], call[1], call[2])


@operator("Clip")
def clip(b: Builder, call: Call) -> Node:
    x = call[0]
    for position, (attribute, operation) in enumerate((("min", "max"), ("max", "min")), 1):
        bound = call.optional(position)
        if bound is not None:
            x = b.map(operation, x, b.only_element(bound))
        elif attribute in call.attributes:
            x = b.map(operation, x, call.get(attribute))
    return x


@operator("Cast", since=6, computes=False)
def cast(b: Builder, call: Call) -> Node:
    return b.cast(call[0], native_dtype(call.get("to")))


@operator("CastLike", computes=False)
def cast_like(b: Builder, call: Call) -> Node:
    return b.cast(call[0], call[1].dtype)
