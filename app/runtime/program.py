"""A compiled graph on a device: loads it, and takes each request through its slices."""

from collections.abc import Callable, Mapping, Set
from functools import partial
from typing import Any

import numpy as np

from app.compiler.batching import FIXED_BATCH_SIZE, NOT_BATCHABLE
from app.compiler.signature import TensorSpec
from app.errors import InputError, RunError
from app.runtime.budget import BudgetFullError
from app.runtime.cache import CompileCache
from app.runtime.device import Device
from app.runtime.execution import finish_slice, run_slices
from app.runtime.inputs import batch_limits, check_inputs, check_request, gear_of
from app.runtime.inspection import Inspector
from app.runtime.jit import GraphSource, NeedsCompile, VariantRequest
from app.runtime.loaded import KernelError, room_for, view_of
from app.runtime.optional_inputs import OptionalInputs
from app.runtime.placement import Placement, RunMemory
from app.runtime.records import GraphRecord, graph_key, graph_name
from app.runtime.references import check_first_load
from app.runtime.reports import DebugDump, DebugFlag, NodeReport, Summary, TaskDetail
from app.runtime.routes import Leg
from app.runtime.slices import Choice, Context
from app.runtime.spans import Bytes
from app.system import return_free_memory


class Program:
    """Never compiles: where code is missing it raises NeedsCompile. Threads may share it."""

    def __init__(
        self,
        source: GraphSource,
        cache: CompileCache,
        device: Device,
        on_hot: Callable[[VariantRequest], None] | None = None,
        cache_hit: bool = False,
    ) -> None:
        key, options = graph_key(source, device.target), source.options
        record = cache.read(graph_name(key), GraphRecord)
        if record is None or not all(map(cache.touch, record.variants)):
            raise NeedsCompile(None)
        self.signature, self.needs = record.signature, record.product.needs
        self._record, self._options, self._device = record, options, device
        self._context = Context(key, options, cache, Placement(device, record), on_hot)
        self._first = self._context.slice_at(record.start)
        self._first.check = partial(check_request, self.signature, options)
        self._optional_inputs = OptionalInputs(record, self._context)
        self._inspector = Inspector(record, self._context, cache_hit)
        self._input_count = len(self.signature.inputs)
        self._outputs = [spec.name for spec in self.signature.outputs]
        self._defaults: dict[str, Any] = {}
        for name, image in options.image_inputs.items():
            self._defaults |= image.parameters(name)
        self.max_batch, self.batch_sizes = batch_limits(options)
        """The most rows that a batch may have, and any set that its rows must be in."""

    def place(self, const: Bytes | None, fixed: Bytes | None) -> None:
        """Unload, and from now on keep the weights and Init's results in these bytes."""
        self.unload()
        self._context.placement = Placement(self._device, self._record, const, fixed)

    def load(self) -> None:
        """Run Init for each variant that was compiled ahead. If that fails, none stays loaded."""
        self._device.budget.check(self._context.placement.device_bytes, "Loading this graph")
        with self._context.lock:
            try:
                if not self._load_all().issuperset(self._record.variants):
                    raise NeedsCompile(None)
                if self._device.engine != "cpu":
                    self._check_against_cpu()
            except Exception:
                self.unload()
                raise

    def _check_against_cpu(self) -> None:
        context = self._context
        hits = {entry: entry.hits for piece in context.slices.values() for entry in piece.entries}
        try:
            check_first_load(
                context.key, context.cache, self.signature, self._options.precision, self.run
            )
        finally:  # it was no request
            for piece in context.slices.values():
                piece.last = None
                for entry in piece.entries:
                    entry.hits = hits.get(entry, 0)

    def _load_all(self) -> set[str]:
        pending, loaded = [self._first], set()
        for piece in pending:
            piece.read_ahead()
            for entry in piece.entries:
                if entry.stays and piece.load(entry):
                    loaded.add(entry.name)
                    successors = map(self._context.slice_at, entry.generic.successors)
                    pending += [successor for successor in successors if successor not in pending]
        return loaded

    def unload(self) -> None:
        with self._context.lock:
            for piece in self._context.slices.values():
                piece.unload()
            self._optional_inputs.unload()
            self._context.placement.forget_content()
        self._device.release_scratch()
        return_free_memory()

    def close(self) -> None:
        """After the last unload. Its slices refer back to it, and would wait for the collector."""
        with self._context.lock:
            self._context.slices.clear()

    def run(
        self, inputs: Mapping[str, Any], batched: bool = False, memory: RunMemory | None = None
    ) -> dict[str, Any]:
        """With `batched`, the inputs are several requests stacked, which must not interact."""
        values, first = {**self._defaults, **inputs}, self._first
        if len(values) != self._input_count:
            if batched:
                check_inputs(self.signature, values)
                raise InputError(
                    "These requests cannot be batched: they send optional inputs.", NOT_BATCHABLE
                )
            first = self._optional_inputs.select_slice(values)
        try:
            choice, arrays = first.choose(values, batched)
        except KeyError:
            check_inputs(self.signature, values)
            raise
        if batched:
            self._check_batch(choice, memory)
        try:
            choice.binding.run(arrays, values, memory)
            if not choice.is_plain:
                finish_slice(choice, values, memory)
            if choice.following:
                run_slices(choice.following, values, memory)
        except KernelError as error:
            raise RunError(f"{self._inspector.node_label(error.node)}: {error}.") from None
        except BudgetFullError as full:
            self._device.budget.check(self._context.placement.device_bytes + full.size, "This run")
            raise
        if memory:
            _deliver(values, memory)
        outputs = {}
        for name in self._outputs:
            outputs[name] = values[name]
        return outputs

    def _check_batch(self, choice: Choice, memory: RunMemory | None) -> None:
        """A gear has no batch size to reason about, so a generic variant vouches for it."""
        generic = self._first.generic_for(choice)
        reason = generic.not_batchable if generic else "no generic variant accepts their shapes"
        given = memory.refreshable if memory else None
        if given is not None and len(given) < choice.binding.features:
            reason = "together they need more than the graph's memory base has"
        if reason and reason != FIXED_BATCH_SIZE:
            raise InputError(f"These requests cannot be batched: {reason}.", NOT_BATCHABLE)

    def adopt(self, request: VariantRequest | None) -> None:
        """Take up what was compiled for a request. A missing variant is found when it is needed."""
        if request and request.specialized:
            with self._context.lock:
                self._context.slice_at(request.start).adopt_specialized(request)

    def report_last_shapes(self) -> None:
        """Treat the shapes of the last run as hot."""
        for piece in list(self._context.slices.values()):
            if last := piece.last:
                piece.report_hot(last)

    @property
    def batchable(self) -> bool:
        return self._inspector.not_batchable() is None

    @property
    def last_gear(self) -> int | None:
        last = self._first.last
        if last is None:
            return None
        ports = zip(self._first.start.ports, last.seen, strict=True)
        return gear_of(self._options, {port.name: seen.shape for port, seen in ports})

    def gear_outputs(self) -> list[tuple[TensorSpec, ...]]:
        return [self._inspector.gear_outputs(number) for number in range(len(self._options.gears))]

    def legs(self) -> list[Leg]:
        """The variants that answered last, or else the generic ones."""
        return self._inspector.route()[0]

    def summary(self) -> Summary:
        return self._inspector.summary()

    def debug(self, flags: Set[DebugFlag]) -> DebugDump:
        return self._inspector.debug(flags)

    def node(self, name_or_id: str) -> NodeReport:
        return self._inspector.node(name_or_id)

    def task(self, number: int) -> TaskDetail:
        return self._inspector.task(number)


def _deliver(values: dict[str, Any], memory: RunMemory) -> None:
    """Copy the outputs that no kernel wrote to the bytes that were given for them."""
    for name, room in memory.outputs.items():
        result = values[name]
        if not isinstance(room, np.ndarray):
            content = np.ascontiguousarray(result).reshape(-1).view(np.uint8)
            room_for(room, name, result.shape, result.dtype).write(content)
        elif not np.may_share_memory(result, room):
            values[name] = view_of(room, name, result.shape, result.dtype)
            values[name][...] = result
