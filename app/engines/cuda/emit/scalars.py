"""The scalar operations of the compiler's table in Triton. `lib` is NVIDIA's math library."""

import math

import numpy as np

from app.compiler.dtypes import BOOL, FLOAT32, HALVES, INT32, INT64, UINT8, DType, highest, is_float
from app.compiler.scalars import GELU_TANH_CUBIC, GELU_TANH_SCALE
from app.engines.cuda.emit.code import Code

_ANY = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "abs": "tl.abs({})",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "eq": "{} == {}",
    "ne": "{} != {}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "where": "tl.where({}, {}, {})",
}
_FLOAT = {
    "neg": "{} * -1.0",  # Triton's minus is 0 - x, which loses the sign of a zero
    "div": "{} / {}",
    "min": "tl.minimum({}, {}, tl.PropagateNan.ALL)",
    "max": "tl.maximum({}, {}, tl.PropagateNan.ALL)",
    "round": "lib.rint({})",
}
_FLOAT32 = {"div": "tl.div_rn({}, {})", "sqrt": "tl.sqrt_rn({})"}
"""Triton's usual forms of these are approximate."""
_INTEGER = {"neg": "0 - {}", "min": "tl.minimum({}, {})", "max": "tl.maximum({}, {})"}
_LOGIC = {"add": "or", "max": "or", "mul": "and", "min": "and"}
_PREDICATES = ("eq", "ne", "lt", "le")


def type_name(dtype: DType) -> str:
    return "tl.int1" if dtype == BOOL else f"tl.{dtype.name}"


def stored(dtype: DType) -> DType:
    """A bool is a byte in memory."""
    return UINT8 if dtype == BOOL else dtype


def constant(code: Code, number: float, dtype: DType) -> str:
    if dtype == BOOL:
        return cast(code, constant(code, int(number), UINT8), UINT8, BOOL)
    if not is_float(dtype):
        return code.let(f"tl.full((), {int(number)}, {type_name(dtype)})")
    with np.errstate(all="ignore"):
        rounded = np.array(number).astype(dtype)
    if dtype not in HALVES and math.isfinite(rounded) and rounded != 0:
        return code.let(f"tl.full((), {float(rounded)!r}, {type_name(dtype)})")
    bits = rounded.view(f"i{dtype.itemsize}")
    pattern = constant(code, bits.item(), bits.dtype)
    return code.let(f"{pattern}.to({type_name(dtype)}, bitcast=True)")


def cast(code: Code, x: str, source: DType, target: DType) -> str:
    if source == target:
        return x
    if FLOAT32 not in (source, target) and (source in HALVES or target in HALVES):
        return cast(code, cast(code, x, source, FLOAT32), FLOAT32, target)
    if target == BOOL:
        return code.let(f"{x} != 0")
    if is_float(source) and not is_float(target) and target != np.uint64:
        # ONNX leaves a value out of range undefined. Here it wraps, as on the CPU.
        wide = INT32 if target.itemsize < 4 or target == INT32 else INT64
        x = code.let(f"{x}.to({type_name(wide)})")
    return code.let(f"{x}.to({type_name(target)})")


def compute(code: Code, operation: str, dtype: DType, *arguments: str) -> str:
    """`dtype` is that of the last argument. An integer divisor must not be 0."""
    if dtype == BOOL and operation != "where":
        if operation in _PREDICATES:
            return compute(code, operation, UINT8, *(cast(code, x, BOOL, UINT8) for x in arguments))
        operation = _LOGIC.get(operation, operation)
    forms = (
        _ANY | (_FLOAT if is_float(dtype) else _INTEGER) | (_FLOAT32 if dtype == FLOAT32 else {})
    )
    if operation in forms:
        return code.let(forms[operation].format(*arguments))
    if is_float(dtype):
        return _float(code, operation, dtype, *arguments)
    if operation == "not":
        all_ones = highest(dtype) if dtype.kind in "ub" else -1
        return code.let(f"{arguments[0]} ^ {constant(code, all_ones, dtype)}")
    if operation == "pow":
        return _integer_power(code, dtype, *arguments)
    if operation in ("div", "fmod"):
        return _divide(code, operation, dtype, *arguments)
    return _shift(code, operation, dtype, *arguments)


