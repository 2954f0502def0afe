"""Element-wise primitives."""

from dataclasses import dataclass

import numpy as np

from app.compiler.dtypes import Array, DType
from app.compiler.expressions import Apply, Expression
from app.compiler.primitives.base import (
    Primitive,
    Reader,
    TensorType,
    broadcast_index,
    broadcast_shape,
)
from app.compiler.scalars import SCALARS, can_fail
from app.compiler.sizes import Shape


@dataclass(frozen=True)
class Map(Primitive):
    """A scalar operation on each element. Inputs broadcast where their size is a literal 1."""

    operation: str
    dtype: DType

    @property
    def cost(self) -> int:  # type: ignore[override]
        return SCALARS[self.operation].cost

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(self.dtype, broadcast_shape(*(given.shape for given in inputs)))

    def evaluate(self, *inputs: Array) -> Array:
        if can_fail(self.operation, self.dtype) and not inputs[1].all():
            raise ZeroDivisionError
        with np.errstate(all="ignore"):
            return np.asarray(SCALARS[self.operation].meaning(*inputs)).astype(
                self.dtype, copy=False
            )

    def body(self, reader: Reader, index: Shape) -> Expression:
        arguments = tuple(
            reader.read(position, broadcast_index(index, given.shape))
            for position, given in enumerate(reader.types)
        )
        site = reader.site if can_fail(self.operation, self.dtype) else -1
        return Apply(self.dtype, arguments, (), self.operation, site)

    def __str__(self) -> str:
        return self.operation


@dataclass(frozen=True)
class Copy(Primitive):
    """The same values, stored with their axes in `order`, outermost first."""

    order: tuple[int, ...]

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0]

    def evaluate(self, *inputs: Array) -> Array:
        return inputs[0]

    def body(self, reader: Reader, index: Shape) -> Expression:
        return reader.read(0, index)
