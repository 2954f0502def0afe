"""The kinds of multiply-add that tiles are built on.

Each takes 32-bit words: one float32, or several narrower numbers that are summed in one step.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from app.compiler.dtypes import BFLOAT16, FLOAT32, INT32, UINT8, DType
from app.engines.cpu.emit.values import Type, Value
from app.engines.cpu.target import Target

_INT8, _INT16 = np.dtype(np.int8), np.dtype(np.int16)


@dataclass(frozen=True)
class Words:
    left: DType
    right: DType
    result: DType
    accumulate: Callable[[Target, Value, Value, Value], Value]
    """From the sums, a vector of left words and one of right words, to the new sums."""

    @property
    def count(self) -> int:
        """Numbers in a word."""
        return 4 // self.left.itemsize

    def __repr__(self) -> str:
        return f"{self.left.name} x {self.right.name}"


def _parts(words: Value, element: str) -> Value:
    return words.as_type(Type(element, words.type.lanes * 32 // Type(element).bits))


def _widened_products(sums: Value, left: Value, right: Value, how: str) -> Value:
    """In the form that LLVM turns into a processor's own widening multiply-add."""
    products = left.convert(how, "i32") * right.convert("sext", "i32")
    count = products.type.lanes // sums.type.lanes
    first, *others = (products.shuffle(range(n, products.type.lanes, count)) for n in range(count))
    return sums + sum(others, first)


def _add_floats(_: Target, sums: Value, left: Value, right: Value) -> Value:
    return left.multiply_add(right, sums)


def _add_shorts(target: Target, sums: Value, left: Value, right: Value) -> Value:
    left, right, bits = _parts(left, "i16"), _parts(right, "i16"), 32 * sums.type.lanes
    if bits == 512 and target.has("avx512bw"):
        return sums + sums.function.call(sums.type, "llvm.x86.avx512.pmaddw.d.512", left, right)
    if bits == 256 and target.has("avx2"):
        total = sums + sums.function.call(sums.type, "llvm.x86.avx2.pmadd.wd", left, right)
        # Hidden from LLVM, which would regroup the integer sums and run out of registers.
        return total.function.emit(total.type, f'call {total.type} asm "", "=x,0"({total})')
    return _widened_products(sums, left, right, "sext")


def _add_bytes(target: Target, sums: Value, left: Value, right: Value) -> Value:
    left, right, bits = _parts(left, "i8"), _parts(right, "i8"), 32 * sums.type.lanes
    if target.has("avx512vnni") or (target.has("avxvnni") and bits < 512):
        return sums.function.call(sums.type, f"llvm.x86.avx512.vpdpbusd.{bits}", sums, left, right)
    return _widened_products(sums, left, right, "zext")


def _add_bfloats(target: Target, sums: Value, left: Value, right: Value) -> Value:
    if target.has("avx512bf16"):
        name = f"llvm.x86.avx512bf16.dpbf16ps.{32 * sums.type.lanes}"
        return sums.function.call(
            sums.type, name, sums, *(_parts(x, "bfloat") for x in (left, right))
        )
    a, b = _parts(left, "i32"), _parts(right, "i32")
    for first, second in ((a << 16, b << 16), (a & -0x10000, b & -0x10000)):
        sums = first.as_type(sums.type).multiply_add(second.as_type(sums.type), sums)
    return sums


FLOATS = Words(FLOAT32, FLOAT32, FLOAT32, _add_floats)
BFLOATS = Words(BFLOAT16, BFLOAT16, FLOAT32, _add_bfloats)
SHORTS = Words(_INT16, _INT16, INT32, _add_shorts)
BYTES = Words(UINT8, _INT8, INT32, _add_bytes)
