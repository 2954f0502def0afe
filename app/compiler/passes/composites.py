"""Recognises GELU, normalisation and softmax where an exporter has spelled them out."""

import math

from app.compiler.builder import Builder
from app.compiler.dtypes import FLOAT32, FLOAT64
from app.compiler.folding import scalar_of
from app.compiler.graph import Node
from app.compiler.passes.matching import operands, operation_of, with_scalar
from app.compiler.primitives.reductions import Normalize, Reduce, Softmax
from app.compiler.scalars import GELU_TANH_CUBIC, GELU_TANH_SCALE
from app.compiler.sizes import product

Terms = dict[tuple[int, int], float]
"""A polynomial in two tensors: the coefficient for each pair of powers."""

_DEEPEST_SPELLING = 7
_GELU: Terms = {(1, 0): 0.5, (1, 1): 0.5}
_GELU_ARGUMENTS: dict[str, tuple[str, Terms]] = {
    "erf": ("gelu", {(1, 0): 1 / math.sqrt(2)}),
    "tanh": ("gelu_tanh", {(1, 0): GELU_TANH_SCALE, (3, 0): GELU_TANH_SCALE * GELU_TANH_CUBIC}),
}


def gelu(b: Builder, node: Node) -> Node | None:
    """Compares polynomials, so the order and grouping of the factors do not matter."""
    if node.dtype != FLOAT32 or operation_of(node) not in ("mul", "div", "add"):
        return None
    near = _upstream(node, 3)
    for curve in (n for n in near if operation_of(n) in _GELU_ARGUMENTS):
        name, argument = _GELU_ARGUMENTS[operation_of(curve) or ""]
        for x in near:
            if (
                x.shape == node.shape
                and _close(_terms(node, x, curve, _DEEPEST_SPELLING), _GELU)
                and _close(_terms(curve.inputs[0], x, curve, _DEEPEST_SPELLING), argument)
            ):
                return b.map(name, x)
    return None


def _upstream(node: Node, depth: int) -> list[Node]:
    if not depth or operation_of(node) not in ("mul", "div", "add"):
        return []
    return [*node.inputs, *(far for given in node.inputs for far in _upstream(given, depth - 1))]


def _terms(node: Node, x: Node, y: Node, depth: int) -> Terms | None:
    if node in (x, y):
        return {(int(node is x), int(node is y)): 1.0}
    if (value := scalar_of(node)) is not None:
        return {(0, 0): value}
    operation = operation_of(node)
    if not depth or operation not in ("mul", "div", "add"):
        return None
    left, right = (_terms(given, x, y, depth - 1) for given in node.inputs)
    if left is None or right is None:
        return None
    if operation == "add":
        return {key: left.get(key, 0) + right.get(key, 0) for key in left | right}
    if operation == "div":
        if right.keys() != {(0, 0)} or not right[0, 0]:
            return None
        right = {(0, 0): 1 / right[0, 0]}
    result: Terms = {}
    for (i, j), a in left.items():
        for (k, m), c in right.items():
            result[i + k, j + m] = result.get((i + k, j + m), 0) + a * c
    return result


def _close(found: Terms | None, wanted: Terms) -> bool:
    if found is None or found.keys() != wanted.keys():
        return False
    return all(math.isclose(found[key], value, rel_tol=1e-6) for key, value in wanted.items())


def _reduction(node: Node, operation: str) -> tuple[Node, tuple[int, ...]] | None:
    if isinstance(node.primitive, Reduce) and node.primitive.operation == operation:
        return node.inputs[0], node.primitive.axes
    return None


def _mean(node: Node) -> tuple[Node, tuple[int, ...]] | None:
    if (quotient := with_scalar(node, "div")) and (summed := _reduction(quotient[0], "add")):
        x, axes = summed
        if product(x.shape[axis] for axis in axes) == quotient[1]:
            return summed
    return None


def _quotient(node: Node) -> tuple[Node, Node] | None:
    """a and b, if the node is a / b or a * (1 / b)."""
    for x, factor in operands(node, "mul"):
        for one, divisor in operands(factor, "div"):
            if scalar_of(one) == 1:
                return x, divisor
    return next(operands(node, "div"), None)


def normalization(b: Builder, node: Node) -> Node | None:
    quotient = _quotient(node) if node.dtype in (FLOAT32, FLOAT64) else None
    if not quotient or operation_of(quotient[1]) != "sqrt" or quotient[0].shape != node.shape:
        return None
    deviation, root = quotient
    variance, epsilon = with_scalar(root.inputs[0], "add") or (root.inputs[0], 0.0)
    squares, axes = _mean(variance) or (node, ())
    if not axes or (deviation, deviation) not in operands(squares, "mul"):
        return None
    for x, center in operands(deviation, "sub"):
        if _mean(center) == (x, axes):
            return b.add(Normalize(axes, epsilon, centered=True), x)
    return b.add(Normalize(axes, epsilon, centered=False), deviation)


def softmax(b: Builder, node: Node) -> Node | None:
    quotient = _quotient(node)
    if not quotient or operation_of(quotient[0]) != "exp":
        return None
    powers, divisor = quotient
    summed, axes = _reduction(divisor, "add") or (node, ())
    for x, peak in operands(powers.inputs[0], "sub"):
        if summed is powers and _reduction(peak, "max") == (x, axes):
            return b.add(Softmax(axes), x)
    return None
