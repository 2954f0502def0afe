"""Small questions that rules ask of nodes."""

from collections.abc import Iterator

from app.compiler.folding import scalar_of
from app.compiler.graph import Node
from app.compiler.primitives.maps import Map


def operation_of(node: Node) -> str | None:
    return node.primitive.operation if isinstance(node.primitive, Map) else None


def operands(node: Node, operation: str) -> Iterator[tuple[Node, Node]]:
    """The two inputs if the node is this operation, in both orders if it commutes."""
    if operation_of(node) == operation:
        left, right = node.inputs
        yield left, right
        if operation in ("add", "mul"):
            yield right, left


def with_scalar(node: Node, operation: str) -> tuple[Node, float] | None:
    """x and c, if the node is `x <operation> c` and has the shape of x."""
    for x, other in operands(node, operation):
        if (value := scalar_of(other)) is not None and x.shape == node.shape:
            return x, value
    return None
