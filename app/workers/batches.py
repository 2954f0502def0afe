"""In the executor: runs requests, several as one where each still gets its own answer."""

import time
from collections.abc import Hashable
from typing import Any

import numpy as np

from app.runtime.jit import NeedsCompile
from app.runtime.program import Program
from app.workers.messages import Ran, Reply, Run
from app.workers.slots import Slot, failure
from app.workers.state import State
from app.workers.tensors import Tensor, container_of, row_size, size_of, tensor_of, value_of
from app.workers.wired_runs import run_wired


class Waiting:
    """A request that has reached the executor."""

    __slots__ = ("arrived", "group", "instances", "rows", "run", "size", "slot", "stacked", "state")

    def __init__(self, run: Run, slot: Slot, arrived: int) -> None:
        self.run = run
        self.slot = slot
        self.arrived = arrived
        self.size = size_of(run.inputs)
        self.stacked = False
        """Whether it is several requests already."""
        wiring = run.wiring
        self.rows = (
            rows_of(run.inputs) if slot.batching and not (wiring and wiring.is_private) else 0
        )
        """The length of axis 0 in all its inputs; 0 if it must run alone."""
        layout = [(t.name, t.dtype, t.shape[1:]) for t in run.inputs] if self.rows else ()
        self.group: Hashable = (run.priority, run.program, *layout)
        """Only requests of one group may form a batch."""
        self.state: State | None = None
        self.instances = slot.instances
        """It may start while its program has fewer runs in flight than this."""
        if wiring:
            self.group = (self.group, wiring.variables, wiring.refreshable)
            self.state = slot.residency.states.enter(wiring.sequence) if wiring.sequence else None
            self.instances = 1 if wiring.refreshable else slot.instances


def rows_of(inputs: list[Tensor]) -> int:
    first = inputs[0].shape[:1] if inputs else ()
    for tensor in inputs:
        if tensor.shape[:1] != first or isinstance(tensor.data, list):
            return 0
    return first[0] if first else 0


def batch_length(group: list[Waiting]) -> int:
    """How many requests from the start of a group fit in one batch; at least one."""
    slot, rows, size, length = group[0].slot, 0, 0, 1
    allowed = slot.batch_sizes
    for count, request in enumerate(group if group[0].rows else (), 1):
        rows += request.rows
        size += request.size
        if size >= slot.batch_bytes or (slot.max_batch is not None and rows > slot.max_batch):
            break
        if allowed is not None and request.rows not in allowed:
            break  # Alone it is refused, so it must not slip through with others.
        if allowed is None or rows in allowed:
            length = count
    return length


def run_batch(batch: list[Waiting]) -> list[Reply]:
    """One reply for each request. If the batch fails they run singly, so a bad one fails alone."""
    try:
        slot = batch[0].slot
        if not slot.loaded:  # On its own, since other runs wait while room is being made.
            slot.residency.with_room(lambda: _load(slot), slot)
        return slot.residency.with_room(lambda: _run(batch), slot)
    except Exception as error:
        if len(batch) == 1:
            return [failure(batch[0].run.id, error)]
        if isinstance(error, NeedsCompile) and error.request:
            batch[0].slot.hot(error.request)
    return [reply for request in batch for reply in run_batch([request])]


def _load(slot: Slot) -> None:
    with slot as program:
        slot.load(program)


def _run(batch: list[Waiting]) -> list[Reply]:
    slot = batch[0].slot
    with slot as program:
        if not slot.loaded:
            slot.load(program)
        started = time.monotonic_ns()
        tensors, rows = batch[0].run.inputs, None
        if len(batch) > 1:
            rows = [request.rows for request in batch]
            tensors = join([request.run.inputs for request in batch], sum(rows))
        inputs = {tensor.name: value_of(tensor) for tensor in tensors}
        joined, busy = time.monotonic_ns(), time.thread_time_ns()
        batched = len(batch) > 1 or batch[0].stacked or batch[0].run.batched
        if wiring := batch[0].run.wiring:
            results = run_wired(slot, program, inputs, wiring, batch[0].state, batched)
        else:
            results = program.run(inputs, batched)
        computed = time.monotonic_ns()
        slot.record(program, size_of(tensors), time.thread_time_ns() - busy)
    placed = wiring.outputs if wiring else ()
    outputs = [_output(program, name, value, name in placed) for name, value in results.items()]
    shares = split(outputs, rows) if rows else [outputs]
    times = joined - started, computed - joined, time.monotonic_ns() - computed
    replies: list[Reply] = []
    for request, share in zip(batch, shares, strict=True):
        if (wanted := request.run.outputs) is not None:
            by_name = {tensor.name: tensor for tensor in share}
            share = [by_name[name] for name in wanted]
        executions = 0 if replies else 1
        replies.append(Ran(request.run.id, share, executions, started - request.arrived, *times))
    return replies


def _output(program: Program, name: str, value: Any, in_region: bool) -> Tensor:
    if in_region:
        return Tensor(name, value.dtype.name, value.shape, memoryview(b""))
    if isinstance(value, np.ndarray):
        return tensor_of(name, value)
    dtype = next(spec.dtype for spec in program.signature.outputs if spec.name == name)
    return container_of(name, dtype, value)


def join(requests: list[list[Tensor]], rows: int) -> list[Tensor]:
    joined = []
    for index, first in enumerate(requests[0]):
        parts: list[Any] = [inputs[index].data for inputs in requests]
        data = memoryview(b"".join(parts))
        joined.append(Tensor(first.name, first.dtype, (rows, *first.shape[1:]), data))
    return joined


def split(outputs: list[Tensor], counts: list[int]) -> list[list[Tensor]]:
    shares: list[list[Tensor]] = [[] for _ in counts]
    rows = sum(counts)
    for output in outputs:
        if output.shape[:1] != (rows,):
            raise ValueError(f"The output {output.name!r} has no batch axis")
        step, start, rest = row_size(output), 0, output.shape[1:]
        for count, share in zip(counts, shares, strict=True):
            end = start + count * step
            shape = (count, *rest)
            share.append(Tensor(output.name, output.dtype, shape, output.content[start:end]))
            start = end
    return shares
