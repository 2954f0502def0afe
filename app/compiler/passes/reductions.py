"""Splits reductions over many axes into stages, so that all cores and lanes have work."""

from app.compiler.builder import Builder
from app.compiler.folding import constant_of
from app.compiler.graph import Node
from app.compiler.passes.matching import operands
from app.compiler.primitives.reductions import Normalize, Reduce
from app.compiler.primitives.views import Reshape
from app.compiler.sizes import exact_quotient, product

_LARGE = 16384
"""Elements, from which a second stage costs nothing in comparison."""
_FEW_RESULTS = 16


def split_reduction(b: Builder, node: Node) -> Node | None:
    """With few results there is nothing to share out: reduce the last axis first."""
    if not isinstance(reduce := node.primitive, Reduce):
        return None
    (x,) = node.inputs
    hint = b.sizes.hint
    if (
        len(reduce.axes) < 2
        or hint(product(node.shape)) > _FEW_RESULTS
        or hint(product(x.shape)) < _LARGE
    ):
        return None
    rows = b.reduce(reduce.operation, x, reduce.axes[-1:])
    return b.reduce(reduce.operation, rows, reduce.axes[:-1])


def _without_neutral_steps(node: Node) -> Node:
    """Exporters spell a group normalisation as an instance one with scale 1 and bias 0."""
    for operation, neutral in (("add", 0), ("mul", 1)):
        for x, other in operands(node, operation):
            values = constant_of(other)
            if values is not None and x.shape == node.shape and (values == neutral).all():
                node = x
                break
    return node


def split_normalization(b: Builder, node: Node) -> Node | None:
    """Group and instance normalisation of an image, in stages that suit any order of its axes."""
    wrapped = isinstance(node.primitive, Reshape) and node.inputs[0].has_one_user
    inner = _without_neutral_steps(node.inputs[0]) if wrapped else node
    if not isinstance(normalize := inner.primitive, Normalize) or node.rank < 4:
        return None
    (x,) = inner.inputs
    if wrapped:
        x = x.inputs[0] if isinstance(x.primitive, Reshape) else x
    elif any(isinstance(user.primitive, Reshape) for user in node.users):
        return None  # it may be a group normalisation: its user decides
    shape = inner.shape
    if (
        x.shape != node.shape
        or normalize.axes != tuple(range(2, len(shape)))
        or shape[0] != x.shape[0]
    ):
        return None
    batch, channels, *sides = x.shape
    each = exact_quotient(channels, shape[1])
    if each is None:
        return None

    def mean(values: Node) -> Node:
        """For each channel, that of its group."""
        sums = b.reduce("add", b.reduce("add", values, [x.rank - 1]), range(2, x.rank - 1))
        totals = b.reduce("add", b.reshape(sums, (batch, shape[1], each)), [2])
        means = b.map("div", totals, b.size(each * product(sides), x.dtype))
        return b.reshape(b.expand(means, (batch, shape[1], each)), sums.shape)

    center = mean(x) if normalize.centered else None
    # Two separate subtractions, so that neither kernel has to store the difference.
    negated = x if center is None else b.map("sub", center, x)
    variance = mean(b.map("mul", negated, negated))
    scale = b.map("div", 1, b.map("sqrt", b.map("add", variance, normalize.epsilon)))
    return b.map("mul", x if center is None else b.map("sub", x, center), scale)
