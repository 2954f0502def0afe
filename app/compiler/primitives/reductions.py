"""Primitives that combine elements along axes, and the composites built on them."""

from dataclasses import dataclass

import numpy as np

from app.compiler.dtypes import Array
from app.compiler.expressions import Expression, Loop, Position, apply, reduce
from app.compiler.primitives.base import Primitive, Reader, TensorType, replaced
from app.compiler.scalars import SCALARS, identity
from app.compiler.sizes import Shape, product


@dataclass(frozen=True)
class AlongAxes(Primitive):
    """Each element of the result depends on a whole row: all indices of `axes`."""

    axes: tuple[int, ...]

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0]

    def row(self, reader: Reader, index: Shape) -> tuple[tuple[Loop, ...], Expression]:
        """New loops over the row of `index`, and the element that they visit."""
        loops = {axis: reader.loop(reader.types[0].shape[axis]) for axis in self.axes}
        at = {axis: loop.index for axis, loop in loops.items()}
        return tuple(loops.values()), reader.read(0, replaced(index, at))


@dataclass(frozen=True)
class Reduce(AlongAxes):
    """The reduced axes stay, with size 1."""

    operation: str

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(inputs[0].dtype, replaced(inputs[0].shape, dict.fromkeys(self.axes, 1)))

    def evaluate(self, *inputs: Array) -> Array:
        (x,) = inputs
        combine = SCALARS[self.operation].meaning
        assert isinstance(combine, np.ufunc)
        start = identity(self.operation, x.dtype)
        with np.errstate(all="ignore"):
            return np.asarray(combine.reduce(x, self.axes, x.dtype, keepdims=True, initial=start))

    def body(self, reader: Reader, index: Shape) -> Expression:
        return reduce(self.operation, *self.row(reader, index))


@dataclass(frozen=True)
class Softmax(AlongAxes):
    def evaluate(self, *inputs: Array) -> Array:
        with np.errstate(all="ignore"):
            powers = np.exp(inputs[0] - inputs[0].max(self.axes, keepdims=True))
            return np.asarray(powers / powers.sum(self.axes, keepdims=True))

    def body(self, reader: Reader, index: Shape) -> Expression:
        peak = reduce("max", *self.row(reader, index))
        loops, element = self.row(reader, index)
        scale = apply("div", 1.0, reduce("add", loops, apply("exp", apply("sub", element, peak))))
        return apply("mul", apply("exp", apply("sub", reader.read(0, index), peak)), scale)


@dataclass(frozen=True)
class Normalize(AlongAxes):
    """`d / sqrt(mean(d * d) + epsilon)`, where d is `x - mean(x)` if `centered`, and else x."""

    epsilon: float
    centered: bool

    def evaluate(self, *inputs: Array) -> Array:
        (x,) = inputs
        with np.errstate(all="ignore"):
            d = x - x.mean(self.axes, keepdims=True) if self.centered else x
            return np.asarray(d / np.sqrt((d * d).mean(self.axes, keepdims=True) + self.epsilon))

    def body(self, reader: Reader, index: Shape) -> Expression:
        (given,) = reader.types
        count = Position(given.dtype, (), (product(given.shape[axis] for axis in self.axes),))
        here = reader.read(0, index)
        loops, there = self.row(reader, index)
        if self.centered:
            mean = apply("div", reduce("add", *self.row(reader, index)), count)
            here, there = apply("sub", here, mean), apply("sub", there, mean)
        variance = apply("div", reduce("add", loops, apply("mul", there, there)), count)
        deviation = apply("sqrt", apply("add", variance, self.epsilon))
        return apply("mul", here, apply("div", 1.0, deviation))


@dataclass(frozen=True)
class Accumulate(Primitive):
    """The running sum or product along an axis."""

    axis: int
    operation: str

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0]

    def evaluate(self, *inputs: Array) -> Array:
        combine = SCALARS[self.operation].meaning
        assert isinstance(combine, np.ufunc)
        with np.errstate(all="ignore"):
            return np.asarray(combine.accumulate(inputs[0], self.axis, inputs[0].dtype))
