"""Answers questions about a program: its summary, its debug dump, and single nodes and tasks."""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace
from functools import cached_property
from typing import Any

import msgspec

from app.compiler.engine import THREADS
from app.compiler.lowering import KernelSource
from app.compiler.plan import Task
from app.compiler.signature import Dimension, TensorSpec
from app.compiler.timing import PassReport
from app.errors import NotFoundError
from app.runtime.coverage import Coverage, cover
from app.runtime.jit import MemoryNeeds, NeedsCompile
from app.runtime.matching import pattern_text
from app.runtime.needs import fixed_bytes
from app.runtime.profiling import Profiler
from app.runtime.records import GraphRecord, NodeRecord, error_name
from app.runtime.reports import (
    DebugDump,
    DebugFlag,
    GuardReport,
    KernelReport,
    NodeReport,
    SliceReport,
    Summary,
    TaskDetail,
    TaskProfile,
    TaskReport,
    VariantReport,
)
from app.runtime.routes import Leg, node_ids, route, usual_entry
from app.runtime.slices import Context, Entry, Slice


class Inspector:
    def __init__(self, record: GraphRecord, context: Context, cache_hit: bool) -> None:
        self._record, self._context, self._cache_hit = record, context, cache_hit
        self._first = context.slice_at(record.start)
        self._timed: tuple[object, dict[int, TaskProfile]] = None, {}
        """The route that was last profiled, and its tasks' times."""
        self._engine = context.placement.device.engine

    @cached_property
    def _nodes(self) -> list[NodeRecord]:
        return msgspec.msgpack.decode(self._record.nodes, type=list[NodeRecord])

    def route(self, first: Entry | None = None) -> tuple[list[Leg], bool]:
        with self._context.lock:
            return route(self._context, self._record.start, first)

    def _coverage(self, legs: Sequence[Leg]) -> Coverage:
        with self._context.lock:
            return cover(self._context, self._record, legs)

    def node_label(self, number: int) -> str:
        return f"{self._nodes[number].op_type} node {self._nodes[number].name!r}"

    def not_batchable(self) -> str | None:
        options = self._context.options
        rests = (tuple(shape[1:] for shape in gear.values()) for gear in options.gears)
        if options.gears_only and len(set(rests)) > 1:
            return "only the gears are allowed, and they differ in more than the batch size"
        entry = usual_entry(self._first)
        return entry.generic.not_batchable if entry else "it is compiled at its first request"

    def summary(self) -> Summary:
        legs, complete = self.route()
        variants = [leg.variant for leg in legs]
        coverage = self._coverage(legs)
        host = sorted(node for node, reason in coverage.reasons.items() if reason)
        engines = {self._engine: len(coverage.reasons) - len(host), "host": len(host)}
        memory, device = self._memory(legs), self._context.placement.device
        inputs = {spec.name: spec.name for spec in self._record.signature.inputs}
        aliases = inputs | {name: port for v in variants for name, port in v.aliases.items()}
        usual = [usual_entry(leg.piece) for leg in legs]
        return Summary(
            static=complete and not any(entry and entry.record.variant.symbols for entry in usual),
            device=device.name,
            precision=self._context.options.precision,
            precision_error=self._context.cache.read(error_name(self._context.key), float),
            const_bytes=memory.const,
            feature_bytes=memory.fixed + memory.refreshable,
            fixed_feature_bytes=memory.fixed,
            fixed_feature_bytes_by_type={device.memory_type: memory.fixed},
            refreshable_feature_bytes=memory.refreshable,
            feature_lower_bound_bytes=memory.lower_bound,
            sized_for=memory.sizes,
            unbounded_reason=memory.unbounded,
            engines=engines,
            host_nodes=tuple(self._node_reports(host, legs, coverage)),
            slices=self._slices(coverage),
            compilations=len(self._context.compiled),
            cache_hit=self._cache_hit,
            outputs=self._outputs(self.route(usual[0])[0] if usual else []),
            shared_addresses={
                spec.name: aliases[spec.name]
                for spec in self._record.signature.outputs
                if aliases.get(spec.name) in inputs
            },
            stream_count=max((leg.plan.streams for leg in legs), default=1),
            event_count=sum(leg.plan.events for leg in legs),
            external_weights=self._record.external_weights,
            kernel_count=sum(leg.kernel_count for leg in legs),
            passes=_passes(legs),
            batchable=self.not_batchable() is None,
            not_batchable_reason=self.not_batchable(),
        )

    def _memory(self, legs: Sequence[Leg]) -> MemoryNeeds:
        """What was compiled ahead needs, and what the variants that came later add."""
        needs, layout = self._record.product.needs, self._record.layout
        entries = [
            entry for piece in list(self._context.slices.values()) for entry in piece.entries
        ]
        files = {f for entry in entries for f in entry.record.weights if f.name not in layout.const}
        later = (entry.record.variant for entry in entries if entry.name not in layout.fixed)
        const = needs.const + sum(file.bytes for file in files)
        needs = replace(needs, const=const, fixed=needs.fixed + sum(map(fixed_bytes, later)))
        if not needs.unbounded:
            return needs
        return replace(
            needs,
            refreshable=max((leg.sizes[leg.plan.refreshable_bytes] for leg in legs), default=0),
            lower_bound=max((leg.plan.lower_bound(leg.sizes) for leg in legs), default=0),
            sizes={n: size for leg in legs for n, size in leg.symbols.items() if n != str(THREADS)},
        )

    def _outputs(self, legs: Sequence[Leg]) -> tuple[TensorSpec, ...]:
        """With the shapes that the compiler worked out, where it did."""
        shapes: dict[str, tuple[Dimension, ...]] = {}
        for leg in legs:
            for output in leg.plan.outputs:
                texts = (leg.plan.formulas[slot].text for slot in output.shape)
                shapes[output.name] = tuple(int(text) if text.isdigit() else text for text in texts)
        return tuple(
            replace(s, shape=shapes.get(s.name, s.shape)) for s in self._record.signature.outputs
        )

    def gear_outputs(self, gear: int) -> tuple[TensorSpec, ...]:
        entry = next((entry for entry in self._first.entries if entry.id == f"gear-{gear}"), None)
        return self._outputs(self.route(entry)[0] if entry else [])

    def _slices(self, coverage: Coverage) -> tuple[SliceReport, ...]:
        return tuple(
            SliceReport(
                index,
                variant.ended_by if variant else None,
                tuple(_variant_report(piece, entry) for entry in piece.entries),
                None if (loop := piece.start.loop) is None else self.node_label(loop),
            )
            for index, (piece, variant) in enumerate(coverage.slices)
        )

    def _node_reports(
        self, numbers: Sequence[int], legs: Sequence[Leg], coverage: Coverage
    ) -> Iterator[NodeReport]:
        reasons = coverage.reasons
        tasks: dict[int, list[int]] = {number: [] for number in numbers}
        kernel_of: dict[int, int] = {}
        for leg in legs:
            for number, _, task in leg.tasks():
                for node in tasks.keys() & node_ids(task):
                    tasks[node].append(number)
                if isinstance(task, Task) and task.call:
                    kernel_of[number] = leg.first_kernel + task.call.code
        for number in numbers:
            n, engine = self._nodes[number], "host" if reasons.get(number) else self._engine
            described = (n.name, n.op_type, n.attributes, n.inputs, n.outputs)
            own = tuple(tasks[number])
            kernels = tuple(dict.fromkeys(kernel_of[task] for task in own if task in kernel_of))
            yield NodeReport(number, *described, engine, reasons.get(number), own, kernels)

    def node(self, name_or_id: str) -> NodeReport:
        """A name wins over an id that is spelled the same."""
        numbers = {str(n): n for n in range(len(self._nodes))}
        numbers |= {node.name: n for n, node in reversed(list(enumerate(self._nodes)))}
        if name_or_id not in numbers:
            raise NotFoundError(
                f"The graph has no node {name_or_id!r}. Use a node's name, or an id below "
                f"{len(self._nodes)}."
            )
        legs, _ = self.route()
        return next(self._node_reports([numbers[name_or_id]], legs, self._coverage(legs)))

    def _tasks(self, legs: Sequence[Leg]) -> tuple[TaskReport, ...]:
        return tuple(leg.task_report(*task, self._nodes) for leg in legs for task in leg.tasks())

    def task(self, number: int) -> TaskDetail:
        legs, _ = self.route()
        tasks = [(leg, *task) for leg in legs for task in leg.tasks()]
        if not 0 <= number < len(tasks):
            raise NotFoundError(
                f"The graph has no task {number}. Its task ids are below {len(tasks)}."
            )
        leg, _, frame, step = tasks[number]
        report = leg.task_report(number, frame, step, self._nodes)
        kernels = (k for k in _kernels(leg, with_code=True) if k.id == report.kernel)
        return TaskDetail(
            **vars(report),
            node_details=tuple(self._node_reports(node_ids(step), legs, self._coverage(legs))),
            kernel_detail=next(kernels, None),
        )

    def _profile(self, legs: Sequence[Leg]) -> Iterator[TaskProfile]:
        profiler = Profiler(len(legs), self._nodes)
        for leg in legs:
            with self._context.lock:
                loaded = leg.piece.load(leg.entry)
            if loaded is None:
                raise NeedsCompile(None)
            yield from profiler.profile(leg, loaded)

    def debug(self, flags: Set[DebugFlag]) -> DebugDump:
        legs, _ = self.route()
        tasks = self._tasks(legs)
        profiled = tuple(self._profile(legs)) if DebugFlag.PROFILE in flags else None
        way = [(leg.entry.name, leg.symbols) for leg in legs]
        if profiled is not None:
            self._timed = way, {entry.task: entry for entry in profiled}
        timed_way, times = self._timed
        buffers = (leg.buffer(number) for leg in legs for number in range(len(leg.plan.buffers)))
        kernels = (k for leg in legs for k in _kernels(leg, with_code=DebugFlag.CODE in flags))
        return DebugDump(
            _trace_events(tasks, times if timed_way == way else {}),
            tasks if DebugFlag.TASKS in flags else None,
            tuple(buffers) if DebugFlag.PLAN in flags else None,
            _passes(legs) if DebugFlag.PASSES in flags else None,
            self._slices(self._coverage(legs)) if DebugFlag.GUARDS in flags else None,
            tuple(kernels) if flags & {DebugFlag.KERNELS, DebugFlag.CODE} else None,
            profiled,
        )


