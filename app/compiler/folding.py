"""Computes at compile time what does not depend on a request's data: constants, and sizes."""

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from app.compiler.dtypes import BOOL, INT32, INT64, Array, DType, highest, lowest
from app.compiler.graph import Node
from app.compiler.guards import Condition, SizeContext, at_least, equal
from app.compiler.primitives.base import Primitive, TensorType
from app.compiler.primitives.indexing import Concat, Gather
from app.compiler.primitives.maps import Map
from app.compiler.primitives.reductions import Reduce
from app.compiler.primitives.sources import Constant, Input, Sizes
from app.compiler.primitives.views import Reshape, View
from app.compiler.sizes import Polynomial, Size, maximum, minimum, product, static, total
from app.compiler.slices import LARGEST_SIZE_TENSOR

LARGEST_NEW_CONSTANT = 1 << 16
"""Elements. A result that is larger than this and than its inputs is computed at load instead."""

_BUDGET_BYTES = 256 << 20
_BUDGET_PER_BYTE = 32
"""Dequantising a weight of one byte takes four steps of four bytes each."""

SIZE_TYPES = (INT64, INT32, BOOL)


class UndecidedError(Exception):
    """The result is not a size, or not the same size for every request."""


def constant_of(node: Node) -> Array | None:
    """The node's value if it is a constant, or a view of one that is not far larger."""
    if isinstance(node.primitive, Constant):
        return node.primitive.array
    if isinstance(node.primitive, View) and isinstance(node.inputs[0].primitive, Constant):
        array, shape = node.inputs[0].primitive.array, static(node.primitive.shape)
        if shape is None or static(source.start for source in node.primitive.sources) is None:
            return None
        if math.prod(shape) <= max(array.size, LARGEST_NEW_CONSTANT):
            return node.primitive.evaluate(array)
    return None


def scalar_of(node: Node) -> float | None:
    """The value of a constant with one element."""
    if isinstance(node.primitive, Constant) and node.primitive.array.size == 1:
        return node.primitive.array.item()  # type: ignore[no-any-return]
    return None


class ConstantFolder:
    """Folds within a budget that grows with the model's own constants."""

    def __init__(self, most_bytes: int | None = None) -> None:
        """With `most_bytes`, the budget is that, whatever the model."""
        self._budget = _BUDGET_BYTES if most_bytes is None else most_bytes
        self._per_byte = _BUDGET_PER_BYTE if most_bytes is None else 0

    def credit(self, array: Array) -> None:
        """Count a constant that was not folded from others."""
        self._budget += self._per_byte * _stored(array) * array.itemsize

    def fold(
        self, primitive: Primitive, inputs: Sequence[Node], result: TensorType
    ) -> Array | None:
        shape = static(result.shape)
        if shape is None or isinstance(primitive, Input | Constant):
            return None
        arrays = [array for node in inputs if (array := constant_of(node)) is not None]
        if len(arrays) < len(inputs):
            return None
        count, is_view = math.prod(shape), isinstance(primitive, View)
        stored = sum(_stored(array) for array in dict(zip(inputs, arrays, strict=True)).values())
        largest = LARGEST_SIZE_TENSOR if is_view else LARGEST_NEW_CONSTANT
        if max(count, *(array.size for array in arrays), 0) > max(stored, largest):
            return None
        cost = 0 if is_view or count <= LARGEST_SIZE_TENSOR else count * result.dtype.itemsize
        if cost > self._budget:
            return None
        try:
            folded = primitive.evaluate(*arrays)
        except (TypeError, IndexError, ZeroDivisionError):
            return None  # an attribute is symbolic, or the run must report the error
        self._budget -= cost
        return folded


def _stored(array: Array) -> int:
    """How many elements it has, without those that only repeat others."""
    return math.prod(n for n, step in zip(array.shape, array.strides, strict=True) if step)


def holds_sizes(tensor: TensorType) -> bool:
    shape = static(tensor.shape)
    small = shape is not None and math.prod(shape) <= LARGEST_SIZE_TENSOR
    return small and tensor.dtype in SIZE_TYPES


