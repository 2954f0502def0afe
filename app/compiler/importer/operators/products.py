"""Matrix products."""

from collections import Counter

from app.compiler.builder import Builder
from app.compiler.dtypes import is_float
from app.compiler.folding import scalar_of
from app.compiler.graph import Node
from app.compiler.guards import equal
from app.compiler.importer.registry import Call, operator
from app.compiler.primitives.maps import Map
from app.compiler.primitives.reductions import Softmax
from app.compiler.primitives.views import Source
from app.compiler.sizes import Size, product


def matrix_product(b: Builder, left: Node, right: Node) -> Node:
    """As `numpy.matmul`: a vector counts as a matrix of one row or column."""
    if not left.rank or not right.rank:
        raise ValueError("a scalar is not a matrix")
    y = b.matmul(
        b.reshape(left, (1, *left.shape)) if left.rank == 1 else left,
        b.reshape(right, (*right.shape, 1)) if right.rank == 1 else right,
    )
    added = zip((y.rank - 2, y.rank - 1), (left, right), strict=True)
    return b.squeeze(y, [axis for axis, given in added if given.rank == 1])


@operator("MatMul")
def matmul(b: Builder, call: Call) -> Node:
    left, right = call.inputs
    if right.rank > 1 and (masked := _masked_rows(left)):
        # Zeroing the product's rows instead leaves the softmax between its two products.
        hidden, weights = masked
        return b.map("where", hidden, 0, matrix_product(b, weights, right))
    return matrix_product(b, left, right)


def _masked_rows(x: Node) -> tuple[Node, Node] | None:
    """The condition and the softmax, if x is a softmax with whole rows set to 0."""
    if x.primitive == Map("where", x.dtype) and x.rank > 1:
        hidden, zero, weights = x.inputs
        fits = hidden.shape[-1:] == (1,) and weights.shape == x.shape
        if fits and scalar_of(zero) == 0 and isinstance(weights.primitive, Softmax):
            return hidden, weights
    return None


def transposed_product(b: Builder, call: Call) -> Node:
    left, right = (
        b.move_axis(x, -1, -2) if call.get(flag) and x.rank > 1 else x
        for x, flag in zip(call.inputs, ("transA", "transB"), strict=False)
    )
    return matrix_product(b, left, right)


@operator("Gemm", since=7)
def gemm(b: Builder, call: Call) -> Node:
    def scaled(x: Node, factor: float) -> Node:
        if not is_float(x.dtype) and factor != int(factor):
            raise ValueError("an integer product has a fractional factor")
        return x if factor == 1 else b.map("mul", x, factor)

    if call[1].rank != 2 or (call[0].rank != 2 and call.opset < 29):
        raise b.sizes.error(f"the inputs have {call[0].rank} and {call[1].rank} axes, not 2")
    y, bias = scaled(transposed_product(b, call), call.get("alpha")), call.optional(2)
    if bias is None or call.get("beta") == 0:
        return y
    return b.map("add", y, scaled(bias, call.get("beta")))


@operator("Einsum")
def einsum(b: Builder, call: Call) -> Node:
    """Contracts from left to right, each pair as one batched matrix product."""
    terms, result = _parse(call.get("equation"), [x.rank for x in call.inputs])
    sizes: dict[str, Size] = {}
    for x, labels in zip(call.inputs, terms, strict=True):
        for label, size in zip(labels, x.shape, strict=True):
            sizes[label] = b.broadcast_size(sizes.get(label, 1), size)

    def arranged(x: Node, labels: list[str], wanted: list[str]) -> Node:
        """With the axes of `wanted`. Other labels are summed; a repeated one is a diagonal."""
        order = wanted + [label for label in dict.fromkeys(labels) if label not in wanted]
        sources = [
            Source(order.index(label) if b.sizes.prove(equal(size, sizes[label])) else None)
            for label, size in zip(labels, x.shape, strict=True)
        ]
        extra = range(len(wanted), len(order))
        spread = b.view(x, tuple(sizes[label] for label in order), sources)
        return b.squeeze(b.reduce("add", spread, extra), extra)

    def matrices(x: Node, labels: list[str], batch: list[str], *sides: list[str]) -> Node:
        x = arranged(x, labels, batch + sides[0] + sides[1])
        merged = (product(sizes[label] for label in side) for side in sides)
        return b.reshape(x, (*x.shape[: len(batch)], *merged))

    x, labels = call[0], terms[0]
    for position, other in enumerate(terms[1:], 1):
        later = set(result).union(*terms[position + 1 :])
        both = [label for label in dict.fromkeys(labels) if label in other]
        batch, inner = [s for s in both if s in later], [s for s in both if s not in later]
        rows, columns = (
            [label for label in dict.fromkeys(side) if label in later and label not in both]
            for side in (labels, other)
        )
        x = b.matmul(
            matrices(x, labels, batch, rows, inner),
            matrices(call[position], other, batch, inner, columns),
        )
        labels = batch + rows + columns
        x = b.reshape(x, tuple(sizes[label] for label in labels))
    return arranged(x, labels, result)


def _parse(equation: str, ranks: list[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of each input and of the result. An ellipsis becomes numbered labels."""
    left, arrow, right = equation.replace(" ", "").replace("...", ".").partition("->")
    texts = left.split(",")
    hidden = [
        rank - len(text) + 1 if "." in text else 0 for text, rank in zip(texts, ranks, strict=True)
    ]

    def labels(text: str, count: int) -> list[str]:
        before, dots, after = text.partition(".")
        return [*before, *(f".{n}" for n in range(-count, 0) if dots), *after]

    terms = list(map(labels, texts, hidden))
    if len(set(right)) < len(right):
        raise ValueError("the result repeats a label")
    if not arrow:
        counts = Counter(left.replace(",", "").replace(".", ""))
        right = "." + "".join(sorted(label for label, count in counts.items() if count == 1))
    return terms, labels(right, max(hidden))
