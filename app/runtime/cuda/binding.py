"""Runs a variant's tasks on a GPU: by plain launches at first, and as one graph once they recur."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from app.compiler.dtypes import NATIVE, Array
from app.compiler.plan import Action, KernelCall, Memory
from app.engines.cuda.images import LARGEST_EXTENT, LIMIT_BIAS, RECORD_WORDS
from app.errors import InputError, LimitError, RunError
from app.runtime.cuda import tuning
from app.runtime.cuda.code import GpuCode
from app.runtime.cuda.gpu import Copy, GpuBytes, KernelRun, Step
from app.runtime.cuda.lanes import GraphKey, Lane
from app.runtime.cuda.transit import Transit
from app.runtime.loaded import Binding, KernelError, LoadedVariant
from app.runtime.placement import RunMemory

if TYPE_CHECKING:
    from app.runtime.cuda.device import CudaDevice

PLAIN_RUNS = 3
"""Before sizes that can vary are captured."""


class CudaBinding(Binding):
    """All the bytes that it is given are the GPU's."""

    def __init__(
        self, device: CudaDevice, loaded: LoadedVariant, sizes: Sequence[int], is_main: bool
    ) -> None:
        super().__init__(loaded, sizes, is_main)
        self._device, self._sizes = device, sizes
        self._code = code = cast(GpuCode, loaded.library)
        self._calls = [task.call for task in self._tasks if task.call]
        self._check_sizes()
        sites = [[call.sites[n] for n in code.images[call.code].sites] for call in self._calls]
        self._transit = Transit(loaded.plan, sizes, sites, is_main)
        device.check_run(self.features + self._transit.bytes)
        self._choices = [self._choose(call) for call in self._calls]
        self._key = repr((is_main, sizes))
        self._plain_runs = PLAIN_RUNS if loaded.variant.symbols or not is_main else 0

    def _check_sizes(self) -> None:
        buffers, sizes = self.loaded.plan.buffers, self._sizes
        for call in self._calls:
            used = (buffers[number] for number in call.buffers)
            counts = [sizes[each.bytes] // NATIVE[each.dtype].itemsize for each in used]
            if (largest := max(*counts, *(sizes[slot] for slot in call.extents))) > LARGEST_EXTENT:
                raise InputError(
                    f"The kernel for {buffers[call.buffers[0]].name!r} would index {largest:,} "
                    f"elements, and on a GPU the limit is {LARGEST_EXTENT:,}. Send smaller inputs.",
                    "run_too_large",
                )

    def _choose(self, call: KernelCall) -> int:
        code, device = self._code, self._device
        image = code.images[call.code]
        if image.tolerance is not None and call.code not in code.measured:
            lane = device.lanes.borrow()
            try:
                with suppress(LimitError):  # a measurement is not worth an unload
                    code.measured[call.code] = tuning.fastest(
                        image, device.target, device.cache, lane.queue, partial(self._trials, call)
                    )
            finally:
                device.lanes.give_back(lane)
        usual = code.usual(call.code, [self._sizes[slot] for slot in call.extents], device.target)
        return code.measured.get(call.code, usual)

    def _trials(self, call: KernelCall) -> list[KernelRun]:
        """Each candidate, on the real weights and on made-up activations."""
        image, memory = self._code.images[call.code], {}
        for number in set(call.buffers):
            buffer = self.loaded.plan.buffers[number]
            if buffer.memory == Memory.CONST:
                memory[number] = self._locate(number, {})
            else:
                memory[number] = self._device.allocate(self._sizes[buffer.bytes])
                memory[number].write(tuning.made_up(buffer.dtype, len(memory[number])))
        records = self._device.allocate(8 * RECORD_WORDS * len(image.sites))
        pointers = [*map(memory.__getitem__, call.buffers), records]
        return [self._kernel(call, choice, pointers) for choice in range(len(image.candidates))]

    def _kernel(self, call: KernelCall, choice: int, pointers: Sequence[GpuBytes]) -> KernelRun:
        candidate, function = self._code.candidate(call.code, choice)
        programs = candidate.programs([self._sizes[slot] for slot in call.extents])
        symbols = [self._sizes[slot] for slot in call.symbols[: candidate.sizes]]
        return KernelRun(candidate, function, programs, pointers, symbols)

    def _locate(self, number: int, homes: dict[Memory, GpuBytes]) -> GpuBytes:
        buffer = self.loaded.plan.buffers[number]
        start = self._transit.starts.get(number, self._sizes[buffer.offset])
        is_weight = buffer.memory == Memory.CONST
        home = self.loaded.weights[buffer.block] if is_weight else homes[buffer.memory]
        return cast(GpuBytes, home)[start : start + self._sizes[buffer.bytes]]

    def _steps(self, lane: Lane, features: GpuBytes) -> list[Step]:
        """One for each task."""
        homes = dict.fromkeys((Memory.INPUT, Memory.OUTPUT), lane.transit)
        homes |= {Memory.REFRESHABLE: features, Memory.FIXED: cast(GpuBytes, self.loaded.fixed)}
        kernels = zip(self._choices, self._transit.records, strict=True)
        spans = {Action.COPY_IN: self._transit.inward, Action.COPY_OUT: self._transit.outward}
        steps = []
        for task in self._tasks:
            work: Copy | KernelRun | None = None
            if task.call:
                choice, records = next(kernels)
                pointers = [self._locate(number, homes) for number in task.call.buffers]
                work = self._kernel(task.call, choice, [*pointers, lane.transit[records]])
            elif span := spans.get(task.action):
                places = lane.transit.address + span.start, lane.staging.ctypes.data + span.start
                work = Copy(*places, len(span), task.action == Action.COPY_IN)
            steps.append(Step(work, task.stream, task.after))
        return steps

    def run(
        self, arrays: list[Array], values: dict[str, Any], memory: RunMemory | None = None
    ) -> None:
        if not self._calls:  # all outputs are empty
            values.update((name, np.empty(shape, dtype)) for name, _, shape, dtype in self._outputs)
            return
        given = cast(GpuBytes | None, memory and memory.refreshable)
        base = given if given and len(given) >= self.features else None
        lane = self._device.lanes.borrow()
        try:
            lane.reserve(0 if base else self.features, self._transit.bytes)
            self._transit.fill(lane.staging, arrays)
            key = (self._code.number, self._key, base.address if base else 0)
            if replay := lane.graphs.get(key):
                replay()
            else:
                self._launch(lane, base or lane.features, key)
            if failure := self._transit.failure(lane.staging):
                node, value, limit = failure
                raise KernelError(node, value, limit - LIMIT_BIAS)
            for (name, _, shape, dtype), start in zip(
                self._outputs, self._transit.outputs, strict=True
            ):
                values[name] = np.ndarray(shape, dtype, lane.staging, start).copy()
        finally:
            self._device.lanes.give_back(lane)

    def _launch(self, lane: Lane, features: GpuBytes, key: GraphKey) -> None:
        steps = self._steps(lane, features)
        lane.queue.play(steps)
        if self._plain_runs:
            self._plain_runs -= 1
            return
        try:
            lane.remember(key, lane.queue.capture(steps))
        except (LimitError, RunError) as error:  # this run has its answer all the same
            self._plain_runs = -1
            logging.getLogger("graphkiln").warning("A graph could not be captured. %s", error)

    def capture(self) -> None:
        """Ahead of the first request, by a run on zeros."""
        lengths = self._transit.input_bytes
        with suppress(KernelError):
            ports = range(len(self.loaded.variant.patterns))
            self.run([np.zeros(lengths.get(port, 0), np.uint8) for port in ports], {})

    def time_tasks(self, inputs: Sequence[Array]) -> list[float]:
        lane, times = self._device.lanes.borrow(), []
        try:
            lane.reserve(self.features, self._transit.bytes)
            self._transit.fill(lane.staging, inputs)
            for step in self._steps(lane, lane.features) if self._calls else ():
                if isinstance(step.work, KernelRun):
                    times.append(lane.queue.time(step.work))
                else:
                    lane.queue.play([Step(step.work)])
        finally:
            self._device.lanes.give_back(lane)
        return times