def _variant_report(piece: Slice, entry: Entry) -> VariantReport:
    variant = entry.record.variant
    ports = zip(piece.start.ports, variant.patterns, strict=True)
    guards = (
        *(
            GuardReport(pattern_text(variant, port, pattern), "expectation", "")
            for port, pattern in ports
            if pattern
        ),
        *(
            GuardReport(g.text, "requirement" if g.requirement else "expectation", g.node)
            for g in variant.guards
        ),
    )
    return VariantReport(entry.id, entry.record.kind, guards, entry.hits, entry.record.cause)


def _passes(legs: Sequence[Leg]) -> tuple[PassReport, ...]:
    """Each pass once, summed over the slices."""
    by_pass = zip(*(leg.variant.passes for leg in legs), strict=True)
    return tuple(
        PassReport(
            reports[0].name,
            sum(report.seconds for report in reports),
            sum(report.nodes_before for report in reports),
            sum(report.nodes_after for report in reports),
            sum(report.rewrites for report in reports),
        )
        for reports in by_pass
    )


def _kernels(leg: Leg, with_code: bool) -> Iterator[KernelReport]:
    sources = msgspec.msgpack.decode(leg.entry.record.kernels, type=dict[int, KernelSource])
    for code, source in sources.items():
        described = source.kind, source.text, source.schedule, source.code if with_code else None
        yield KernelReport(leg.first_kernel + code, *described)


