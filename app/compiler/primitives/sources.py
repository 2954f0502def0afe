"""Primitives without inputs."""

from dataclasses import dataclass

import numpy as np

from app.compiler.dtypes import INT64, Array, DType
from app.compiler.expressions import Expression, Position, apply, literal
from app.compiler.primitives.base import Primitive, Reader, TensorType, known
from app.compiler.sizes import Shape, Size, dot, row_major_strides


@dataclass(frozen=True)
class Input(Primitive):
    position: int
    type: TensorType

    def infer(self, *inputs: TensorType) -> TensorType:
        return self.type

    def evaluate(self, *inputs: Array) -> Array:
        raise TypeError("an input has no value until a request comes")


@dataclass(frozen=True, eq=False)
class Constant(Primitive):
    array: Array

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(self.array.dtype, self.array.shape)

    def evaluate(self, *inputs: Array) -> Array:
        return self.array

    def body(self, reader: Reader, index: Shape) -> Expression:
        """Only a constant of one element is inlined."""
        return literal(self.array.item(), self.array.dtype)

    def __str__(self) -> str:
        return f"constant({self.array.ravel().tolist() if self.array.size <= 8 else '...'})"


@dataclass(frozen=True)
class Sizes(Primitive):
    """A small integer tensor that holds sizes, in row-major order."""

    values: Shape
    shape: tuple[int, ...]
    dtype: DType

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(self.dtype, self.shape)

    def evaluate(self, *inputs: Array) -> Array:
        return np.array(known(self.values), self.dtype).reshape(self.shape)

    def body(self, reader: Reader, index: Shape) -> Expression:
        flat = Position(INT64, (), (dot(index, row_major_strides(self.shape)),))
        result: Expression = Position(self.dtype, (), self.values[:1])
        for number, value in enumerate(self.values[1:], 1):
            element = Position(self.dtype, (), (value,))
            result = apply("where", apply("eq", flat, number), element, result)
        return result


@dataclass(frozen=True)
class Iota(Primitive):
    """0, 1, 2 and so on."""

    extent: Size

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(INT64, (self.extent,))

    def evaluate(self, *inputs: Array) -> Array:
        return np.arange(*known([self.extent]), dtype=INT64)

    def body(self, reader: Reader, index: Shape) -> Expression:
        return Position(INT64, (), index)
