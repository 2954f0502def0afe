"""In the executor: hands the outputs of one graph to the next, without a trip to the server."""

import time
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import lru_cache

import msgspec

from app.workers.batches import Waiting, join, rows_of, split
from app.workers.messages import CallFailed, Chain, Ran, Relayed, Reply, Route, Run
from app.workers.slots import Slot
from app.workers.tensors import Tensor, size_of


@lru_cache(maxsize=1024)
def _route(encoded: bytes) -> Route:
    return msgspec.msgpack.decode(encoded, type=Route)


@dataclass(slots=True)
class _Progress:
    """Of one chain, or of several whose values are stacked."""

    chains: list[Chain]
    rows: list[int]
    """Of each of several."""
    route: Route
    values: list[Tensor]
    busy_ns: list[int]

    def next_run(self) -> Run:
        chain, values = self.chains[0], self.values
        step, inputs = self.route.steps[len(self.busy_ns)], []
        for port, slot in step.inputs:
            value = values[slot]
            inputs.append(Tensor(port, value.dtype, value.shape, value.data))
        priority = step.priority or chain.priority
        return Run(chain.id, step.program, inputs, None, priority, batched=self.route.batched)

    def apart(self) -> list["_Progress"]:
        """The time so far counts for the first."""
        parts = [
            _Progress([chain], [], self.route, values, [0] * len(self.busy_ns))
            for chain, values in zip(self.chains, split(self.values, self.rows), strict=True)
        ]
        parts[0].busy_ns = self.busy_ns
        return parts

    def replies(self) -> list[Reply]:
        outputs = [self.values[slot] for slot in self.route.outputs]
        if not self.rows:
            return [Relayed(self.chains[0].id, outputs, self.busy_ns, None)]
        shares = split(outputs, self.rows)
        busy_ns, idle, replies = self.busy_ns, [0] * len(self.busy_ns), list[Reply]()
        for chain, share in zip(self.chains, shares, strict=True):
            replies.append(Relayed(chain.id, share, idle if replies else busy_ns, None))
        return replies


class Relay:
    """Each step is an ordinary run with its chain's id, so it is queued and batched like any.

    Like chains that arrive together stay stacked for as long as their steps are quick, which saves
    cutting and joining them between steps. They part before any other step, and to repeat one
    that has failed.
    """

    def __init__(self, slots: Mapping[int, Slot]) -> None:
        self._slots = slots
        self._open: dict[int, _Progress] = {}

    def start(self, chains: list[Chain]) -> list[Waiting]:
        groups: dict[Hashable, list[Chain]] = {}
        for chain in chains:
            layout = [(t.dtype, t.shape[1:]) for t in chain.inputs] if len(chains) > 1 else ()
            groups.setdefault((chain.route, chain.priority, *layout), []).append(chain)
        onward: list[Waiting] = []
        for group in groups.values():
            if len(group) > 1 and (stacked := self._stack(group)):
                self._go_on(stacked, onward)
                continue
            for chain in group:
                self._go_on(_Progress([chain], [], _route(chain.route), chain.inputs, []), onward)
        return onward

    def _stack(self, chains: list[Chain]) -> _Progress | None:
        first, rows = chains[0], [rows_of(chain.inputs) for chain in chains]
        if not all(rows):
            return None
        size = size_of(first.inputs) // rows[0] * sum(rows)
        if not _stacks(self._slots[first.program], rows, size):
            return None
        values = join([chain.inputs for chain in chains], sum(rows))
        return _Progress(chains, rows, _route(first.route), values, [])

    def _go_on(self, progress: _Progress, onward: list[Waiting]) -> None:
        run = progress.next_run()
        request = Waiting(run, self._slots[run.program], time.monotonic_ns())
        request.stacked = bool(progress.rows)
        if request.stacked and not _stacks(request.slot, progress.rows, request.size):
            self._part(progress, onward)
        else:
            self._open[run.id] = progress
            onward.append(request)

    def _part(self, progress: _Progress, onward: list[Waiting]) -> None:
        for part in progress.apart():
            self._go_on(part, onward)

    def advance(self, replies: list[Reply]) -> tuple[list[Reply], list[Waiting]]:
        """The replies that are for the server, and the runs that follow from the others."""
        if not self._open:
            return replies, []
        final: list[Reply] = []
        onward: list[Waiting] = []
        for reply in replies:
            progress = self._open.pop(reply.id, None)
            if progress is None:
                final.append(reply)
            elif progress.rows and not _has_rows(reply, sum(progress.rows)):
                self._part(progress, onward)
            elif isinstance(reply, Ran):
                progress.values += reply.outputs
                progress.busy_ns.append(reply.infer_ns * reply.executions)
                if len(progress.busy_ns) < len(progress.route.steps):
                    self._go_on(progress, onward)
                else:
                    final += progress.replies()
            elif isinstance(reply, CallFailed):
                final.append(Relayed(reply.id, [], progress.busy_ns, reply.fault))
            else:
                final.append(reply)
        return final, onward


def _stacks(slot: Slot, rows: list[int], size: int) -> bool:
    """Whether requests of so many rows, and of `size` bytes in all, are one quick batch."""
    if size > slot.quick_bytes or size >= slot.batch_bytes or slot.instances:
        return False
    if slot.batch_sizes is not None and not slot.batch_sizes.issuperset([*rows, sum(rows)]):
        return False
    return slot.max_batch is None or sum(rows) <= slot.max_batch


def _has_rows(reply: Reply, rows: int) -> bool:
    return isinstance(reply, Ran) and rows_of(reply.outputs) == rows