def _trace_events(
    tasks: Sequence[TaskReport], times: Mapping[int, TaskProfile]
) -> tuple[dict[str, Any], ...]:
    """In the Trace Event format, a track for each frame and stream.

    Tasks follow one another, as they were timed. An untimed task lasts one microsecond.
    """
    streams = range(1 + max((task.stream for task in tasks), default=0))
    tracks = {("init", 0): "Init", **{("main", n): f"Main (stream {n})" for n in streams}}
    tracks["deinit", 0] = "DeInit"
    numbers = {track: number for number, track in enumerate(tracks)}
    events: list[dict[str, Any]] = [
        {"name": "thread_name", "ph": "M", "pid": 0, "tid": number, "args": {"name": title}}
        for number, title in enumerate(tracks.values())
    ]
    now = 0.0
    for frame in ("init", "main", "deinit"):
        for task in (task for task in tasks if task.frame == frame):
            length = times[task.id].seconds * 1e6 if task.id in times else 1.0
            track = numbers[frame, task.stream if frame == "main" else 0]
            where = {"pid": 0, "tid": track, "ts": now, "dur": length}
            details = {"task": task.id, "slice": task.slice, "nodes": task.nodes}
            events.append(
                {"name": task.label, "cat": task.engine, "ph": "X", **where, "args": details}
            )
            now += length
    return tuple(events)
