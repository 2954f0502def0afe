"""Recognises attention: a matrix product, element-wise steps, a softmax and another product."""

from app.compiler.builder import Builder
from app.compiler.dtypes import FLOAT32
from app.compiler.expressions import Apply, Expression, Placeholder, apply, literal
from app.compiler.folding import scalar_of
from app.compiler.graph import Node
from app.compiler.passes.matching import operation_of, with_scalar
from app.compiler.primitives.maps import Map
from app.compiler.primitives.products import Attention, MatMul
from app.compiler.primitives.reductions import Softmax
from app.compiler.primitives.views import Reshape, Source, View
from app.compiler.scalars import can_fail
from app.compiler.sizes import Shape

_MOST_SCORE_STEPS = 8


def attention(b: Builder, node: Node) -> Node | None:
    if not isinstance(node.primitive, MatMul) or node.dtype != FLOAT32:
        return None
    weights, values = node.inputs
    softmax = _before_nan_removal(weights) or weights
    if softmax.primitive != Softmax((softmax.rank - 1,)) or not weights.has_one_user:
        return None
    if softmax.shape[:-1] != node.shape[:-1]:
        return None
    path = _path_to_product(softmax.inputs[0], _MOST_SCORE_STEPS)
    if path is None:
        return None
    product, *steps = path
    (queries, first), (keys, second) = (_unscaled(b, given) for given in product.inputs)
    inputs = [queries, keys, values]
    score: Expression = Placeholder(FLOAT32, (), (), 0)
    if first * second != 1:
        score = apply("mul", score, first * second)
    for previous, step in zip(path, steps, strict=False):
        assert isinstance(step.primitive, Map)
        arguments = tuple(score if x is previous else _other(x, inputs) for x in step.inputs)
        score = Apply(step.dtype, arguments, (), step.primitive.operation)
    return b.add(Attention(score, zero_nan=softmax is not weights), *inputs)


def grouped_attention(b: Builder, node: Node) -> Node | None:
    """Heads that share their keys and values read them in place, not from repeated copies."""
    if not isinstance(node.primitive, Attention) or node.rank != 4:
        return None
    queries, keys, values, *others = node.inputs
    keys_found, values_found = _unrepeated(b, keys), _unrepeated(b, values)
    if not (keys_found and values_found) or queries.shape[1:2] != node.shape[1:2]:
        return None
    if (heads := keys_found.shape[1:3]) != values_found.shape[1:3] or queries.rank != 4:
        return None
    shared = [b.slice(x, 2, 0, 1) for x in (keys_found, values_found)]

    def split(x: Node) -> Node:
        batch, count, *rest = _of_rank_four(x)
        x = b.reshape(x, (batch, *((1, 1) if count == 1 else heads), *rest))
        # The single queries of a group's heads are one block of queries.
        return b.move_axis(x, 2, 3) if node.shape[2] == 1 else x

    inputs = [split(queries), *shared, *map(split, others)]
    return b.reshape(b.add(node.primitive, *inputs), node.shape)


def _unrepeated(b: Builder, node: Node) -> Node | None:
    """The node as [batch, group, head, ...], if it is made by repeating each group's one head."""
    if node.rank != 4 or not isinstance(node.primitive, View | Reshape):
        return None
    merged, turned = node, isinstance(node.primitive, View)
    if turned:
        (merged,) = node.inputs
        sources = tuple(map(Source, (0, 1, 3, 2)))[-merged.rank :]  # a batch of 1 may be left out
        if node.primitive != View.of(node.shape, sources):
            return None
    if not isinstance(merged.primitive, Reshape):
        return None
    (x,) = merged.inputs
    if x.rank != 5 or not isinstance(x.primitive, View):
        return None
    batch, groups, heads, *matrix = x.shape
    whole = (batch, groups * heads, *matrix)
    if any(source.axis == 2 for source in x.primitive.sources) or _of_rank_four(merged) != whole:
        return None
    if not turned:
        return x
    return b.move_axis(x, -1, -2) if node.shape == (*whole[:2], *matrix[::-1]) else None


def _of_rank_four(x: Node) -> Shape:
    return (1,) * (4 - x.rank) + x.shape


def _before_nan_removal(node: Node) -> Node | None:
    """x, if the node is `where(x != x, 0, x)`: how exporters zero a row that is all masked."""
    if operation_of(node) == "where":
        test, zero, x = node.inputs
        if operation_of(test) == "ne" and test.inputs == (x, x) and scalar_of(zero) == 0:
            alone = len(x.users) == 2 and test.has_one_user and not x.is_output
            return x if alone and x.shape == node.shape else None
    return None


def _path_to_product(node: Node, depth: int) -> list[Node] | None:
    """The product, then each element-wise step up to `node`. Nothing else may use them."""
    if not node.has_one_user:
        return None
    if isinstance(node.primitive, MatMul):
        return [node] if node.dtype == FLOAT32 else None
    if (
        not depth
        or not isinstance(node.primitive, Map)
        or can_fail(node.primitive.operation, node.dtype)
    ):
        return None
    for given in node.inputs:
        if given.shape == node.shape and (path := _path_to_product(given, depth - 1)):
            return [*path, node]
    return None


def _unscaled(b: Builder, node: Node) -> tuple[Node, float]:
    """The operand without its constant factor, which is cheaper to apply to the scores."""
    if isinstance(node.primitive, View):
        inner, factor = _unscaled(b, node.inputs[0])
        view = node.primitive
        return (node, 1.0) if factor == 1 else (b.view(inner, view.shape, view.sources), factor)
    found = with_scalar(node, "mul")
    # A factor far from 1 may be there to keep the product in range.
    return found if found and 1e-3 < abs(found[1]) < 1e3 else (node, 1.0)


def _other(node: Node, inputs: list[Node]) -> Expression:
    if (value := scalar_of(node)) is not None:
        return literal(value, node.dtype)
    inputs.append(node)
    return Placeholder(node.dtype, (), (), len(inputs) - 1)