def size_array(values: Sequence[Size], shape: tuple[int, ...]) -> Array:
    array = np.empty(len(values), object)
    array[:] = values
    return array.reshape(shape)


def sizes_of(node: Node) -> Array | None:
    """The node's value as an array of `Size` objects, if that is known."""
    if isinstance(node.primitive, Sizes):
        return size_array(node.primitive.values, node.primitive.shape)
    if holds_sizes(node.type) and (array := constant_of(node)) is not None:
        return array.astype(np.int64).astype(object)
    return None


class SizeFolder:
    """Applies primitives to arrays of sizes. Unless it `may_guard`, it only uses proofs."""

    def __init__(self, sizes: SizeContext, may_guard: bool) -> None:
        self._sizes, self._may_guard = sizes, may_guard

    def fold(self, primitive: Primitive, inputs: Sequence[Array], result: TensorType) -> Array:
        """Raises UndecidedError if the result cannot be told."""
        if not holds_sizes(result):
            raise UndecidedError
        try:
            values = np.asarray(self._apply(primitive, inputs), object)
        except (TypeError, IndexError) as error:
            raise UndecidedError from error
        low, high = lowest(result.dtype), highest(result.dtype)
        if any(isinstance(value, int) and not low <= value <= high for value in values.flat):
            raise UndecidedError  # it wraps around
        return values

    def _apply(self, primitive: Primitive, inputs: Sequence[Array]) -> object:
        match primitive:
            case View() | Reshape() | Concat():
                return primitive.evaluate(*inputs)
            case Gather():
                return primitive.evaluate(inputs[0], *(x.astype(np.int64) for x in inputs[1:]))
            case Map(operation, dtype):
                return np.frompyfunc(self._scalar(operation, dtype), len(inputs), 1)(*inputs)
            case Reduce(axes, "add" | "mul" as operation) if len(axes) == inputs[0].ndim:
                combined = (total if operation == "add" else product)(inputs[0].ravel())
                return size_array([combined], (1,) * len(axes))
        raise UndecidedError

    def _scalar(self, operation: str, dtype: DType) -> Callable[..., Size]:
        table: dict[str, Callable[..., Size]] = {
            "add": operator.add,
            "sub": operator.sub,
            "mul": operator.mul,
            "neg": operator.neg,
            "min": minimum,
            "max": maximum,
            "abs": lambda a: maximum(a, -a),
            "div": self._divide,
            "fmod": lambda a, b: a - b * self._divide(a, b),
            "eq": lambda a, b: self._ask(equal(a, b)),
            "ne": lambda a, b: 1 - self._ask(equal(a, b)),
            "lt": lambda a, b: 1 - self._ask(at_least(a, b)),
            "le": lambda a, b: self._ask(at_least(b, a)),
            "where": lambda condition, a, b: b if self._ask(equal(condition, 0)) else a,
            "cast": lambda a: 1 - self._ask(equal(a, 0)) if dtype == BOOL else a,
        }
        if dtype == BOOL:
            table |= {"not": lambda a: 1 - a, "and": minimum, "or": maximum, "xor": table["ne"]}
        if operation not in table:
            raise UndecidedError
        return table[operation]

    def _ask(self, condition: Condition, usual: bool | None = None) -> int:
        answer = self._sizes.decide(condition)
        if answer is None and not self._may_guard:
            raise UndecidedError
        return int(self._sizes.guard(condition, usual))

    def _divide(self, dividend: Size, divisor: Size) -> Size:
        """Division toward zero."""
        if self._ask(equal(divisor, 0), usual=False):
            raise UndecidedError
        sign = 1 if self._ask(at_least(dividend, 0), usual=True) else -1
        other = 1 if self._ask(at_least(divisor, 0), usual=True) else -1
        return (dividend * sign) // (divisor * other) * (sign * other)


def is_symbolic(array: Array) -> bool:
    return any(isinstance(value, Polynomial) for value in array.flat)
