"""Decides for each node whether its users compute it in place or read it from memory.

Nodes are visited from the outputs back, so all that is asked of a node is known when it is decided.
"""

from collections.abc import Iterator

from app.compiler.dtypes import INT32
from app.compiler.engine import Engine
from app.compiler.expressions import Loop, Placeholder, apply, literal, within
from app.compiler.fusion.group import Demands, Group, NodeReader, Request
from app.compiler.fusion.layout import Layouts
from app.compiler.graph import Graph, Node
from app.compiler.kernel import Core
from app.compiler.primitives.base import replaced
from app.compiler.primitives.indexing import Concat, Pad, Scatter
from app.compiler.primitives.maps import Copy, Map
from app.compiler.primitives.products import Attention
from app.compiler.primitives.recurrence import Recurrence
from app.compiler.primitives.reductions import Accumulate, AlongAxes, Reduce
from app.compiler.primitives.sources import Constant, Input
from app.compiler.primitives.views import Reshape, View
from app.compiler.scalars import identity
from app.compiler.sizes import Shape, Size, dot, row_major_strides, stride_of, unravel

_MOST_NODES = 96
_MOST_REQUESTS = 3
_RECOMPUTE_BUDGET = 32
"""Simple instructions per element that a kernel may repeat to save a trip through memory."""


