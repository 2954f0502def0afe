"""A kernel while it is being put together: its loops, and the nodes that it has taken in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from app.compiler.expressions import LOOP_NAME, CheckedIndex, Expression, Load, Loop
from app.compiler.fusion.layout import Layouts
from app.compiler.graph import Node
from app.compiler.kernel import Core, Strided
from app.compiler.primitives.base import RecordingReader, TensorType
from app.compiler.primitives.sources import Constant, Input, Iota, Sizes
from app.compiler.primitives.views import Reshape, View
from app.compiler.sizes import Shape, Size, bounds, dot, symbol, symbols, terms


@dataclass(frozen=True, eq=False)
class Request(Expression):
    """The element of `node` at index `sizes`. It is later either computed in place or loaded."""

    node: Node
    group: Group


@dataclass
class Demands:
    """What groups have asked of nodes that are not decided yet."""

    layouts: Layouts
    requests: dict[Node, list[Request]] = field(default_factory=dict)
    stored: dict[Node, str] = field(default_factory=dict)
    """The nodes that must be in memory, each with the reason."""


class Group:
    """Computes all of `result`, or one part of it."""

    def __init__(self, demands: Demands, result: Node, shape: Shape, order: Sequence[int]) -> None:
        self.demands, self.result = demands, result
        self.operands: list[Node] = [result]
        self._loaded = {result: 0}
        self.origins = set(result.origins)
        self.sites: list[Node] = []
        self._counts = {"i": 0, "k": 0}
        loops = {axis: self.new_loop("i", shape[axis]) for axis in order if shape[axis] != 1}
        self.loops = list(loops.values())
        self.index: Shape = tuple(loops[a].variable if a in loops else 0 for a in range(len(shape)))
        self.answers: dict[Expression, Expression] = {}
        """What each request became."""
        self.rows: list[frozenset[str]] = []
        """For each reduction, the loops that it depends on. Those must be the outer ones."""
        self.enclosing: dict[str, frozenset[str]] = {}
        """For each reduction loop, the loops that are outside it."""
        self.core: Core | None = None
        self.core_loops: list[Loop] = []
        self.inverse: Mapping[str, Size] = {}
        """With a core: the variables of `loops`, in terms of `core_loops`."""
        self.closed: str | None = None
        """Why it takes no further reduction and no core."""
        self.ordered = 0
        self.labels: list[str] = []
        self.recomputed = 0
        self.target = self.load(result, (0,) * result.rank)
        self.value: Expression = self.target
        self._requests: dict[tuple[Node, Shape], Request] = {}

    def new_loop(self, prefix: str, extent: Size) -> Loop:
        self._counts[prefix] += 1
        name = f"{prefix}{self._counts[prefix] - 1}"
        return Loop(symbol(name, 0, max(bounds(extent)[1] - 1, 0)), extent)

    def variables(self, index: Shape) -> frozenset[str]:
        """The loop variables in an index."""
        return symbols(*index) & {*self.enclosing, *(loop.name for loop in self.loops)}

    def nested_loops(self) -> list[Loop]:
        """The loops, outermost first."""
        return sorted(self.loops, key=lambda loop: -sum(loop.name in row for row in self.rows))

    def operand(self, base: Node) -> int:
        if base not in self._loaded:
            self._loaded[base] = len(self.operands)
            self.operands.append(base)
        return self._loaded[base]

    def load(
        self,
        node: Node,
        index: Shape,
        found: Mapping[int, Expression] | None = None,
        site: int = -1,
    ) -> Load:
        placement = self.demands.layouts.placements[node]
        start = placement.offset + dot(index, placement.strides)
        checked = tuple(
            CheckedIndex(value.dtype, (value,), (node.shape[axis],), site)
            for axis, value in (found or {}).items()
        )
        steps = (placement.strides[axis] for axis in found or {})
        return Load(node.dtype, checked, (start, *steps), self.operand(placement.base))

    def strided(self, node: Node) -> Strided:
        """A core's operand. It gets a place of its own, since the engine may repack it."""
        placement = self.demands.layouts.placements[node]
        self.operands.append(placement.base)
        strides = tuple(
            0 if n == 1 else s for n, s in zip(node.shape, placement.strides, strict=True)
        )
        return Strided(len(self.operands) - 1, placement.offset, node.shape, strides)

    def need_stored(self, node: Node, reason: str) -> None:
        base = self.demands.layouts.placements[node].base
        while node is not base:
            self.origins |= node.origins
            (node,) = node.inputs
        self.demands.stored.setdefault(base, reason)

    def read(self, node: Node, index: Shape) -> Expression:
        """One element of a node. Views and trivial sources are seen through at once."""
        primitive = node.primitive
        if isinstance(primitive, Reshape):
            (source,) = _recorded(node, index)
            if _divisions(source) - _divisions(index):
                self.need_stored(node, "a reshape merges its axes")
                return self.load(node, index)
        single = isinstance(primitive, Constant) and primitive.array.size == 1
        if single or isinstance(primitive, View | Reshape | Iota | Sizes):
            self.origins |= node.origins
            return primitive.body(NodeReader(self, node, index), index)
        if isinstance(primitive, Constant | Input):
            return self.load(node, index)
        if (node, index) not in self._requests:
            request = self._requests[node, index] = Request(node.dtype, (), index, node, self)
            self.demands.requests.setdefault(node, []).append(request)
        return self._requests[node, index]


class NodeReader:
    """The `Reader` for one node's body, as it is inlined at one index of one group."""

    def __init__(self, group: Group, node: Node, index: Shape) -> None:
        self._group, self._node, self._index = group, node, index

    @property
    def types(self) -> Sequence[TensorType]:
        return [given.type for given in self._node.inputs]

    @property
    def site(self) -> int:
        if self._node not in self._group.sites:
            self._group.sites.append(self._node)
        return self._group.sites.index(self._node)

    def read(self, position: int, index: Shape) -> Expression:
        given = self._node.inputs[position]
        if not self._node.primitive.rereads_inputs:
            return self._group.read(given, index)
        self._group.need_stored(given, f"{self._node.primitive} reads each element many times")
        return self._group.load(given, index)

    def look_up(self, position: int, index: Shape, found: Mapping[int, Expression]) -> Expression:
        given = self._node.inputs[position]
        self._group.need_stored(given, "it is read at indices that come from data")
        return self._group.load(given, index, found, self.site)

    def loop(self, extent: Size) -> Loop:
        loop = self._group.new_loop("k", extent)
        self._group.enclosing[loop.name] = self._group.variables(self._index)
        return loop


def _recorded(node: Node, index: Shape) -> list[Shape]:
    reader = RecordingReader([given.type for given in node.inputs])
    node.primitive.body(reader, index)
    return [source for _, source in reader.reads]


def _divisions(index: Shape) -> set[str]:
    """The quotients in an index that involve a loop variable."""
    atoms = (atom for size in index for monomial, _ in terms(size) for atom in monomial)
    return {
        atom.text
        for atom in atoms
        if atom.operation and any(map(LOOP_NAME.fullmatch, atom.symbols))
    }
