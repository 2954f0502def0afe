"""LLVM values with Python's operators. Scalars spread over vectors; numbers become constants."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from app.engines.cpu.emit.function import Function

type Operand = Value | float
type Integer = Value | int

_FLOATS = {"half": "f16", "float": "f32", "double": "f64", "bfloat": "b16"}
_FLOAT_TESTS = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge"}


@dataclass(frozen=True)
class Type:
    element: str
    lanes: int = 0
    """0 for a scalar."""

    @property
    def is_float(self) -> bool:
        return self.element in _FLOATS

    @property
    def bits(self) -> int:
        """Of one element."""
        return 64 if self.element == "ptr" else int(_FLOATS.get(self.element, self.element)[1:])

    @property
    def suffix(self) -> str:
        """As it appears in the name of an intrinsic."""
        name = "p0" if self.element == "ptr" else _FLOATS.get(self.element, self.element)
        return f"v{self.lanes}{name}" if self.lanes else name

    def of(self, element: str) -> Type:
        return Type(element, self.lanes)

    def constant(self, number: float) -> str:
        if self.is_float:
            with np.errstate(over="ignore"):
                rounded = float(np.dtype(f"f{self.bits // 8}").type(number))
            text = "0x" + struct.pack(">d", rounded).hex()
        else:
            half = 1 << (self.bits - 1)
            text = str((int(number) + half) % (2 * half) - half)
        return f"splat ({self.element} {text})" if self.lanes else text

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element


I1, I32, I64, F32, POINTER = map(Type, ("i1", "i32", "i64", "float", "ptr"))


class Value:
    """Integers are signed, unless an operation says otherwise."""

    __slots__ = ("_block", "function", "text", "type")

    def __init__(self, function: Function, kind: Type, text: str, block: int = 0) -> None:
        self.function, self.type, self.text, self._block = function, kind, text, block

    @property
    def is_visible(self) -> bool:
        """False once the branch or loop that computed it has ended."""
        return self._block in self.function.blocks

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def __bool__(self) -> bool:
        raise TypeError("a value is known only when the code runs: use Function.when")

    def like(self, operand: Operand) -> Value:
        """A number as a constant of this value's type."""
        return operand if isinstance(operand, Value) else self.function.constant(self.type, operand)

    def spread(self, lanes: int) -> Value:
        if self.type.lanes == lanes:
            return self
        kind = Type(self.type.element, lanes)
        if not self.text.startswith("%"):
            return Value(self.function, kind, f"splat ({self})")
        single = self.function.emit(kind, f"insertelement {kind} poison, {self}, i64 0")
        return single.shuffle([0] * lanes)

    def unify(self, *others: Operand) -> list[Value]:
        """This value and the others, all as wide as the widest."""
        values = [self, *map(self.like, others)]
        lanes = max(value.type.lanes for value in values)
        return [value.spread(lanes) for value in values]

    def binary(self, instruction: str, other: Operand) -> Value:
        left, right = self.unify(other)
        return self.function.emit(left.type, f"{instruction} {left}, {right.text}")

    def _arithmetic(self, name: str, other: Operand) -> Value:
        return self.binary("f" + name if self.type.is_float else name, other)

    def __add__(self, other: Operand) -> Value:
        return self if other == 0 and not self.type.is_float else self._arithmetic("add", other)

    def __sub__(self, other: Operand) -> Value:
        return self._arithmetic("sub", other)

    def __mul__(self, other: Operand) -> Value:
        return self if other == 1 else self._arithmetic("mul", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: Operand) -> Value:
        return self.like(other) - self

    def __neg__(self) -> Value:
        return self.function.emit(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __truediv__(self, other: Operand) -> Value:
        return self.binary("fdiv", other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.like(other) / self

    def __floordiv__(self, other: Operand) -> Value:
        """Of integers that are not negative."""
        return self if other == 1 else self.binary("udiv", other)

    def __rfloordiv__(self, other: Operand) -> Value:
        return self.like(other) // self

    def __mod__(self, other: Operand) -> Value:
        """Of integers that are not negative."""
        return self.binary("urem", other)

    def __rmod__(self, other: Operand) -> Value:
        return self.like(other) % self

    def __and__(self, other: Operand) -> Value:
        return self.binary("and", other)

    def __or__(self, other: Operand) -> Value:
        return self.binary("or", other)

    def __xor__(self, other: Operand) -> Value:
        return self.binary("xor", other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __lshift__(self, other: Operand) -> Value:
        return self.binary("shl", other)

    def __rshift__(self, other: Operand) -> Value:
        return self.binary("ashr", other)

    def compare(self, test: str, other: Operand, unsigned: bool = False) -> Value:
        """As in C, only "ne" holds for a NaN."""
        left, right = self.unify(other)
        if self.type.is_float:
            instruction = "fcmp " + _FLOAT_TESTS[test]
        else:
            instruction = "icmp " + ("" if test in ("eq", "ne") else "su"[unsigned]) + test
        return self.function.emit(left.type.of("i1"), f"{instruction} {left}, {right.text}")

    def __lt__(self, other: Operand) -> Value:
        return self.compare("lt", other)

    def __le__(self, other: Operand) -> Value:
        return self.compare("le", other)

    def __gt__(self, other: Operand) -> Value:
        return self.compare("gt", other)

    def __ge__(self, other: Operand) -> Value:
        return self.compare("ge", other)

    def equals(self, other: Operand) -> Value:
        return self.compare("eq", other)

    def differs(self, other: Operand) -> Value:
        return self.compare("ne", other)

    def within(self, extent: Operand) -> Value:
        """0 <= self < extent."""
        return self.compare("lt", extent, unsigned=True)

    def select(self, chosen: Operand, otherwise: Operand) -> Value:
        model = chosen if isinstance(chosen, Value) else otherwise
        assert isinstance(model, Value)
        test, yes, no = self.unify(model.like(chosen), model.like(otherwise))
        return self.function.emit(yes.type, f"select {test}, {yes}, {no}")

    def convert(self, instruction: str, element: str) -> Value:
        kind = self.type.of(element)
        return self.function.emit(kind, f"{instruction} {self} to {kind}")

    def as_type(self, kind: Type) -> Value:
        """The same bits."""
        return self.function.emit(kind, f"bitcast {self} to {kind}")

    def intrinsic(self, name: str, *others: Operand) -> Value:
        """An intrinsic whose arguments and result all have one type."""
        arguments = self.unify(*others)
        kind = arguments[0].type
        return self.function.call(kind, f"llvm.{name}.{kind.suffix}", *arguments)

    def multiply_add(self, factor: Operand, addend: Operand) -> Value:
        return self.intrinsic("fmuladd", factor, addend)

    def at_least(self, low: Operand) -> Value:
        """The larger one. If this value is NaN, so is the result; a NaN in `low` is ignored."""
        return (self.like(low) > self).select(low, self)

    def at_most(self, high: Operand) -> Value:
        return (self.like(high) < self).select(high, self)

    def shuffle(self, picks: Sequence[int], second: Value | None = None) -> Value:
        """Lanes of this vector, then of `second`, by number."""
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        other = f"{self.type} poison" if second is None else str(second)
        kind = Type(self.type.element, len(picks))
        return self.function.emit(kind, f"shufflevector {self}, {other}, {mask}")

    def lane(self, number: Integer) -> Value:
        position = self.function.integer(number)
        return self.function.emit(Type(self.type.element), f"extractelement {self}, {position}")

    def with_lane(self, number: Integer, value: Value) -> Value:
        position = self.function.integer(number)
        return self.function.emit(self.type, f"insertelement {self}, {value}, {position}")

    def any(self) -> Value:
        if not self.type.lanes:
            return self
        return self.as_type(Type(f"i{self.type.lanes}")).differs(0)

    # Pointers

    def offset(self, count: Integer, element: str = "float") -> Value:
        """`count` elements further on. A vector of counts gives a vector of pointers."""
        if isinstance(count, int) and count == 0:
            return self
        steps = self.function.integer(count)
        kind = Type("ptr", steps.type.lanes)
        return self.function.emit(kind, f"getelementptr {element}, {self}, {steps}")

    def load(self, kind: Type, mask: Value | None = None) -> Value:
        """Lanes that are off are not read, and are 0."""
        if mask is None and not self.type.lanes:
            return self.function.emit(kind, f"load {kind}, {self}, align {kind.bits // 8}")
        how = "gather" if self.type.lanes else "load"
        name = f"llvm.masked.{how}.{kind.suffix}.{self.type.suffix}"
        zero = Value(self.function, kind, "zeroinitializer")
        return self.function.call(kind, name, self, self._on(mask), zero)

    def store(self, value: Value, mask: Value | None = None) -> None:
        if mask is None and not self.type.lanes:
            self.function.do(f"store {value}, {self}, align {value.type.bits // 8}")
        else:
            how = "scatter" if self.type.lanes else "store"
            if how == "store" and not value.type.is_float and value.type.bits < 64:
                # For AVX-512, LLVM 22 merges a `trunc` into the store and then, if the mask is
                # known to have one lane on, writes that lane at its width before the `trunc`.
                value = value.binary("xor", self.function.hidden_zero(value.type.element))
            name = f"llvm.masked.{how}.{value.type.suffix}.{self.type.suffix}"
            self.function.call(Type("void"), name, value, self, self._on(mask))

    def _on(self, mask: Value | None) -> Value:
        return self.function.constant(self.type.of("i1"), 1) if mask is None else mask

    def prefetch(self, locality: int = 2) -> None:
        """Start reading into the cache: locality 3 is the first level, 2 the second."""
        read, level, data = (self.function.constant(I32, n) for n in (0, locality, 1))
        self.function.call(Type("void"), "llvm.prefetch.p0", self, read, level, data)
