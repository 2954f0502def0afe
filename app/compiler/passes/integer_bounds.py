"""What is known of the values in an integer tensor."""

from app.compiler.dtypes import DType, highest, is_integer, lowest
from app.compiler.folding import constant_of
from app.compiler.graph import Node
from app.compiler.passes.matching import operation_of
from app.compiler.primitives.views import Reshape, View

Span = tuple[float, float]


def span_of(node: Node) -> Span:
    """Bounds on the values of an integer tensor."""
    if (values := constant_of(node)) is not None:
        return int(values.min()), int(values.max())
    found = whole = lowest(node.dtype), highest(node.dtype)
    if operation_of(node) == "cast" and is_integer(node.inputs[0].dtype):
        found = lowest(node.inputs[0].dtype), highest(node.inputs[0].dtype)
    elif operation_of(node) == "sub" and all(operation_of(x) != "sub" for x in node.inputs):
        (low, high), (least, most) = map(span_of, node.inputs)
        found = low - most, high - least
    elif isinstance(node.primitive, View | Reshape):
        found = span_of(node.inputs[0])
    return found if fits(found, node.dtype) else whole


def fits(span: Span, dtype: DType) -> bool:
    return lowest(dtype) <= span[0] and span[1] <= highest(dtype)
