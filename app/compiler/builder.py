"""Builds graph nodes. Constants fold, equal nodes merge and views compose as they are added."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from app.compiler.dtypes import BOOL, Array, DType
from app.compiler.folding import (
    ConstantFolder,
    SizeFolder,
    UndecidedError,
    holds_sizes,
    is_symbolic,
    size_array,
    sizes_of,
)
from app.compiler.graph import Node
from app.compiler.guards import SizeContext, at_least, equal
from app.compiler.primitives.base import Primitive, TensorType, replaced
from app.compiler.primitives.indexing import Concat
from app.compiler.primitives.maps import Map
from app.compiler.primitives.products import MatMul
from app.compiler.primitives.reductions import Reduce
from app.compiler.primitives.sources import Constant, Input, Iota, Sizes
from app.compiler.primitives.views import Reshape, Source, View
from app.compiler.scalars import SCALARS, identity
from app.compiler.sizes import Shape, Size, product, static

_MOST_ELEMENTS = 2**48


class UnsupportedError(Exception):
    """The primitives cannot express this node, so it goes to the host engine."""


class Builder:
    """Every size in a node's shape is either a literal 0 or at least 1 for all requests.

    So an empty tensor is known at compile time, and no kernel ever sees one.
    """

    def __init__(self, sizes: SizeContext, max_fold_bytes: int | None = None) -> None:
        self.sizes = sizes
        self.origins: frozenset[int] = frozenset()
        """Given to each new node."""
        self.folded = self.merged = 0
        self._folder = ConstantFolder(max_fold_bytes)
        self._existing: dict[object, Node] = {}

    def add(self, primitive: Primitive, *inputs: Node) -> Node:
        inferred = primitive.infer(*(given.type for given in inputs))
        result = TensorType(inferred.dtype, tuple(map(self.sizes.simplify, inferred.shape)))
        if math.prod(size for size in result.shape if isinstance(size, int)) > _MOST_ELEMENTS:
            raise self.sizes.error(f"no memory can hold its result, {result}")
        if 0 in result.shape and not isinstance(primitive, Input | Constant):
            primitive, inputs = View(result.shape, ()), (self.scalar(0, result.dtype),)
        elif folded := self._fold(primitive, inputs, result):
            self.folded += 1
            return folded
        key: object = (primitive, inputs)
        if isinstance(primitive, Constant):
            if not holds_few(primitive.array):  # unlisted, so that it is freed once it is unused
                return Node(primitive, (), result, frozenset())
            key = (result, primitive.array.tobytes())
        node = self._existing.get(key)
        if node is not None and not node.is_dead and node.inputs == inputs:
            self.merged += 1
            if inputs:
                node.origins |= self.origins
            return node
        origins = frozenset() if isinstance(primitive, Constant) else self.origins
        node = self._existing[key] = Node(primitive, inputs, result, origins)
        for given in inputs:
            given.users[node] = None
        return node

    def _fold(
        self, primitive: Primitive, inputs: tuple[Node, ...], result: TensorType
    ) -> Node | None:
        if (array := self._folder.fold(primitive, inputs, result)) is not None:
            return self.add(Constant(array))
        if inputs and holds_sizes(result):
            arrays = [array for given in inputs if (array := sizes_of(given)) is not None]
            if len(arrays) == len(inputs):
                with suppress(UndecidedError):
                    folder = SizeFolder(self.sizes, may_guard=False)
                    return self.size_tensor(folder.fold(primitive, arrays, result), result.dtype)
        return None

    # Sources

    def constant(self, array: Array) -> Node:
        self._folder.credit(array)
        return self.add(Constant(array))

    def scalar(self, value: float, dtype: DType) -> Node:
        with np.errstate(all="ignore"):
            return self.constant(np.array(value).astype(dtype))

    def size_tensor(self, values: Array, dtype: DType) -> Node:
        """A tensor from an array of `Size` objects."""
        values = size_array([self.sizes.simplify(value) for value in values.flat], values.shape)
        if is_symbolic(values):
            return self.add(Sizes(tuple(values.flat), values.shape, dtype))
        return self.constant(values.astype(np.int64).astype(dtype))

    def size(self, value: Size, dtype: DType) -> Node:
        """A scalar that holds a size."""
        return self.cast(self.size_tensor(size_array([value], ()), np.dtype(np.int64)), dtype)

    def full(self, shape: Shape, value: float, dtype: DType) -> Node:
        return self.expand(self.scalar(value, dtype), shape)

    def iota(self, extent: Size, axis: int = 0, rank: int = 1) -> Node:
        """0, 1, 2... along one axis of a tensor whose other sizes are 1."""
        return self.reshape(self.add(Iota(extent)), replaced((1,) * rank, {axis: extent}))

    def extent(self, size: Size) -> Size:
        """A computed size that is fit for a shape: 0 if it is not positive."""
        size = self.sizes.simplify(size)
        return size if self.sizes.guard(at_least(size, 1), usual=True) else 0

    # Element-wise operations and reductions

    def map(self, operation: str, *operands: Node | float) -> Node:
        """Operands broadcast. Plain numbers take the type of the last node."""
        dtype = [operand for operand in operands if isinstance(operand, Node)][-1].dtype
        nodes = [x if isinstance(x, Node) else self.scalar(x, dtype) for x in operands]
        if any(node.dtype != dtype for node in nodes[operation == "where" :]):
            raise UnsupportedError("its inputs have different types")
        result = BOOL if SCALARS[operation].predicate else dtype
        return self.add(Map(operation, result), *self.align(nodes))

    def cast(self, x: Node, dtype: DType) -> Node:
        return x if x.dtype == dtype else self.add(Map("cast", dtype), x)

    def align(self, nodes: Sequence[Node], skip: int = 0) -> list[Node]:
        """The nodes, with a literal 1 wherever they broadcast. The last `skip` axes are exempt."""
        shapes = [list(node.shape) for node in nodes]
        for axis in range(-1 - skip, -1 - max(map(len, shapes)), -1):
            present = [shape for shape in shapes if len(shape) >= -axis]
            common: Size = 1
            for shape in present:
                common = self.broadcast_size(common, shape[axis])
            for shape in present:
                if not self.sizes.prove(equal(shape[axis], common)) or common == 1:
                    shape[axis] = 1
        return [self.reshape(node, tuple(s)) for node, s in zip(nodes, shapes, strict=True)]

    def broadcast_size(self, left: Size, right: Size) -> Size:
        left, right = self.sizes.simplify(left), self.sizes.simplify(right)
        if left in (1, right) or right == 1:
            return right if left == 1 else left
        same = equal(left, right)
        self.sizes.require(
            "sizes {} and {} do not broadcast", same, equal(left, 1), equal(right, 1)
        )
        if self.sizes.guard(same, usual=True):
            return self.sizes.simplify(right if isinstance(right, int) else left)
        if self.sizes.guard(equal(left, 1), usual=True):
            return right
        self.sizes.guard(equal(right, 1), usual=True)
        return left

    def reduce(self, operation: str, x: Node, axes: Sequence[int]) -> Node:
        """The reduced axes stay, with size 1."""
        if any(x.shape[axis] == 0 for axis in axes):
            shape = replaced(x.shape, dict.fromkeys(axes, 1))
            return self.full(shape, identity(operation, x.dtype), x.dtype)
        if operation in ("min", "max") and isinstance(x.primitive, View):
            for axis in set(axes) - {source.axis for source in x.primitive.sources}:
                x = self.slice(x, axis, 0, 1)  # it only repeats its elements along this axis
        real = tuple(sorted({axis for axis in axes if x.shape[axis] != 1}))
        return self.add(Reduce(real, operation), x) if real else x

    def mean(self, x: Node, axes: Sequence[int]) -> Node:
        count = self.size(product(x.shape[axis] for axis in axes), x.dtype)
        return self.map("div", self.reduce("add", x, axes), count)

    def matmul(self, left: Node, right: Node) -> Node:
        if left.dtype != right.dtype:
            raise UnsupportedError("its inputs have different types")
        self.sizes.require(
            "the inner sizes {} and {} differ", equal(left.shape[-1], right.shape[-2])
        )
        left, right = self.align([left, right], skip=2)
        if left.shape[-1] == 0:
            return self.full(MatMul().infer(left.type, right.type).shape, 0, left.dtype)
        return self.add(MatMul(), left, right)

    # Views

    def view(self, x: Node, shape: Shape, sources: Sequence[Source]) -> Node:
        view = View.of(tuple(map(self.sizes.simplify, shape)), tuple(sources))
        if isinstance(x.primitive, View) and 0 not in x.shape:
            view, x = view.after(x.primitive), x.inputs[0]
        if view == View.of(x.shape, tuple(map(Source, range(x.rank)))):
            return x
        return self.add(view, x)

    def transpose(self, x: Node, order: Sequence[int]) -> Node:
        sources = [Source(order.index(axis)) for axis in range(x.rank)]
        return self.view(x, tuple(x.shape[axis] for axis in order), sources)

    def move_axis(self, x: Node, old: int, new: int) -> Node:
        order = [axis for axis in range(x.rank) if axis != old % x.rank]
        order.insert(new % x.rank, old % x.rank)
        return self.transpose(x, order)

    def slice(self, x: Node, axis: int, start: Size, length: Size, step: int = 1) -> Node:
        sources = [Source(a, start, step) if a == axis else Source(a) for a in range(x.rank)]
        return self.view(x, replaced(x.shape, {axis: length}), sources)

    def expand(self, x: Node, shape: Shape) -> Node:
        """Broadcast to a shape that `x` is known to fit."""
        added = len(shape) - x.rank
        sources = [Source(None if n == 1 else axis) for axis, n in enumerate(x.shape, added)]
        return self.view(x, shape, sources)

    def reshape(self, x: Node, shape: Shape) -> Node:
        """To a shape that is known to hold as many elements."""
        if shape == x.shape:
            return x
        shape = tuple(map(self.sizes.simplify, shape))
        if isinstance(x.primitive, Reshape):
            x = x.inputs[0]
        before = tuple(map(self.sizes.simplify, x.shape))
        if [n for n in before if n != 1] != [n for n in shape if n != 1]:
            return self.add(Reshape(shape), x)
        kept = (axis for axis, size in enumerate(shape) if size != 1)
        return self.view(x, shape, [Source(None if n == 1 else next(kept)) for n in before])

    def squeeze(self, x: Node, axes: Sequence[int]) -> Node:
        """Drop axes that are known to have size 1."""
        kept = [axis for axis in range(x.rank) if axis not in axes]
        sources = [Source(None if a in axes else kept.index(a)) for a in range(x.rank)]
        return self.view(x, tuple(x.shape[axis] for axis in kept), sources)

    def only_element(self, x: Node) -> Node:
        """As a scalar."""
        self.sizes.require("{} values are given for a scalar", equal(product(x.shape), 1))
        return self.squeeze(x, range(x.rank))

    def concat(self, parts: Sequence[Node], axis: int) -> Node:
        first = parts[0]
        for part in parts[1:]:
            if part.dtype != first.dtype or part.rank != first.rank:
                raise UnsupportedError("its inputs have different types or ranks")
            for other in set(range(first.rank)) - {axis}:
                reason = f"the inputs have sizes {{}} and {{}} on axis {other}"
                self.sizes.require(reason, equal(first.shape[other], part.shape[other]))
        filled = [part for part in parts if part.shape[axis] != 0] or [first]
        return filled[0] if len(filled) == 1 else self.add(Concat(axis), *filled)


def holds_few(array: Array) -> bool:
    """Whether comparing the constant by content is cheap."""
    return array.size <= 16 and not array.dtype.hasobject


def static_shape(node: Node) -> tuple[int, ...]:
    shape = static(node.shape)
    if shape is None:
        raise UnsupportedError(f"an input of type {node.type} needs a fixed shape")
    return shape
