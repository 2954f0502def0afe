"""Index tensors that only count, such as `arange(n)[:, None]`. A gather by those is a view.

That saves the gather, and shows the batching proof that each request reads only its own rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from app.compiler.builder import Builder
from app.compiler.dtypes import INT64, Array
from app.compiler.folding import LARGEST_NEW_CONSTANT, constant_of, sizes_of
from app.compiler.graph import Node
from app.compiler.guards import at_least
from app.compiler.primitives.indexing import Addressing, Concat
from app.compiler.primitives.maps import Map
from app.compiler.primitives.sources import Iota
from app.compiler.primitives.views import Source, View
from app.compiler.sizes import Shape, Size, dot, exact_quotient

_DEEPEST_CHAIN = 8


@dataclass(frozen=True)
class _Progression:
    """The element at `index` is `start + dot(steps, index)`."""

    start: Size
    steps: Shape

    def widened(self, rank: int) -> "_Progression":
        return _Progression(self.start, (0,) * (rank - len(self.steps)) + self.steps)

    def times(self, factor: Size) -> "_Progression":
        return _Progression(self.start * factor, tuple(step * factor for step in self.steps))


def gather_as_view(
    b: Builder, data: Node, addressing: Addressing, indices: Sequence[Node]
) -> Node | None:
    """None unless every index counts, and stays between 0 and the end of its axis."""
    shape, given = addressing.shape, iter(indices)
    axes: list[tuple[Size, Source]] = []
    for size, follows in zip(data.shape, addressing.follows, strict=True):
        if follows is not None:
            axes.append((size, Source(follows)))
        elif (index := _progression(next(given), _DEEPEST_CHAIN)) and (
            parts := _as_axes(index.widened(len(shape)), size)
        ):
            axes += parts
        else:
            return None
    for size, (axis, start, step) in axes:
        last = start if axis is None else start + step * (shape[axis] - 1)
        low, high = (start, last) if step > 0 else (last, start)
        limits = at_least(low, 0), at_least(size - 1, high)
        if not all(b.sizes.guard(limit, usual=True) for limit in limits):
            return None
    sizes, sources = zip(*axes, strict=True)
    return b.view(b.reshape(data, sizes), shape, sources)


def counts_within(b: Builder, indices: Node, limit: Size) -> bool:
    """Whether `indices` only counts, and is guarded to stay in `range(limit)`."""
    addressing = Addressing(indices.shape, (None,))
    return gather_as_view(b, b.iota(limit), addressing, [indices]) is not None


def _as_axes(index: _Progression, size: Size) -> list[tuple[Size, Source]] | None:
    """How an axis is read: as it is, or split in two for an index like `row * width + column`."""
    match [(axis, step) for axis, step in enumerate(index.steps) if step != 0]:
        case []:
            return [(size, Source(None, index.start))]
        case [(axis, int(step))]:
            return [(size, Source(axis, index.start, step))]
        case [(row, width), (column, 1)] if (rows := exact_quotient(size, width)) is not None:
            if not isinstance(width, int) or width > 0:
                return [(rows, Source(row)), (width, Source(column, index.start))]
    return None


def _progression(node: Node, depth: int) -> _Progression | None:
    if node.dtype != INT64 or not depth:
        return None
    if (array := constant_of(node)) is not None:
        return _of_array(array) if array.size <= LARGEST_NEW_CONSTANT else None
    if (sizes := sizes_of(node)) is not None:
        return _Progression(sizes.item(), (0,) * node.rank) if sizes.size == 1 else None
    match node.primitive:
        case Iota():
            return _Progression(0, (int(node.shape != (1,)),))
        case View() as view:
            inner, view = _past_concat(node.inputs[0], view)
            if found := _progression(inner, depth - 1):
                start = found.start + dot(found.steps, (source.start for source in view.sources))
                return _Progression(start, view.strides(found.steps))
        case Map("add" | "sub" | "mul" as operation):
            left, right = (_progression(x, depth - 1) for x in node.inputs)
            if left and right:
                return _combined(operation, left.widened(node.rank), right.widened(node.rank))
    return None


def _of_array(array: Array) -> _Progression | None:
    start = int(array.flat[0])
    steps = tuple(
        int(array.take(min(1, size - 1), axis).flat[0]) - start
        for axis, size in enumerate(array.shape)
    )
    if max(map(abs, (start, *steps))) >= 2**31:
        return None
    counted = start + np.tensordot(np.array(steps, np.int64), np.indices(array.shape), 1)
    return _Progression(start, steps) if (array == counted).all() else None


def _past_concat(x: Node, view: View) -> tuple[Node, View]:
    """The one part that the view reads, if x stacks parts of size 1."""
    if isinstance(x.primitive, Concat):
        along = x.primitive.axis
        axis, start, _ = view.sources[along]
        if axis is None and isinstance(start, int) and x.shape[along] == len(x.inputs):
            sources = (*view.sources[:along], Source(None), *view.sources[along + 1 :])
            return x.inputs[start], View(view.shape, sources)
    return x, view


def _combined(operation: str, left: _Progression, right: _Progression) -> _Progression | None:
    if operation == "mul":
        for factor, other in ((left, right), (right, left)):
            if all(step == 0 for step in factor.steps):
                return other.times(factor.start)
        return None
    right = right.times(-1 if operation == "sub" else 1)
    steps = tuple(a + c for a, c in zip(left.steps, right.steps, strict=True))
    return _Progression(left.start + right.start, steps)