def _float(code: Code, operation: str, dtype: DType, x: str, *others: str) -> str:
    def times(value: str, factor: float) -> str:
        return code.let(f"{value} * {constant(code, factor, dtype)}")

    match operation:
        case "sigmoid":
            below = code.let(f"lib.exp({x} * -1.0) + 1.0")
            return compute(code, "div", dtype, constant(code, 1, dtype), below)
        case "gelu":
            return code.let(f"{times(x, 0.5)} * lib.erfc({times(x, -(0.5**0.5))})")
        case "gelu_tanh":
            cubic = code.let(f"{x} + {x} * {x} * {times(x, GELU_TANH_CUBIC)}")
            gate = _float(code, "sigmoid", dtype, times(cubic, 2 * GELU_TANH_SCALE))
            return code.let(f"{x} * {gate}")
    return code.let(f"lib.{operation}({', '.join((x, *others))})")


def _unsigned(dtype: DType) -> str:
    return f"tl.uint{8 * dtype.itemsize}"


def _divide(code: Code, operation: str, dtype: DType, x: str, y: str) -> str:
    """On magnitudes: the lowest number over -1 is undefined in LLVM."""
    sign = "//" if operation == "div" else "%"
    if dtype.kind == "u":
        return code.let(f"{x} {sign} {y}")
    top, bottom = (
        code.let(f"tl.where({v} < 0, 0 - {v}, {v}).to({_unsigned(dtype)})") for v in (x, y)
    )
    size = code.let(f"({top} {sign} {bottom}).to({type_name(dtype)})")
    negative = f"({x} < 0) ^ ({y} < 0)" if operation == "div" else f"{x} < 0"
    return code.let(f"tl.where({negative}, 0 - {size}, {size})")


def _shift(code: Code, operation: str, dtype: DType, x: str, amount: str) -> str:
    bits = 8 * dtype.itemsize
    fits = code.let(f"{amount}.to({_unsigned(dtype)}) < {bits}")
    safe = code.let(f"tl.where({fits}, {amount}, {constant(code, bits - 1, dtype)})")
    moved = code.let(f"{x} {'<<' if operation == 'shift_left' else '>>'} {safe}")
    if operation == "shift_right" and dtype.kind == "i":
        return moved
    return code.let(f"tl.where({fits}, {moved}, {constant(code, 0, dtype)})")


def _integer_power(code: Code, dtype: DType, base: str, exponent: str) -> str:
    zeros = code.let(f"({base} ^ {exponent}) * 0")  # what a loop carries must keep its shape
    result, square, rest = (code.variable(f"{zeros} + {x}") for x in (1, base, exponent))
    with code.loop(str(8 * dtype.itemsize)):
        code.line(f"{result} = tl.where(({rest} & 1) != 0, {result} * {square}, {result})")
        code.line(f"{square} = {square} * {square}")
        code.line(f"{rest} = {rest} >> 1")
    if dtype.kind == "u":
        return result
    return code.let(f"tl.where(({exponent} < 0) & (tl.abs({base}) != 1), {zeros}, {result})")


def fold(code: Code, operation: str, dtype: DType, tile: str) -> str:
    """Combines each row of a tile into one element."""
    if dtype == BOOL:
        operation = "max" if _LOGIC[operation] == "or" else "min"
        return cast(code, fold(code, operation, INT32, cast(code, tile, BOOL, INT32)), INT32, BOOL)
    call = {"add": "sum({}, 1", "mul": "reduce({}, 1, multiply"}.get(
        operation, operation + "({}, 1"
    )
    result = code.let(f"tl.{call.format(tile)}, keep_dims=True).to({type_name(dtype)})")
    if operation in ("min", "max") and is_float(dtype):  # Triton's own pass over a NaN
        has_nan = fold(code, "max", BOOL, code.let(f"{tile} != {tile}"))
        return code.let(f"tl.where({has_nan}, {constant(code, math.nan, dtype)}, {result})")
    return result
