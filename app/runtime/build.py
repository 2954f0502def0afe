"""Compiles a graph, or one more variant of it, into the cache."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

import msgspec
import onnx

from app.compiler.engine import Engine
from app.compiler.guards import SizeContext
from app.compiler.importer.adaptation import Subject, adapt
from app.compiler.importer.model import SourceNode
from app.compiler.importer.outlook import outlook
from app.compiler.importer.partitions import HostPartition
from app.compiler.importer.ports import NeedsRequestError
from app.compiler.options import Precision
from app.compiler.pipeline import Toolchain, compile_slice
from app.compiler.signature import TensorSpec
from app.compiler.slices import Observed, Port, SliceStart, observe
from app.engines.cpu.backend import host_target
from app.engines.cpu.engine import CpuEngine
from app.engines.cuda.engine import CudaEngine
from app.engines.cuda.target import GpuTarget
from app.engines.host.segments import build_segment
from app.engines.host.sessions import HostSession
from app.errors import ModelError, OptionError, RunError
from app.runtime.ahead import Ahead
from app.runtime.cache import CompileCache
from app.runtime.default_values import write_default_values
from app.runtime.hardware import Target
from app.runtime.jit import GraphSource, NeedsCompile, Product, VariantRequest
from app.runtime.matching import Match, match
from app.runtime.needs import plan_memory
from app.runtime.records import (
    FOR_REQUEST,
    GraphRecord,
    NodeRecord,
    VariantKind,
    VariantRecord,
    defaults_name,
    graph_key,
    graph_name,
    reference_name,
    slice_folder,
    specialized_name,
)
from app.runtime.weights import TensorIndex, WeightWriter

Progress = Callable[[float, str], None]

_MOST_STORED_VARIANTS = 64
"""For each slice, of those that requests caused."""
_LONGEST_ATTRIBUTE = 200


def compile_graph(
    source: GraphSource,
    cache: CompileCache,
    request: VariantRequest | None = None,
    progress: Progress | None = None,
    target: Target | None = None,
) -> bool:
    """Returns whether it was all in the cache already."""
    build = _Build(source, cache, progress or (lambda *_: None), target or host_target())
    if request is None:
        build.graph()
    else:
        build.variant(request)
    if build.compiled:
        cache.trim(keep=build.files)
    return not build.compiled


def product_of(source: GraphSource, cache: CompileCache, target: Target | None = None) -> Product:
    """What `compile_graph` made."""
    key = graph_key(source, target or host_target())
    record = cache.read(graph_name(key), GraphRecord)
    if record is None:
        raise NeedsCompile(None)
    reference = [reference_name(key)] * cache.touch(reference_name(key))
    return replace(record.product, files=(*record.product.files, *reference))


class _Build:
    def __init__(
        self, source: GraphSource, cache: CompileCache, progress: Progress, target: Target
    ) -> None:
        self._source, self._cache, self._progress, self._target = source, cache, progress, target
        self._key = graph_key(source, target)
        self._record = cache.read(graph_name(self._key), GraphRecord)
        self._tensors: TensorIndex = {}
        if self._record:
            self._tensors = msgspec.msgpack.decode(self._record.tensors, type=TensorIndex)
        self.files = {graph_name(self._key)}
        self.compiled = False

    @cached_property
    def _subject(self) -> Subject:
        self._progress(0.0, "reading the model")
        self._source.verify_files()
        return adapt(self._source.files, self._source.options, self._source.values)

    def graph(self) -> None:
        if self._record and all(map(self._stored, self._record.variants)):
            return
        model, options = self._subject.model, self._source.options
        start = SliceStart(
            tuple(_port(s, options.shape_ranges.get(s.name)) for s in model.signature.inputs)
        )
        ahead = self._look_ahead()
        ahead.compile([start])
        for number, gear in enumerate(options.gears):
            ports = tuple(replace(p, shape=gear.get(p.name, p.shape)) for p in start.ports)
            name = f"{slice_folder(self._key, start)}/gear-{number}"
            try:
                record = self._ensure(
                    name, "gear", "it is a gear", replace(start, ports=ports), None
                )
            except NeedsRequestError:
                continue
            except ModelError as error:
                raise OptionError(
                    f"The gear {gear} does not fit the model. {error.detail}"
                ) from error
            ahead.variants[name] = record
            ahead.compile(record.variant.successors)
        ahead.compile_alternatives()
        needs, layout = plan_memory(self._key, start, ahead.variants)
        graph = GraphRecord(
            signature=model.signature,
            start=start,
            nodes=_raw([_node_record(node) for node in model.all_nodes]),
            outlook=_raw(outlook(self._subject, ahead.unfinished)),
            external_weights=tuple(sorted(self._source.files.external)),
            variants=tuple(ahead.variants),
            tensors=_raw(self._tensors),
            product=Product(needs, tuple(sorted(self.files))),
            layout=layout,
        )
        self._cache.write(graph_name(self._key), graph)
        self.compiled = True

    def _look_ahead(self) -> Ahead:
        def ensure(name: str, cause: str, start: SliceStart) -> VariantRecord:
            return self._ensure(name, "generic", cause, start, None)

        return Ahead(self._key, ensure)

    def variant(self, request: VariantRequest) -> None:
        start, sample = request.start, request.sample
        if len(sample) < len(start.ports):
            sample = self._store_default_values() | sample
        if request.specialized:
            ports = tuple(replace(port, shape=sample[port.name].shape) for port in start.ports)
            name = specialized_name(request.key)
            self._ensure(name, "specialized", request.cause, replace(start, ports=ports), sample)
            return
        folder, seen = slice_folder(self._key, start), [sample[port.name] for port in start.ports]
        names = self._cache.names_in(folder)
        for record in filter(None, map(self._stored, names)):
            if isinstance(match(record.variant, start.ports, seen), Match):
                return  # another request that missed at the same time has brought it
        prefix = f"{folder}/{FOR_REQUEST}"
        for name in [name for name in names if name.startswith(prefix)][_MOST_STORED_VARIANTS:]:
            self._cache.remove(name)
        record = self._ensure(prefix + request.key, "generic", request.cause, start, sample)
        with suppress(ModelError):  # a later slice is judged by the sizes that really reach it
            self._look_ahead().compile(record.variant.successors)

    def _store_default_values(self) -> dict[str, Observed]:
        """Returns a sample of every optional input."""
        model = self._subject.model
        values = {spec.name: model.weight(spec.name) for spec in model.signature.optional_inputs}
        name = defaults_name(self._key)
        self.files |= write_default_values(self._cache, name, values, self._tensors)
        self.compiled = True
        return {name: observe(value) for name, value in values.items()}

    def _stored(self, name: str) -> VariantRecord | None:
        record = self._cache.read(name, VariantRecord)
        return record if record and all(self._cache.touch(w.name) for w in record.weights) else None

    def _ensure(
        self,
        name: str,
        kind: VariantKind,
        cause: str,
        start: SliceStart,
        sample: Mapping[str, Observed] | None,
    ) -> VariantRecord:
        record = self._stored(name)
        if record is None:
            with self._cache.new_file() as file:
                weights = WeightWriter(self._cache, file, self._tensors)
                engine = partial(_engine_for, self._target, self._source.options.precision)
                tools = Toolchain(engine, _fold_on_host, weights, self._progress)
                compiled = compile_slice(self._subject, start, sample, tools)
                host = build_segment(compiled.host.model) if compiled.host else None
                files = weights.finish()
            record = VariantRecord(
                kind, cause, compiled.variant, compiled.code, files, host, _raw(compiled.kernels)
            )
            self._cache.write(name, record)
            self.compiled = True
        self.files.update((name, *(file.name for file in record.weights)))
        return record


def _engine_for(target: Target, precision: Precision, sizes: SizeContext) -> Engine:
    if isinstance(target, GpuTarget):
        return CudaEngine(target, precision, sizes)
    return CpuEngine(target, precision, sizes)


def _raw(value: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.msgpack.encode(value))


def _port(spec: TensorSpec, ranges: tuple[tuple[int, int | None], ...] | None) -> Port:
    if ranges is None:
        return Port(spec.name, spec.dtype, spec.shape)
    declared = spec.shape or (None,) * len(ranges)
    shape = (
        low if low == high and not isinstance(size, int) else size
        for size, (low, high) in zip(declared, ranges, strict=True)
    )
    return Port(spec.name, spec.dtype, tuple(shape), tuple((low, high) for low, high in ranges))


def _fold_on_host(partition: HostPartition) -> Mapping[str, object]:
    values: dict[str, object] = {}
    try:
        HostSession(build_segment(partition.model), threads=1).run(values)
    except RunError as error:
        raise ModelError(
            f"A node with constant inputs cannot be computed. {error.detail}"
        ) from error
    return {port.name: values[port.name] for port in partition.outputs}


def _node_record(node: SourceNode) -> NodeRecord:
    proto = node.proto
    attributes = {attribute.name: _attribute_text(attribute) for attribute in proto.attribute}
    return NodeRecord(node.name, proto.op_type, attributes, tuple(proto.input), tuple(proto.output))


def _attribute_text(attribute: onnx.AttributeProto) -> str:
    if attribute.HasField("t"):
        return f"a tensor of shape {list(attribute.t.dims)}"
    if attribute.HasField("g"):
        return f"a graph of {len(attribute.g.node)} nodes"
    value = onnx.helper.get_attribute_value(attribute) if attribute.type else ""
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return text if len(text) <= _LONGEST_ATTRIBUTE else text[:_LONGEST_ATTRIBUTE] + "..."
