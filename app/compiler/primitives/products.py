"""Matrix products, and attention, which is two of them around a softmax."""

from dataclasses import dataclass

import numpy as np

from app.compiler.dtypes import Array
from app.compiler.expressions import (
    Expression,
    Loop,
    Placeholder,
    apply,
    reduce,
    rewrite,
)
from app.compiler.primitives.base import (
    Primitive,
    Reader,
    TensorType,
    broadcast_index,
    broadcast_shape,
)
from app.compiler.primitives.reductions import Softmax
from app.compiler.primitives.templates import evaluate_template
from app.compiler.sizes import Shape


def _read_matrix(reader: Reader, position: int, index: Shape) -> Expression:
    return reader.read(position, broadcast_index(index, reader.types[position].shape))


def _inner_product(reader: Reader, index: Shape) -> Expression:
    *batch, row, column = index
    inner = reader.loop(reader.types[0].shape[-1])
    left = _read_matrix(reader, 0, (*batch, row, inner.index))
    right = _read_matrix(reader, 1, (*batch, inner.index, column))
    return reduce("add", (inner,), apply("mul", left, right))


@dataclass(frozen=True)
class MatMul(Primitive):
    """Both inputs have at least two axes; the leading ones broadcast."""

    rereads_inputs = True

    def infer(self, *inputs: TensorType) -> TensorType:
        left, right = inputs
        batch = broadcast_shape(left.shape[:-2], right.shape[:-2])
        return TensorType(left.dtype, (*batch, left.shape[-2], right.shape[-1]))

    def evaluate(self, *inputs: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(inputs[0] @ inputs[1])

    def body(self, reader: Reader, index: Shape) -> Expression:
        return _inner_product(reader, index)

    def __str__(self) -> str:
        return "matmul"


@dataclass(frozen=True)
class Attention(Primitive):
    """`softmax(score(queries @ keys, *others)) @ values`.

    Inputs: queries, keys (already transposed), values, then the others. In `score`, placeholder 0
    is the product and placeholder n is input n. With `zero_nan`, a weight that is NaN counts as 0.
    """

    score: Expression
    zero_nan: bool
    rereads_inputs = True

    @property
    def details(self) -> str:
        return f"Attention(zero_nan={self.zero_nan})"

    def infer(self, *inputs: TensorType) -> TensorType:
        return MatMul().infer(MatMul().infer(*inputs[:2]), inputs[2])

    def evaluate(self, *inputs: Array) -> Array:
        scores = evaluate_template(self.score, [MatMul().evaluate(*inputs[:2]), *inputs[1:]])
        weights = Softmax((-1,)).evaluate(scores)
        if self.zero_nan:
            weights = np.where(np.isnan(weights), np.zeros((), weights.dtype), weights)
        return MatMul().evaluate(weights, inputs[2])

    def score_at(self, reader: Reader, index: Shape, product: Expression) -> Expression:
        """The score of one (batch..., query, key) position."""

        def supply(step: Expression) -> Expression:
            if not isinstance(step, Placeholder):
                return step
            return _read_matrix(reader, step.number, index) if step.number else product

        return rewrite(self.score, supply)

    def body(self, reader: Reader, index: Shape) -> Expression:
        *batch, row, column = index
        first, second, third = (reader.loop(reader.types[1].shape[-1]) for _ in range(3))

        def score(key: Loop) -> Expression:
            at = (*batch, row, key.index)
            return self.score_at(reader, at, _inner_product(reader, at))

        peak = reduce("max", (first,), score(first))
        norm = reduce("add", (second,), apply("exp", apply("sub", score(second), peak)))
        weight = apply("div", apply("exp", apply("sub", score(third), peak)), norm)
        if self.zero_nan:
            weight = apply("where", apply("ne", weight, weight), 0.0, weight)
        value = _read_matrix(reader, 2, (*batch, third.index, column))
        return reduce("add", (third,), apply("mul", weight, value))

    def __str__(self) -> str:
        return "attention"
