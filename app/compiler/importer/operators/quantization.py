"""Linear quantisation, for the integer types of 8 bits and more."""

from collections.abc import Sequence

from app.compiler.builder import Builder, UnsupportedError
from app.compiler.dtypes import FLOAT32, INT32, UINT8, DType, highest, is_integer, lowest
from app.compiler.graph import Node
from app.compiler.guards import equal
from app.compiler.importer.operators.convolutions import convolution
from app.compiler.importer.operators.normalization import per_channel
from app.compiler.importer.operators.products import matrix_product
from app.compiler.importer.registry import Call, native_dtype, operator


def _along(b: Builder, parameter: Node, like: Node, axis: int) -> Node:
    """A scale or zero point, shaped to broadcast: one value, or one for each index of `axis`."""
    if all(b.sizes.guard(equal(size, 1), usual=False) for size in parameter.shape):
        return b.only_element(parameter)
    return per_channel(b, parameter, like, axis % like.rank) if parameter.rank == 1 else parameter


def _centered(b: Builder, x: Node, zero: Node | None, axis: int) -> Node:
    wide = b.cast(x, INT32)
    return wide if zero is None else b.map("sub", wide, b.cast(_along(b, zero, x, axis), INT32))


def _quantized(b: Builder, scaled: Node, zero: Node | None, dtype: DType) -> Node:
    y = b.map("round", scaled)
    if zero is not None:
        y = b.map("add", y, b.cast(zero, y.dtype))
    return b.cast(b.map("min", b.map("max", y, lowest(dtype)), highest(dtype)), dtype)


def _refuse_blocks(call: Call) -> None:
    if call.get("block_size") or call.get("precision"):
        raise UnsupportedError("it is blocked, or names a precision")


@operator("QuantizeLinear", computes=False, unless="it is blocked, or its scale is not float32")
def quantize(b: Builder, call: Call) -> Node:
    _refuse_blocks(call)
    x, zero, axis = call[0], call.optional(2), call.get("axis", 1)
    named = call.get("output_dtype")
    dtype = zero.dtype if zero else native_dtype(named) if named else UINT8
    if not is_integer(dtype) or call[1].dtype != FLOAT32:
        raise UnsupportedError("only float32 is quantised natively, and only to integers")
    scaled = b.map("div", b.cast(x, FLOAT32), _along(b, call[1], x, axis))
    return _quantized(b, scaled, zero and _along(b, zero, x, axis), dtype)


@operator("DequantizeLinear", computes=False, unless="it is blocked")
def dequantize(b: Builder, call: Call) -> Node:
    _refuse_blocks(call)
    x, scale, axis = call[0], call[1], call.get("axis", 1)
    centered = b.cast(_centered(b, x, call.optional(2), axis), FLOAT32)
    y = b.map("mul", centered, b.cast(_along(b, scale, x, axis), FLOAT32))
    named = call.get("output_dtype")
    return b.cast(y, native_dtype(named) if named else scale.dtype)


@operator("DynamicQuantizeLinear")
def dynamic_quantize(b: Builder, call: Call) -> Sequence[Node]:
    x = call[0]
    low, high = (
        b.map(extreme, b.reshape(b.reduce(extreme, x, range(x.rank)), ()), 0)
        for extreme in ("min", "max")
    )
    width = b.map("sub", high, low)
    scale = b.map("where", b.map("eq", width, 0), 1, b.map("div", width, 255))
    zero = _quantized(b, b.map("div", b.map("neg", low), scale), None, UINT8)
    return _quantized(b, b.map("div", x, scale), zero, UINT8), scale, zero


@operator("MatMulInteger")
def matmul_integer(b: Builder, call: Call) -> Node:
    left = _centered(b, call[0], call.optional(2), -2)
    return matrix_product(b, left, _centered(b, call[1], call.optional(3), -1))


@operator("ConvInteger")
def conv_integer(b: Builder, call: Call) -> Node:
    x = _centered(b, call[0], call.optional(2), 1)
    return convolution(b, call, x, _centered(b, call[1], call.optional(3), 0), None)


def _requantized(b: Builder, call: Call, sums: Node, left: Node, right: Node) -> Node:
    """Sums of products, given their factors' scales, at the scale and zero point of the output."""
    left, right, scale = (b.cast(x, FLOAT32) for x in (left, right, b.only_element(call[6])))
    scaled = b.map("mul", b.cast(sums, FLOAT32), b.map("div", b.map("mul", left, right), scale))
    return _quantized(b, scaled, b.only_element(call[7]), call[7].dtype)


@operator("QLinearMatMul", computes=False, unless="an input is a vector")
def quantized_matmul(b: Builder, call: Call) -> Node:
    left, right = call[0], call[3]
    if min(left.rank, right.rank) < 2:
        raise UnsupportedError("an input is a vector")
    sums = b.matmul(_centered(b, left, call[2], -2), _centered(b, right, call[5], -1))
    return _requantized(b, call, sums, _along(b, call[1], left, -2), _along(b, call[4], right, -1))


@operator("QLinearConv", computes=False)
def quantized_conv(b: Builder, call: Call) -> Node:
    x, weights = _centered(b, call[0], call[2], 1), _centered(b, call[3], call[5], 0)
    sums = convolution(b, call, x, weights, call.optional(8))
    return _requantized(b, call, sums, b.only_element(call[1]), _along(b, call[4], sums, 1))
