"""The scalar operations of the compiler's table as LLVM instructions, on scalars or vectors."""

import operator
from collections.abc import Callable

import numpy as np

from app.compiler.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, DType, is_float
from app.compiler.scalars import GELU_TANH_CUBIC, GELU_TANH_SCALE
from app.engines.cpu.emit import functions
from app.engines.cpu.emit.function import Function, Variable
from app.engines.cpu.emit.values import Type, Value

_DIRECT: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "where": Value.select,
}
_INTRINSICS = {"abs": "fabs", "floor": "floor", "ceil": "ceil", "round": "rint", "sqrt": "sqrt"}
_FLOAT32: dict[str, Callable[[Value], Value]] = {
    "exp": functions.exp,
    "log": functions.log,
    "log1p": functions.log1p,
    "tanh": functions.tanh,
    "sigmoid": functions.sigmoid,
    "erf": functions.erf,
    "gelu": functions.gelu,
    "gelu_tanh": functions.gelu_tanh,
}


def stored_element(dtype: DType) -> str:
    """A bool is a byte in memory and a bit in a register. A bfloat16 is handled as its bits."""
    floats = {FLOAT16: "half", FLOAT32: "float", FLOAT64: "double"}
    return floats.get(dtype) or f"i{8 * dtype.itemsize}"


def constant(function: Function, number: float, dtype: DType) -> Value:
    if dtype == BFLOAT16:
        number = np.array(number, dtype).view(np.int16).item()
    return function.constant(Type("i1" if dtype == BOOL else stored_element(dtype)), number)


def compute(operation: str, dtype: DType, *arguments: Value) -> Value:
    """`dtype` is that of the last argument. An integer divisor must not be 0."""
    if operation == "add" and dtype == BOOL:
        operation = "or"
    if operation in _DIRECT:
        return _DIRECT[operation](*arguments)
    if operation in ("eq", "ne", "lt", "le"):
        return arguments[0].compare(operation, arguments[1], unsigned=dtype.kind in "ub")
    if is_float(dtype):
        return _float(operation, *arguments)
    return _integer(operation, dtype.kind in "ub", *arguments)


def _float(operation: str, x: Value, *others: Value) -> Value:
    if operation in _INTRINSICS:
        return x.intrinsic(_INTRINSICS[operation])
    if operation in _FLOAT32 and x.type.element == "float":
        return _FLOAT32[operation](x)
    match operation:
        case "sin" | "cos" if x.type.element == "float":
            wave = Variable((functions.sin if operation == "sin" else functions.cos)(x))
            far = x.intrinsic("fabs") > functions.LARGEST_ANGLE
            with x.function.when(far.any()):
                wave.value = far.select(_from_library(operation + "f", [x]), wave.value)
            return wave.value
        case "div":
            return x / others[0]
        case "min" | "max":
            (other,) = others
            result = x.at_most(other) if operation == "min" else x.at_least(other)
            return other.differs(other).select(other, result)
        case "sigmoid":
            return 1 / (1 + _float("exp", -x))
        case "gelu":
            return x * 0.5 * _float("erfc", x * -(0.5**0.5))
        case "gelu_tanh":
            cubic = x + x * x * x * GELU_TANH_CUBIC
            return x * _float("sigmoid", cubic * (2 * GELU_TANH_SCALE))
    return _from_library(operation + ("f" if x.type.element == "float" else ""), x.unify(*others))


def _from_library(name: str, arguments: list[Value]) -> Value:
    """A function of the C library, lane by lane."""
    function, kind = arguments[0].function, arguments[0].type
    if not kind.lanes:
        return function.call(kind, name, *arguments)
    scalar = Type(kind.element)
    places = [function.allocate(kind) for _ in arguments]
    for place, argument in zip(places, arguments, strict=True):
        place.store(argument)
    with function.loop(kind.lanes) as lane:
        own = [place.offset(lane, kind.element) for place in places]
        own[0].store(function.call(scalar, name, *(place.load(scalar) for place in own)))
    return places[0].load(kind)


def _integer(operation: str, unsigned: bool, x: Value, other: Value | None = None) -> Value:
    if other is None:
        assert operation == "abs", operation
        return x if unsigned else (x < 0).select(-x, x)
    bits = x.type.bits
    match operation:
        case "min" | "max":
            return x.intrinsic("su"[unsigned] + operation, other)
        case "div" | "fmod" if unsigned:
            return x // other if operation == "div" else x % other
        case "div" | "fmod":  # the lowest number divided by -1 would trap
            negate = other.equals(-1)
            safe = negate.select(1, other)
            return (
                x.binary("srem", safe)
                if operation == "fmod"
                else negate.select(-x, x.binary("sdiv", safe))
            )
        case "shift_right" if not unsigned:
            return x >> other.within(bits).select(other, bits - 1)
        case "shift_left" | "shift_right":
            moved = x.binary("shl" if operation == "shift_left" else "lshr", other & (bits - 1))
            return other.within(bits).select(moved, 0)
    assert operation == "pow", operation
    base, exponent = x.unify(other)
    return _integer_power(base, exponent, unsigned)


def _integer_power(base: Value, exponent: Value, unsigned: bool) -> Value:
    result, square, rest = Variable(base.like(1)), Variable(base), Variable(exponent)
    with base.function.repeat() as leave_if:
        leave_if(~rest.value.differs(0).any())
        result.value = (rest.value & 1).differs(0).select(result.value * square.value, result.value)
        square.value *= square.value
        rest.value = rest.value.binary("lshr", 1)
    if unsigned:
        return result.value
    fraction = (exponent < 0) & base.differs(1) & base.differs(-1)
    return fraction.select(0, result.value)


def cast(x: Value, source: DType, target: DType) -> Value:
    if source == target:
        return x
    if source == BFLOAT16:
        return cast((x.convert("zext", "i32") << 16).convert("bitcast", "float"), FLOAT32, target)
    if source == FLOAT16:
        return cast(x.convert("fpext", "float"), FLOAT32, target)
    if target == BOOL:
        return x.differs(0)
    if target == BFLOAT16:
        return _to_bfloat16(cast(x, source, FLOAT32))
    if target == FLOAT16:
        return cast(x, source, FLOAT32).convert("fptrunc", "half")
    element, signed = stored_element(target), source.kind == "i"
    if is_float(target):
        if is_float(source):
            return x.convert("fpext" if target == FLOAT64 else "fptrunc", element)
        return x.convert("sitofp" if signed else "uitofp", element)
    if is_float(source):
        return _resized(_truncated(x, target), element, signed=True)
    return _resized(x, element, signed)


def _resized(x: Value, element: str, signed: bool) -> Value:
    growth = Type(element).bits - x.type.bits
    if not growth:
        return x
    return x.convert("trunc" if growth < 0 else "sext" if signed else "zext", element)


def _truncated(x: Value, target: DType) -> Value:
    """ONNX leaves a value out of range undefined. Here it is some number, never LLVM's poison."""
    wide = "i32" if target.itemsize < 4 or target == np.int32 else "i64"
    whole = x.convert("fptoui" if target == np.uint64 else "fptosi", wide)
    return x.function.emit(whole.type, f"freeze {whole}")


def _to_bfloat16(x: Value) -> Value:
    """Rounds to the nearest, and ties to even."""
    bits = x.convert("bitcast", "i32")
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return x.differs(x).select(0x7FC0, rounded).convert("trunc", "i16")
