"""Chooses the order of each tensor's axes in memory, and adds a copy where a view cannot do."""

from dataclasses import dataclass

from app.compiler.engine import Engine
from app.compiler.graph import Graph, Node
from app.compiler.guards import SizeContext
from app.compiler.primitives.indexing import Gather
from app.compiler.primitives.maps import Copy
from app.compiler.primitives.products import Attention, MatMul
from app.compiler.primitives.sources import Constant, Input
from app.compiler.primitives.views import Reshape, View
from app.compiler.primitives.windows import Convolution
from app.compiler.sizes import Shape, Size, dot, product, row_major_strides

Order = tuple[int, ...]


@dataclass(frozen=True)
class Placement:
    """Where a tensor's elements are, if `base` is stored."""

    base: Node
    offset: Size
    strides: Shape


def _innermost(axis: int, rank: int) -> Order:
    return (*range(axis), *range(axis + 1, rank), axis)


class Layouts:
    """A result keeps the order of its main input, so that a layout is chosen once per graph."""

    def __init__(self, graph: Graph, sizes: SizeContext, engine: Engine) -> None:
        self._sizes, self._engine = sizes, engine
        self.placements: dict[Node, Placement] = {}
        self.orders: dict[Node, Order] = {}
        self._copies: dict[tuple[Node, Order], Node] = {}
        for node in graph.nodes():
            self._place(node)
        claimed: set[Node] = set()
        for name, node in graph.outputs.items():
            if not self._fits_output(node) or self.placements[node].base in claimed:
                graph.outputs[name] = self._new_copy(node, tuple(range(node.rank)))
                graph.outputs[name].is_output = True
                node.is_output = node in graph.outputs.values()
            claimed.add(self.placements[graph.outputs[name]].base)

    def _place(self, node: Node) -> None:
        if isinstance(node.primitive, View):
            given = self.placements[node.inputs[0]]
            offset = given.offset + dot((s.start for s in node.primitive.sources), given.strides)
            self.placements[node] = Placement(
                given.base, offset, node.primitive.strides(given.strides)
            )
        elif isinstance(node.primitive, Reshape):
            self._place_reshape(node, node.primitive)
        else:
            core = self._engine.core_layout(node)
            if core and (axis := core.of_first_input) is not None:
                x = node.inputs[0]
                if x.shape[axis] != 1 and self.placements[x].strides[axis] != 1:
                    self._copy_input(node, _innermost(axis, x.rank))
            order = _innermost(core.of_result, node.rank) if core else self._order(node)
            self.orders[node] = order
            dense = row_major_strides(tuple(node.shape[axis] for axis in order))
            strides = tuple(dense[order.index(axis)] for axis in range(node.rank))
            self.placements[node] = Placement(node, 0, strides)

    def _place_reshape(self, node: Node, reshape: Reshape) -> None:
        (x,) = node.inputs
        if reshape.strides(x.shape, self.placements[x].strides) is None:
            # Keep the runs of axes that merge together, and otherwise the order that there is.
            order = self._order_of(x)
            runs = [old for old, _ in reshape.groups(x.shape) if old]
            runs.sort(key=lambda run: max(map(order.index, run)))
            merged = [axis for run in runs for axis in run]
            x = self._copy_input(node, (*(a for a in order if a not in merged), *merged))
        given = self.placements[x]
        strides = reshape.strides(x.shape, given.strides)
        assert strides is not None
        self.placements[node] = Placement(given.base, given.offset, strides)

    def _order(self, node: Node) -> Order:
        natural = tuple(range(node.rank))
        match node.primitive:
            case Copy(order):
                return order
            case Convolution():
                return _innermost(1, node.rank)
            case MatMul() | Attention():
                return natural
            case Gather(addressing):
                kept = all(source in (None, a) for a, source in enumerate(addressing.follows))
                candidates = node.inputs[:kept]
            case _:
                candidates = node.inputs
        fitting = [given for given in candidates if given.rank == node.rank]
        return self._order_of(max(fitting, key=self._say)) if fitting else natural

    def _say(self, node: Node) -> tuple[int, bool]:
        """How much an input's order counts."""
        fixed = isinstance(self.placements[node].base.primitive, Constant | Input)
        return len(self._moving(node)), not fixed

    def _moving(self, node: Node) -> list[int]:
        strides = self.placements[node].strides
        return [a for a, size in enumerate(node.shape) if size != 1 and strides[a] != 0]

    def _order_of(self, node: Node) -> Order:
        """The axes by falling stride. Those that do not move keep their place."""
        strides, moving = self.placements[node].strides, self._moving(node)
        # A sampled size of 1 would tie two strides, so the number of factors decides next.
        ranked = iter(
            sorted(
                moving, key=lambda a: (-abs(self._sizes.hint(strides[a])), -len(str(strides[a])))
            )
        )
        return tuple(next(ranked) if axis in moving else axis for axis in range(node.rank))

    def _fits_output(self, node: Node) -> bool:
        """Whether it is all of a computed tensor, in row-major order."""
        placement = self.placements[node]
        steps = zip(node.shape, placement.strides, row_major_strides(node.shape), strict=True)
        return (
            not isinstance(placement.base.primitive, Constant | Input)
            and placement.offset == 0
            and product(node.shape) == product(placement.base.shape)
            and all(size == 1 or stride == dense for size, stride, dense in steps)
        )

    def _new_copy(self, x: Node, order: Order) -> Node:
        copy = Node(Copy(order), (x,), x.type, x.origins, x.name)
        x.users[copy] = None
        self._place(copy)
        return copy

    def _copy_input(self, node: Node, order: Order) -> Node:
        """Make `node` read its first input from a copy."""
        x = node.inputs[0]
        if (x, order) not in self._copies:
            self._copies[x, order] = self._new_copy(x, order)
        copy = self._copies[x, order]
        node.inputs = (copy, *node.inputs[1:])
        copy.users[node] = None
        if x not in node.inputs:
            del x.users[node]
        return copy