class Fusion:
    def __init__(self, graph: Graph, layouts: Layouts, engine: Engine) -> None:
        self._engine, self._layouts = engine, layouts
        self.demands = Demands(layouts)
        for node in graph.outputs.values():
            self.demands.stored[layouts.placements[node].base] = "it is an output"
        nodes = graph.nodes()
        self._follows_core: set[Node] = set()
        """Nodes that can be computed while a core's result is still in registers."""
        for node in nodes:
            chained = isinstance(node.primitive, Map | Copy | Reshape | View) and any(
                given in self._follows_core and given.has_one_user for given in node.inputs
            )
            chained &= not _widens_bytes(node)
            if chained or (engine.core_layout(node) and not isinstance(node.primitive, Recurrence)):
                self._follows_core.add(node)
        found = [list(self._decide(node)) for node in reversed(nodes)]
        self.groups = [group for groups in reversed(found) for group in groups]

    def _decide(self, node: Node) -> Iterator[Group]:
        requests = self.demands.requests.pop(node, [])
        if isinstance(node.primitive, Constant | Input):
            return
        if node not in self.demands.stored:
            if not requests:
                return
            if (reason := self._refusal(node, requests)) is None:
                requests[0].group.recomputed += (len(requests) - 1) * node.primitive.cost
                for request in requests:
                    self._inline(request)
                return
            self.demands.stored[node] = reason
        for request in requests:
            request.group.answers[request] = request.group.load(node, request.sizes)
        if 0 not in node.shape:
            yield from self._groups(node)

    def _refusal(self, node: Node, requests: list[Request]) -> str | None:
        group, primitive = requests[0].group, node.primitive
        if any(request.group is not group for request in requests):
            return "several kernels use it"
        if isinstance(primitive, Concat | Scatter | Accumulate | Recurrence):
            return "it is written in parts"
        if len(group.labels) >= _MOST_NODES:
            return "its user's kernel is full"
        if self._engine.core_layout(node):
            return self._core_refusal(node, requests)
        if isinstance(primitive, AlongAxes) or primitive.rereads_inputs:
            return self._reduction_refusal(node, requests)
        if node in self._follows_core and (len(requests) > 1 or self._is_taken(group)):
            return "it costs less in the kernel that makes its input"
        extra = (len(requests) - 1) * primitive.cost
        if len(requests) > _MOST_REQUESTS or group.recomputed + extra > _RECOMPUTE_BUDGET:
            return "its user reads it several times"
        if not all(self._is_computed_once(group, group.variables(r.sizes)) for r in requests):
            return "its user broadcasts it, and would compute each element many times"
        return None

    @staticmethod
    def _is_taken(group: Group) -> bool:
        return bool(group.closed or group.enclosing)

    @staticmethod
    def _is_computed_once(group: Group, variables: frozenset[str]) -> bool:
        """Whether a value that depends on these loops is outside of all the others."""
        if inner := variables & group.enclosing.keys():
            return all(group.enclosing[name] <= variables for name in inner)
        outer = group.nested_loops()[: None if group.core else len(variables)]
        return variables == {loop.name for loop in outer}

    def _reduction_refusal(self, node: Node, requests: list[Request]) -> str | None:
        group, index = requests[0].group, requests[0].sizes
        if group.closed:
            return group.closed
        row, variables = _row(group, node, index), group.variables(index)
        if len(requests) > 1 or variables & group.enclosing.keys():
            return "its user reads it several times, or inside a reduction"
        everywhere = len(variables) == len(group.loops)
        if not (everywhere or (isinstance(node.primitive, Reduce) and variables)):
            return "its user broadcasts it, and would compute each element many times"
        nests = all(row <= other or other <= row for other in group.rows)
        axes = node.primitive.axes if isinstance(node.primitive, AlongAxes) else ()
        tangled = row & group.variables(tuple(index[axis] for axis in axes))
        if tangled or not nests or not self._is_computed_once(group, variables):
            return "it reduces across the loops of its user's kernel"
        return None

    def _core_refusal(self, node: Node, requests: list[Request]) -> str | None:
        group = requests[0].group
        if self._is_taken(group):
            return group.closed or "its user's kernel has a reduction"
        parts = _digits(group.loops, requests[0].sizes, node.shape)
        if len(requests) > 1 or parts is None:
            return "its user does not read each element exactly once"
        column = self._layouts.orders[node][-1]
        steps = row_major_strides(tuple(loop.extent for loop in parts[column]))
        stored = [stride_of(group.target.sizes[0], loop.name) for loop in parts[column]]
        return None if stored == list(steps) else "its user stores it in another order"

    def _inline(self, request: Request) -> None:
        group, node, index = request.group, request.node, request.sizes
        group.origins |= node.origins
        group.labels.append(str(node.primitive))
        if self._engine.core_layout(node):
            self._attach_core(group, node, index)
            group.answers[request] = Placeholder(node.dtype, (), (), 0)
            return
        if isinstance(node.primitive, AlongAxes) or node.primitive.rereads_inputs:
            group.rows.append(_row(group, node, index))
        if isinstance(node.primitive, Pad):
            group.closed = "its user pads it"
        group.answers[request] = node.primitive.body(NodeReader(group, node, index), index)

    def _attach_core(self, group: Group, node: Node, index: Shape) -> None:
        """From here on, the kernel's loops are the core's axes."""
        parts = _digits(group.loops, index, node.shape)
        assert parts is not None
        loops = [group.new_loop("i", extent) for extent in node.shape]
        group.inverse = {
            digit.name: value
            for loop, digits in zip(loops, parts, strict=True)
            for digit, value in zip(
                digits, unravel(loop.variable, tuple(d.extent for d in digits)), strict=True
            )
        }
        given = node.inputs[:3] if isinstance(node.primitive, Attention) else node.inputs
        for operand in given:
            group.need_stored(operand, f"{node.primitive} reads each element many times")
        key = score = None
        if isinstance(node.primitive, Attention):
            key = group.new_loop("k", node.inputs[1].shape[-1])
            at = (*(loop.index for loop in loops[:-1]), key.variable)
            product = Placeholder(node.dtype, (), (), 0)
            score = node.primitive.score_at(NodeReader(group, node, at), at, product)
        group.core = Core(node.primitive, tuple(map(group.strided, given)), key, score)
        group.core_loops = loops
        group.closed = "its user's kernel already has a product or convolution"

    def _groups(self, node: Node) -> Iterator[Group]:
        """The kernels that store a node."""
        order, primitive = self._layouts.orders[node], node.primitive
        if isinstance(primitive, Concat):
            start: Size = 0
            for part in node.inputs:
                yield self._copy(node, part, {primitive.axis: start})
                start += part.shape[primitive.axis]
        elif isinstance(primitive, Scatter):
            yield self._copy(node, node.inputs[0], {})
            yield self._scatter(node, primitive)
        elif isinstance(primitive, Accumulate):
            yield self._accumulate(node, primitive)
        else:
            group = Group(self.demands, node, node.shape, order)
            group.target = group.load(node, group.index)
            group.value = request = Request(node.dtype, (), group.index, node, group)
            self._inline(request)
            yield group

    def _copy(self, node: Node, part: Node, starts: dict[int, Size]) -> Group:
        group = Group(self.demands, node, part.shape, self._layouts.orders[node])
        group.labels.append(type(node.primitive).__name__.lower())
        moved = {axis: group.index[axis] + start for axis, start in starts.items()}
        group.target = group.load(node, replaced(group.index, moved))
        group.value = group.read(part, group.index)
        return group

    def _scatter(self, node: Node, scatter: Scatter) -> Group:
        shape = scatter.addressing.shape
        group = Group(self.demands, node, shape, range(len(shape)))
        group.labels.append("scatter")
        group.closed, group.ordered = "its user writes in order", len(group.loops)
        reader = NodeReader(group, node, group.index)
        group.target = group.load(
            node, *scatter.addressing.locate(reader, group.index, 2), reader.site
        )
        group.value = reader.read(1, group.index)
        if scatter.operation:
            group.value = apply(scatter.operation, group.target, group.value)
        return group

    def _accumulate(self, node: Node, running: Accumulate) -> Group:
        others = (axis for axis in self._layouts.orders[node] if axis != running.axis)
        group = Group(self.demands, node, node.shape, (*others, running.axis))
        group.labels.append(str(running))
        group.closed, group.ordered = "its user writes in order", 1
        group.target = group.load(node, group.index)
        last = group.index[running.axis] - 1
        before = within(
            [(last, node.shape[running.axis])],
            group.load(node, replaced(group.index, {running.axis: last})),
            literal(identity(running.operation, node.dtype), node.dtype),
        )
        group.value = apply(running.operation, before, group.read(node.inputs[0], group.index))
        return group


def _widens_bytes(node: Node) -> bool:
    """A quantised tensor is cheaper to store as it is, and to widen where it is read."""
    widens = node.primitive == Map("cast", INT32)
    return widens and node.inputs[0].dtype.itemsize == 1


def _row(group: Group, node: Node, index: Shape) -> frozenset[str]:
    """The loops that a node's reductions depend on."""
    axes = node.primitive.axes if isinstance(node.primitive, AlongAxes) else ()
    return group.variables(replaced(index, dict.fromkeys(axes, 0)))


def _digits(loops: list[Loop], index: Shape, shape: Shape) -> list[list[Loop]] | None:
    """For each axis, the loops that count through it like digits; None unless that is all loops."""
    parts, unused = [], list(loops)
    for position, extent in zip(index, shape, strict=True):
        digits: list[Loop] = []
        covered: Size = 1
        while digit := next((x for x in unused if stride_of(position, x.name) == covered), None):
            unused.remove(digit)
            digits.insert(0, digit)
            covered *= digit.extent
        steps = row_major_strides(tuple(digit.extent for digit in digits))
        if covered != extent or position != dot((digit.variable for digit in digits), steps):
            return None
        parts.append(digits)
    return None if unused else parts
