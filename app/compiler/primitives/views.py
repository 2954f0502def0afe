"""Primitives that only rearrange indices."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from app.compiler.dtypes import Array
from app.compiler.expressions import Expression
from app.compiler.primitives.base import Primitive, Reader, TensorType, known
from app.compiler.sizes import (
    Shape,
    Size,
    dot,
    exact_quotient,
    product,
    row_major_strides,
    shape_text,
    total,
    unravel,
)


class Source(NamedTuple):
    """An input axis is read at `start + step * index[axis]`, or at `start` if `axis` is None."""

    axis: int | None
    start: Size = 0
    step: int = 1


@dataclass(frozen=True)
class View(Primitive):
    """Any mix of transposing, slicing, broadcasting and adding or dropping axes of size 1."""

    shape: Shape
    sources: tuple[Source, ...]

    @staticmethod
    def of(shape: Shape, sources: tuple[Source, ...]) -> View:
        """The canonical form, in which no source follows an axis of size 1."""
        return View(
            shape,
            tuple(
                Source(None, source.start)
                if source.axis is None or shape[source.axis] == 1
                else source
                for source in sources
            ),
        )

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(inputs[0].dtype, self.shape)

    def evaluate(self, *inputs: Array) -> Array:
        starts = known([source.start for source in self.sources])
        index: Any = (*(slice(start, start + 1) for start in starts), ...)
        corner = inputs[0][index]
        strides = known(self.strides(inputs[0].strides))
        return np.lib.stride_tricks.as_strided(corner, known(self.shape), strides, writeable=False)

    def body(self, reader: Reader, index: Shape) -> Expression:
        return reader.read(
            0,
            tuple(
                start if axis is None else start + step * index[axis]
                for axis, start, step in self.sources
            ),
        )

    def strides(self, of_input: Shape) -> Shape:
        pairs = list(zip(self.sources, of_input, strict=True))
        return tuple(
            total(stride * source.step for source, stride in pairs if source.axis == axis)
            for axis in range(len(self.shape))
        )

    def after(self, inner: View) -> View:
        """One view that does `inner`, then this."""
        sources = []
        for axis, start, step in inner.sources:
            outer = Source(None) if axis is None else self.sources[axis]
            sources.append(Source(outer.axis, start + step * outer.start, step * outer.step))
        return View.of(self.shape, tuple(sources))

    def __str__(self) -> str:
        parts = (
            str(start) if axis is None else f"{start}+{step}*i{axis}".removeprefix("0+1*")
            for axis, start, step in self.sources
        )
        return f"view{shape_text(parts)}"


@dataclass(frozen=True)
class Reshape(Primitive):
    shape: Shape

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(inputs[0].dtype, self.shape)

    def evaluate(self, *inputs: Array) -> Array:
        return inputs[0].reshape(known(self.shape))

    def body(self, reader: Reader, index: Shape) -> Expression:
        before = reader.types[0].shape
        source: list[Size] = [0] * len(before)
        for old, new in self.groups(before):
            flat = dot((index[a] for a in new), row_major_strides(_pick(self.shape, new)))
            for axis, position in zip(old, unravel(flat, _pick(before, old)), strict=True):
                source[axis] = position
        return reader.read(0, tuple(source))

    def groups(self, before: Shape) -> list[tuple[list[int], list[int]]]:
        """The shortest runs of old and new axes that hold the same elements, without the 1s."""
        old = [axis for axis, size in enumerate(before) if size != 1]
        new = [axis for axis, size in enumerate(self.shape) if size != 1]
        groups = []
        while old and new:
            i = j = 1
            while (a := product(_pick(before, old[:i]))) != (
                b := product(_pick(self.shape, new[:j]))
            ):
                if i == len(old) and j == len(new):
                    break
                if j == len(new) or (i < len(old) and exact_quotient(a, b) is None):
                    i += 1
                else:
                    j += 1
            groups.append((old[:i], new[:j]))
            old, new = old[i:], new[j:]
        if old or new:  # sizes that only a guard shows to be 1
            groups.append((old, new))
        return groups

    def strides(self, before: Shape, of_input: Shape) -> Shape | None:
        """Strides that give this view of a stored input, if there are any."""
        strides: list[Size] = [0] * len(self.shape)
        for old, new in self.groups(before):
            inner = of_input[old[-1]] if old else 0
            dense = row_major_strides(_pick(before, old))
            if any(of_input[axis] != inner * step for axis, step in zip(old, dense, strict=True)):
                return None
            for axis, step in zip(new, row_major_strides(_pick(self.shape, new)), strict=True):
                strides[axis] = inner * step
        return tuple(strides)

    def __str__(self) -> str:
        return "reshape"


def _pick(shape: Shape, axes: list[int]) -> Shape:
    return tuple(shape[axis] for axis in axes)
