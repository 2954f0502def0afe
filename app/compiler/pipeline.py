"""Compiles one variant of one slice, from ONNX nodes to a plan and its code."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from app.compiler.batching import batching_obstacle
from app.compiler.engine import Engine
from app.compiler.formulas import FormulaTable
from app.compiler.fusion.layout import Layouts
from app.compiler.fusion.rules import Fusion
from app.compiler.guards import SizeContext
from app.compiler.importer.adaptation import Subject
from app.compiler.importer.partitions import HostPartition
from app.compiler.importer.ports import Ports
from app.compiler.importer.tracing import HostFolder, Traced, trace
from app.compiler.lowering import KernelSource, Lowering, WeightStore
from app.compiler.passes.driver import PASSES, optimize
from app.compiler.sizes import as_atom, static
from app.compiler.slices import Observed, SliceStart
from app.compiler.timing import PassLog
from app.compiler.variant import CompiledGuard, HostStep, PortPattern, SymbolSource, Variant

CHECK_GRAPHS_VARIABLE = "GRAPHKILN_CHECK_GRAPHS"
"""If this environment variable is set, as in tests, `Graph.check` runs after each step."""


@dataclass(frozen=True)
class Toolchain:
    """What the layers above the compiler bring to a compile."""

    make_engine: Callable[[SizeContext], Engine]
    fold_on_host: HostFolder
    weights: WeightStore
    progress: Callable[[float, str], None]


@dataclass(frozen=True)
class Compiled:
    variant: Variant
    code: bytes
    host: HostPartition | None
    kernels: dict[int, KernelSource]


def compile_slice(
    subject: Subject, start: SliceStart, sample: Mapping[str, Observed] | None, tools: Toolchain
) -> Compiled:
    """Raises NeedsRequestError if that takes a sample and there is none."""
    sizes, table = SizeContext({}, sampled=sample is not None), FormulaTable()
    engine, log = tools.make_engine(sizes), PassLog(len(subject.model.nodes))
    tools.progress(0.1, "importing")
    with log.step("import, fold constants, merge equal nodes") as effect:
        traced = trace(subject, start, sample, sizes, tools.fold_on_host)
        graph, builder = traced.graph, traced.builder
        effect.nodes_after, effect.rewrites = len(graph.nodes()), builder.folded + builder.merged
        if os.environ.get(CHECK_GRAPHS_VARIABLE):
            log.after_step = graph.check
    tools.progress(0.3, "optimising")
    optimize(graph, builder, log, PASSES)
    with log.step("prove_batching"):
        not_batchable = _why_not_batchable(subject, start, traced, sizes)
    optimize(graph, builder, log, {f"adapt_to_{engine.name}": (engine.adapt,)})
    with log.step("choose_layouts") as effect:
        layouts = Layouts(graph, sizes, engine)
        effect.nodes_after = len(layouts.placements)
    with log.step("fuse") as effect:
        fusion = Fusion(graph, layouts, engine)
        effect.nodes_after = len(fusion.groups)
    tools.progress(0.4, "packing weights")
    patterns, guards = _patterns(traced.ports, table), _guards(sizes, table)
    with log.step("pack weights, plan memory"):
        lowering = Lowering(
            engine, tools.weights, sizes, table, [port.name for port in start.ports]
        )
        plan = lowering.lower(graph, layouts, fusion)
    tools.progress(0.7, "generating code")
    with log.step("generate_code"):
        code = engine.object_code()
    host = None
    if traced.host:
        results = tuple(port.name for port in traced.host.outputs)
        host = HostStep(traced.host.inputs, results, traced.host_reasons)
    variant = Variant(
        _symbols(traced.ports),
        sizes.hints,
        patterns,
        guards,
        plan,
        traced.aliases,
        host,
        traced.loops,
        traced.following,
        traced.ended_by,
        traced.native,
        not_batchable,
        tuple(log.reports),
    )
    return Compiled(variant, code, traced.host, lowering.sources)


def _why_not_batchable(
    subject: Subject, start: SliceStart, traced: Traced, sizes: SizeContext
) -> str | None:
    model, options = subject.model, subject.options
    for name in options.state_outputs:
        writer = next((str(node) for node in model.nodes if name in node.outputs), "the graph")
        return f"{writer} writes state to a variable ({name!r})"
    if traced.ended_by:
        return traced.ended_by
    if traced.host:
        return f"{model.all_nodes[min(traced.host_reasons, default=0)]} runs on the host engine"
    for loop in traced.loops:
        return f"{loop.label} repeats slices of its own"
    if traced.ports.values:
        return "a shape depends on the values of an input"
    patterns = dict(zip((port.name for port in start.ports), traced.ports.patterns, strict=True))
    stacked = [pattern for name, pattern in patterns.items() if name not in options.variables]
    for name in options.variables.keys() & patterns.keys():
        if (pattern := patterns[name]) and static(pattern.shape) is None:
            return f"the input {name!r}, which is bound to a variable, has a dynamic shape"
    for name, port in traced.aliases.items():
        if port in options.variables:
            return f"the output {name!r} is a variable, and so has no batch axis"
    obstacle = batching_obstacle(traced.graph, stacked, sizes)
    if isinstance(obstacle, tuple):
        node, problem = obstacle
        return f"{model.all_nodes[min(node.origins, default=0)]} {problem}"
    return obstacle


def _symbols(ports: Ports) -> tuple[SymbolSource, ...]:
    return tuple(
        SymbolSource(
            atom.text, binding.port, binding.position, binding.from_value, atom.low, atom.high
        )
        for binding in ports.bindings
        if (atom := as_atom(binding.symbol))
    )


def _patterns(ports: Ports, table: FormulaTable) -> tuple[PortPattern | None, ...]:
    return tuple(
        None
        if pattern is None
        else PortPattern(
            pattern.dtype.name,
            table.add_all(pattern.shape),
            table.add_all(ports.values[number].flat) if number in ports.values else None,
        )
        for number, pattern in enumerate(ports.patterns)
    )


def _guards(sizes: SizeContext, table: FormulaTable) -> tuple[CompiledGuard, ...]:
    return tuple(
        CompiledGuard(
            tuple((table.add(c.left), c.relation, table.add(c.right)) for c in guard.conditions),
            str(guard),
            guard.node,
            guard.requirement,
        )
        for guard in sizes.guards
    )
