"""Primitives that slide a window over the axes after batch and channel."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from app.compiler.dtypes import Array
from app.compiler.expressions import Expression, Loop, apply, literal, reduce, within
from app.compiler.primitives.base import Primitive, Reader, TensorType, known
from app.compiler.scalars import SCALARS, identity
from app.compiler.sizes import Shape, Size, bounds


@dataclass(frozen=True)
class Geometry:
    """Output position o, tap t, reads input position `o * stride + t * dilation - before`."""

    taps: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    output: Shape

    def source(self, position: Shape, tap: Shape) -> Shape:
        steps = zip(position, self.strides, tap, self.dilations, self.before, strict=True)
        return tuple(o * stride + t * dilation - before for o, stride, t, dilation, before in steps)

    def ranges(self, source: Shape, extents: Shape) -> list[tuple[Size, Size]]:
        """The (index, extent) pairs of the axes on which a window can leave the input."""
        last = self.source(
            tuple(size - 1 for size in self.output), tuple(taps - 1 for taps in self.taps)
        )
        return [
            (source[axis], extent)
            for axis, extent in enumerate(extents)
            if self.before[axis] != 0 or bounds(last[axis] - extent)[1] >= 0
        ]

    def all_taps(self) -> Iterator[tuple[int, ...]]:
        return itertools.product(*map(range, self.taps))

    def tap_loops(self, reader: Reader) -> tuple[tuple[Loop, ...], Shape]:
        loops = tuple(reader.loop(taps) for taps in self.taps)
        return loops, tuple(loop.index for loop in loops)

    def read(self, reader: Reader, index: Shape, tap: Shape, fill: float) -> Expression:
        source = self.source(index[2:], tap)
        value = reader.read(0, (*index[:2], *source))
        ranges = self.ranges(source, reader.types[0].shape[2:])
        return within(ranges, value, literal(fill, value.dtype))

    def shifted(self, x: Array, tap: tuple[int, ...], fill: float) -> Array:
        """What one tap sees at each output position."""
        starts = known(self.source((0,) * len(tap), tap))
        for axis, (start, stride, count) in enumerate(
            zip(starts, self.strides, known(self.output), strict=True), 2
        ):
            at = start + stride * np.arange(count)
            inside = ((at >= 0) & (at < x.shape[axis])).reshape(-1, *[1] * (x.ndim - axis - 1))
            x = np.where(inside, x.take(at, axis, mode="clip"), np.array(fill, x.dtype))
        return x


@dataclass(frozen=True)
class Window(Primitive):
    """The sum or maximum of the elements under each window. Padding does not count."""

    operation: str
    geometry: Geometry
    rereads_inputs = True

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(inputs[0].dtype, inputs[0].shape[:2] + self.geometry.output)

    def evaluate(self, *inputs: Array) -> Array:
        combine, fill = SCALARS[self.operation].meaning, identity(self.operation, inputs[0].dtype)
        seen = (self.geometry.shifted(inputs[0], tap, fill) for tap in self.geometry.all_taps())
        result = next(seen)
        with np.errstate(all="ignore"):
            for part in seen:
                result = combine(result, part)
        return result

    def body(self, reader: Reader, index: Shape) -> Expression:
        loops, tap = self.geometry.tap_loops(reader)
        fill = identity(self.operation, reader.types[0].dtype)
        return reduce(self.operation, loops, self.geometry.read(reader, index, tap, fill))

    def __str__(self) -> str:
        return f"window({self.operation}, {'x'.join(map(str, self.geometry.taps))})"


@dataclass(frozen=True)
class Convolution(Primitive):
    """Inputs: data [batch, channels, ...] and weights [filters, channels / groups, taps...]."""

    groups: int
    geometry: Geometry
    rereads_inputs = True

    @property
    def sizes(self) -> Shape:
        return self.geometry.before

    def infer(self, *inputs: TensorType) -> TensorType:
        x, weights = inputs
        return TensorType(x.dtype, (x.shape[0], weights.shape[0], *self.geometry.output))

    def evaluate(self, *inputs: Array) -> Array:
        x, weights = inputs
        grouped = weights.reshape(self.groups, len(weights) // self.groups, weights.shape[1], -1)
        result = np.zeros((), x.dtype)
        with np.errstate(all="ignore"):
            for number, tap in enumerate(self.geometry.all_taps()):
                seen = self.geometry.shifted(x, tap, 0)
                rows = seen.reshape(len(x), self.groups, weights.shape[1], -1)
                result = result + grouped[..., number] @ rows
        return np.reshape(result, (len(x), len(weights), *known(self.geometry.output)))

    def body(self, reader: Reader, index: Shape) -> Expression:
        filters, depth = reader.types[1].shape[:2]
        loops, tap = self.geometry.tap_loops(reader)
        inner = reader.loop(depth)
        offset = inner.index
        group = 0 if self.groups == 1 else index[1] // (filters // self.groups)
        value = self.geometry.read(reader, (index[0], group * depth + offset, *index[2:]), tap, 0)
        weight = reader.read(1, (index[1], offset, *tap))
        return reduce("add", (*loops, inner), apply("mul", value, weight))

    def __str__(self) -> str:
        taps, strides = ("x".join(map(str, s)) for s in (self.geometry.taps, self.geometry.strides))
        return f"convolution({taps}, stride {strides}, groups {self.groups})"
