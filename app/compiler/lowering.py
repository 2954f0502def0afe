"""Lowers fused groups to a plan: one task per kernel, in Init if no request can change it."""

import zlib
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Protocol

from app.compiler.dtypes import Array
from app.compiler.engine import THREADS, Engine
from app.compiler.expressions import Load
from app.compiler.formulas import FormulaTable
from app.compiler.fusion.finishing import finish, without_starts
from app.compiler.fusion.group import Group
from app.compiler.fusion.layout import Layouts
from app.compiler.fusion.rules import Fusion
from app.compiler.graph import Graph, Node
from app.compiler.guards import SizeContext
from app.compiler.kernel import Kernel
from app.compiler.plan import KernelCall, Memory, Output, Plan
from app.compiler.plan_builder import PlanBuilder
from app.compiler.primitives.base import TensorType
from app.compiler.primitives.sources import Constant, Input
from app.compiler.sizes import symbol


class WeightStore(Protocol):
    def add(self, array: Array) -> tuple[int, int]:
        """Store the elements in row-major order. Returns the block, and the offset within it."""


@dataclass(frozen=True)
class KernelSource:
    kind: str
    text: str
    schedule: str
    packed_code: bytes
    """Compressed, since each loaded variant holds it, and a model's comes to megabytes."""

    @property
    def code(self) -> str:
        return zlib.decompress(self.packed_code).decode()


class Lowering:
    def __init__(
        self,
        engine: Engine,
        weights: WeightStore,
        sizes: SizeContext,
        table: FormulaTable,
        ports: Sequence[str],
    ) -> None:
        self._engine, self._weights, self._table = engine, weights, table
        self._plan = PlanBuilder(sizes, table, engine.streams, engine.has_own_memory)
        self._buffers: dict[Node, int] = {}
        self._ports = ports
        self.sources: dict[int, KernelSource] = {}

    def lower(self, graph: Graph, layouts: Layouts, fusion: Fusion) -> Plan:
        outputs = []
        for block, (name, node) in enumerate(graph.outputs.items()):
            base = layouts.placements[node].base
            self._buffers[base] = self._plan.buffer(name, base.type, Memory.OUTPUT, block)
            outputs.append(Output(name, node.dtype.name, self._table.add_all(node.shape)))
        parts: dict[Node, list[tuple[Group, Kernel]]] = {}
        for group in fusion.groups:
            parts.setdefault(group.result, []).append((group, finish(group)))
        for result, kernels in parts.items():
            once = result not in self._buffers and all(self._is_invariant(*p) for p in kernels)
            with self._plan.on_init() if once else nullcontext():
                if result not in self._buffers:
                    reusable = self._overwritable(*kernels[0]) if len(kernels) == 1 else []
                    self._buffers[result] = self._plan.temporary(result.name, result.type, reusable)
                for group, kernel in kernels:
                    self._call(group, kernel, fusion.demands.stored[result])
        return self._plan.finish(outputs)

    def _is_invariant(self, group: Group, kernel: Kernel) -> bool:
        """Whether no request can change what it stores. What can fail stays with the requests."""
        settled = (
            isinstance(node.primitive, Constant)
            or (node in self._buffers and self._plan.memory_of(self._buffers[node]) == Memory.FIXED)
            for node in group.operands[1:]
        )
        fixed_size = isinstance(group.result.type.bytes, int)
        return fixed_size and not kernel.symbols and not group.sites and all(settled)

    def _overwritable(self, group: Group, kernel: Kernel) -> list[int]:
        """The buffers of which each element is read only where the same one is then stored."""
        if kernel.ordered or kernel.independent < len(kernel.loops):
            return []
        read_elsewhere = {given.operand for given in kernel.core.operands} if kernel.core else set()
        for step in kernel.expressions():
            if isinstance(step, Load) and (
                step.sizes != kernel.target.sizes or step.dtype != kernel.target.dtype
            ):
                read_elsewhere.add(step.operand)
        unsafe = {group.operands[operand] for operand in read_elsewhere}
        safe = (node for node in group.operands[1:] if node not in unsafe)
        return [self._buffers[node] for node in safe if node in self._buffers]

    def _call(self, group: Group, kernel: Kernel, not_fused: str) -> None:
        constants = {
            number: node.primitive.array
            for number, node in enumerate(group.operands)
            if isinstance(node.primitive, Constant)
        }
        step = self._engine.start_step(kernel)
        kernel, starts = without_starts(kernel, constants, step) if step else (kernel, {})
        launch = self._engine.schedule(kernel, constants)
        kind = str(kernel.core.primitive).partition("(")[0] if kernel.core else "loops"
        if launch.code not in self.sources:
            packed = zlib.compress(launch.source.encode())
            self.sources[launch.code] = KernelSource(kind, kernel.text, launch.description, packed)
        call = KernelCall(
            launch.code,
            self._operands(group.operands, launch.packed),
            self._table.add_all((*(starts.get(s, symbol(s)) for s in kernel.symbols), THREADS)),
            self._table.add(launch.units),
            self._table.add(launch.flops),
            self._table.add(launch.scratch),
            tuple(min(site.origins) for site in group.sites),
            tuple(sorted(group.origins)),
            not_fused,
            self._table.add_all(launch.extents),
        )
        self._plan.call(", ".join(dict.fromkeys(reversed(group.labels))), call)

    def _operands(self, nodes: Sequence[Node], packed: Mapping[int, Array]) -> tuple[int, ...]:
        names = {number: node.name for number, node in enumerate(nodes)}
        return tuple(
            self._constant(f"{names.get(number, '')} (packed)".lstrip(), packed[number])
            if number in packed
            else self._buffer(nodes[number])
            for number in sorted({*names, *packed})
        )

    def _buffer(self, node: Node) -> int:
        if node not in self._buffers:
            if isinstance(node.primitive, Constant):
                self._buffers[node] = self._constant(node.name, node.primitive.array)
            else:
                assert isinstance(node.primitive, Input), node
                position = node.primitive.position
                self._buffers[node] = self._plan.buffer(
                    self._ports[position], node.type, Memory.INPUT, position
                )
        return self._buffers[node]

    def _constant(self, name: str, array: Array) -> int:
        tensor = TensorType(array.dtype, array.shape)
        return self._plan.buffer(name, tensor, Memory.CONST, *self._weights.add(array))
