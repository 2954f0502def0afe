"""Proves that stacking requests along axis 0 gives each caller what it would get alone.

Every tensor that depends on the batch size must have one axis of `batch * n` elements, in which
each request owns a run of n, and each element may only read from its own request's run.
"""

from collections.abc import Sequence

from app.compiler.expressions import walk
from app.compiler.graph import Graph, Node
from app.compiler.guards import SizeContext
from app.compiler.primitives.base import RecordingReader, TensorType
from app.compiler.primitives.forest import Forest
from app.compiler.primitives.indexing import Concat, Scatter
from app.compiler.primitives.recurrence import Recurrence
from app.compiler.primitives.reductions import Accumulate
from app.compiler.primitives.sources import Constant, Input
from app.compiler.primitives.views import Reshape
from app.compiler.sizes import Shape, Size, as_atom, exact_quotient, product, symbol, symbols
from app.compiler.static_batching import is_row_wise

NOT_BATCHABLE = "not_batchable"
"""The error code for stacked requests that are not proved to be independent."""
FIXED_BATCH_SIZE = "the inputs' first axis has a fixed size"
"""The obstacle of a graph whose rows are proved independent: only a full batch can be stacked."""


def batching_obstacle(
    graph: Graph, inputs: Sequence[TensorType | None], sizes: SizeContext
) -> str | tuple[Node, str] | None:
    """Why requests cannot be batched, with the node at fault if there is one."""
    shapes = [tuple(map(sizes.simplify, given.shape)) if given else () for given in inputs]
    firsts = {shape[0] if shape else 0 for shape in shapes}
    batch = firsts.pop() if len(firsts) == 1 else 0
    declared_firsts = {given.shape[:1] if given else () for given in inputs}
    if (
        isinstance(batch, int)
        and declared_firsts == {(batch,)}
        and is_row_wise(graph, batch, inputs)
    ):
        return FIXED_BATCH_SIZE
    if not (atom := as_atom(batch)) or atom.operation:
        return "the inputs do not share a dynamic first axis"
    if any(atom.text in symbols(*shape[1:]) for shape in shapes):
        return "another axis of an input has the size of the first"
    for guard in sizes.guards:
        for condition in guard.conditions:
            if atom.text in symbols(sizes.simplify(condition.left - condition.right)):
                return f"{guard.node} depends on the batch size ({guard})"
    proof = _Proof(batch)
    for node in graph.nodes():
        if problem := proof.problem(node):
            return node, problem
    for name, node in graph.outputs.items():
        if node.shape[:1] != (batch,):
            return f"the first axis of the output {name!r} is not the batch"
    return None


class _Proof:
    def __init__(self, batch: Size) -> None:
        self._batch, self._name = batch, str(batch)

    def _axis(self, shape: Shape) -> int | None:
        return next((a for a, size in enumerate(shape) if self._name in symbols(size)), None)

    def problem(self, node: Node) -> str | None:
        axis = self._axis(node.shape)
        if axis is not None:
            each = exact_quotient(node.shape[axis], self._batch)
            if each is None or self._name in symbols(each, *node.shape[axis + 1 :]):
                return "has a shape that mixes requests"
        given = [self._axis(x.shape) for x in node.inputs]
        match node.primitive:
            case Input() | Constant():
                kept = True
            case Reshape():
                before = product(node.inputs[0].shape[: given[0]])
                kept = axis is None or before == product(node.shape[:axis])
            case Concat(along) | Accumulate(along):
                kept = along != axis and all(other == axis for other in given)
            case Recurrence():
                kept = (axis, given[0], given[2]) in ((3, 2, 2), (None, None, None))
            case Forest():
                kept = axis == given[0]
            case Scatter():
                kept = all(other is None for other in given)
            case _:
                return self._body_problem(node, axis, given)
        return None if kept else "mixes the rows of different requests"

    def _body_problem(self, node: Node, axis: int | None, given: list[int | None]) -> str | None:
        index = tuple(symbol(f"i{number}", 0) for number in range(node.rank))
        own = {self._name} if axis is None else {self._name, str(index[axis])}
        reader = RecordingReader([x.type for x in node.inputs])
        body = node.primitive.body(reader, index)
        for position, source in reader.reads:
            others, along = list(source), given[position]
            if along is not None:
                size = node.inputs[position].shape[along]
                if axis is None or others.pop(along) != index[axis] or size != node.shape[axis]:
                    return "mixes the rows of different requests"
            if own & symbols(*others):
                return "uses the row's position in the batch"
        if any(own & symbols(*step.sizes) for step in walk(body)):
            return "uses the batch size or the row's position as a value"
        return None
