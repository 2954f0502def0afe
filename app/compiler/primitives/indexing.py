"""Primitives that move elements: gather, scatter, concatenation and padding."""

from dataclasses import dataclass

import numpy as np

from app.compiler.dtypes import Array
from app.compiler.expressions import CheckedIndex, Expression, within
from app.compiler.primitives.base import (
    Primitive,
    Reader,
    TensorType,
    broadcast_index,
    known,
    replaced,
)
from app.compiler.scalars import SCALARS
from app.compiler.sizes import Shape, Size, total


@dataclass(frozen=True)
class Addressing:
    """How positions in a space of `shape` address a data tensor.

    A data axis follows the axis of that space which `follows` names. Where that is None, it takes
    its index from the next index tensor. Index tensors broadcast against `shape`.
    """

    shape: Shape
    follows: tuple[int | None, ...]

    def locate(
        self, reader: Reader, index: Shape, first: int
    ) -> tuple[Shape, dict[int, Expression]]:
        """The arguments for `Reader.look_up`, given index tensors from input `first` on."""
        looked_up = [axis for axis, source in enumerate(self.follows) if source is None]
        found = {
            axis: reader.read(position, broadcast_index(index, reader.types[position].shape))
            for position, axis in enumerate(looked_up, first)
        }
        return tuple(0 if source is None else index[source] for source in self.follows), found

    def numpy_index(self, indices: tuple[Array, ...]) -> tuple[Array, ...]:
        shape = known(self.shape)
        grid, given = np.indices(shape, sparse=True), iter(indices)
        parts = (next(given) if source is None else grid[source] for source in self.follows)
        return tuple(np.broadcast_to(part, shape) for part in parts)


@dataclass(frozen=True)
class CheckIndex(Primitive):
    """Its int64 input, unchanged. The run fails unless each element is in `range(limit)`."""

    limit: Size
    cost = 2

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0]

    def evaluate(self, *inputs: Array) -> Array:
        (indices,), (limit,) = inputs, known([self.limit])
        if ((indices < 0) | (indices >= limit)).any():
            raise IndexError(f"an index is outside range({limit})")
        return indices

    def body(self, reader: Reader, index: Shape) -> Expression:
        value = reader.read(0, index)
        return CheckedIndex(
            value.dtype, (value,), (self.limit,), reader.site, allows_negative=False
        )


@dataclass(frozen=True)
class Gather(Primitive):
    """Inputs: the data, then the index tensors."""

    addressing: Addressing
    cost = 4

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(inputs[0].dtype, self.addressing.shape)

    def evaluate(self, *inputs: Array) -> Array:
        return np.asarray(inputs[0][self.addressing.numpy_index(inputs[1:])], inputs[0].dtype)

    def body(self, reader: Reader, index: Shape) -> Expression:
        return reader.look_up(0, *self.addressing.locate(reader, index, 1))

    def __str__(self) -> str:
        return f"gather{list(self.addressing.follows)}"


@dataclass(frozen=True)
class Scatter(Primitive):
    """Inputs: the data, the updates, then the index tensors. Updates apply in row-major order."""

    addressing: Addressing
    operation: str | None
    """Combines an update with the old value; None replaces it."""

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0]

    def evaluate(self, *inputs: Array) -> Array:
        result, where = inputs[0].copy(), self.addressing.numpy_index(inputs[2:])
        if self.operation is None:
            result[where] = inputs[1]
        else:
            combine = SCALARS[self.operation].meaning
            assert isinstance(combine, np.ufunc)
            with np.errstate(all="ignore"):
                combine.at(result, where, inputs[1])
        return result


@dataclass(frozen=True)
class Concat(Primitive):
    axis: int

    def infer(self, *inputs: TensorType) -> TensorType:
        length = total(given.shape[self.axis] for given in inputs)
        return TensorType(inputs[0].dtype, replaced(inputs[0].shape, {self.axis: length}))

    def evaluate(self, *inputs: Array) -> Array:
        return np.concatenate(inputs, self.axis)


@dataclass(frozen=True)
class Pad(Primitive):
    """Inputs: the data and a scalar to surround it with. No amount is negative."""

    before: Shape
    after: Shape
    cost = 4

    def infer(self, *inputs: TensorType) -> TensorType:
        shape = tuple(map(total, zip(self.before, inputs[0].shape, self.after, strict=True)))
        return TensorType(inputs[0].dtype, shape)

    def evaluate(self, *inputs: Array) -> Array:
        amounts = list(zip(known(self.before), known(self.after), strict=True))
        return np.pad(inputs[0], amounts, constant_values=inputs[1])

    def body(self, reader: Reader, index: Shape) -> Expression:
        source = tuple(i - before for i, before in zip(index, self.before, strict=True))
        ranges = [
            (source[axis], extent)
            for axis, extent in enumerate(reader.types[0].shape)
            if self.before[axis] != 0 or self.after[axis] != 0
        ]
        return within(ranges, reader.read(0, source), reader.read(1, ()))
