"""Runs a stage's graph, or several in a row with one call to the executor."""

import asyncio
from collections.abc import Callable, Collection
from functools import partial
from typing import Protocol

import msgspec

from app.compiler.batching import NOT_BATCHABLE
from app.errors import GraphkilnError
from app.flow.errors import at_stage
from app.flow.plan import GraphUse, Stage
from app.flow.repeats import remade_by
from app.flow.transactions import Values, renamed
from app.flow.work import StageStats, Work
from app.workers import messages
from app.workers.cluster import Device
from app.workers.errors import DeviceDownError
from app.workers.messages import Chain, ChainStep, Ran, Relayed, Reply, Route
from app.workers.tensors import Tensor

_WINDOW = 32
"""Enough runs in an executor for it to batch them and to use every core."""


class Program(Protocol):
    """A graph that is deployed on some devices."""

    @property
    def number(self) -> int:
        """In every executor."""

    def devices(self) -> Collection[Device]:
        """Those that get its work now."""

    def pick(self) -> Device:
        """The least loaded of those. Raises DeviceDownError."""

    def open_on(self, device: Device) -> None: ...

    async def run(
        self,
        device: Device,
        inputs: list[Tensor],
        priority: int,
        held: tuple[int, ...],
        batched: bool,
    ) -> Ran:
        """Compiles whatever the run turns out to need."""


class GraphRunner:
    healthy = True

    def __init__(
        self,
        stages: list[Stage],
        programs: list[Program],
        outputs: set[str],
        held: set[str],
        stats: dict[str, StageStats],
        wake: Callable[[], None],
    ) -> None:
        self.load = 0
        self._stages = stages
        self._programs = programs
        self._opened: set[Device] = set()
        slots = _slots(stages)
        self._outputs = {name: slot for name, slot in slots.items() if name in outputs}
        self._held = tuple(n for n, name in enumerate(self._outputs) if name in held)
        self._held_of_last = tuple(n for n, name in enumerate(stages[-1].values) if name in held)
        self._stats = [stats[stage.name] for stage in stages]
        self._wake = wake
        self._tasks: set[asyncio.Task[None]] = set()
        self._chainable = isinstance(stages[0].work, GraphUse) and stages[0].work.chainable
        self._steps = _steps(stages, programs)
        self._route, self._batched_route = (
            msgspec.msgpack.encode(Route(self._steps, list(self._outputs.values()), batched))
            for batched in (False, True)
        )
        self.follow_devices()

    def follow_devices(self) -> None:
        self.window = self._stages[0].window(_WINDOW * max(len(self._programs[0].devices()), 1))

    def submit(self, work: Work) -> None:
        self.load += 1
        inputs = list(work.parts[0].values())
        route = self._batched_route if work.batched else self._route
        if reply := self._call(inputs, work.transaction.priority, route):
            reply.add_done_callback(partial(self._replied, work))
        else:
            self._start_slowly(work)

    async def run(self, inputs: list[Tensor], priority: int) -> Values:
        """For a caller that has no use for a transaction, and is never cancelled.

        Afterwards the caller wakes the station, if that has anything waiting.
        """
        self.load += 1
        try:
            reply = self._call(inputs, priority, self._route)
            values = self._values(await reply) if reply else None
            return await self._run_slowly(inputs, priority) if values is None else values
        finally:
            self.load -= 1

    def _release(self) -> None:
        self.load -= 1
        self._wake()

    def _call(
        self, inputs: list[Tensor], priority: int, route: bytes
    ) -> asyncio.Future[Reply] | None:
        """None if it must go the slow way."""
        if not self._chainable:
            return None
        try:
            device = self._programs[0].pick()
        except DeviceDownError:
            return None
        if device not in self._opened:
            self._opened.add(device)
            for each in self._programs:
                each.open_on(device)
        executor, program = device.executor, self._steps[0].program
        return executor.call(
            Chain(executor.next_id(), program, inputs, route, priority, self._held)
        )

    def _values(self, reply: Reply) -> Values | None:
        """None if a step has missed its code, or the device has gone down."""
        if isinstance(reply, Relayed):
            for stats, busy_ns in zip(self._stats, reply.busy_ns, strict=False):
                stats.runs += 1
                stats.busy_ns += busy_ns
            if reply.fault:
                raise self._failure(len(reply.busy_ns), reply.fault.error())
            return dict(zip(self._outputs, reply.outputs, strict=True))
        if isinstance(reply, messages.CallFailed) and reply.fault.code != DeviceDownError.code:
            self._stats[0].failures += 1  # The executor ended, in one of the steps.
            raise at_stage(" -> ".join(stage.name for stage in self._stages), reply.fault.error())
        return None

    def _failure(self, step: int, error: Exception) -> GraphkilnError:
        failure = at_stage(self._stages[step].name, error)
        self._stats[step].failures += failure.code != NOT_BATCHABLE
        return failure

    def _replied(self, work: Work, replied: asyncio.Future[Reply]) -> None:
        try:
            values = self._values(replied.result())
        except GraphkilnError as error:
            work.fail(error)
        else:
            if values is None:
                self._start_slowly(work)
                return
            self._finish(work, values)
        self._release()

    def _finish(self, work: Work, values: Values) -> None:
        if self._held:
            inputs = list(work.parts[0].values())
            remade_by(values, partial(self._run_slowly, inputs, work.transaction.priority))
        work.finish(values)

    def _start_slowly(self, work: Work) -> None:
        async def finish() -> None:
            inputs = list(work.parts[0].values())
            try:
                values = await self._run_slowly(
                    inputs, work.transaction.priority, self._held_of_last, work.batched
                )
                self._finish(work, values)
            except GraphkilnError as error:
                work.fail(error)
            self._release()

        task = asyncio.create_task(finish())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _run_slowly(
        self,
        inputs: list[Tensor],
        priority: int,
        held_of_last: tuple[int, ...] = (),
        batched: bool = False,
    ) -> Values:
        """A call for each stage, so that what one misses can be compiled."""
        values, index, device = list(inputs), 0, None
        while index < len(self._steps):
            step = self._steps[index]
            given = [renamed(values[slot], port) for port, slot in step.inputs]
            held = held_of_last if step is self._steps[-1] else ()
            try:
                device = device or self._programs[0].pick()
                ran = await self._programs[index].run(
                    device, given, step.priority or priority, held, batched
                )
            except Exception as error:
                if device and not device.healthy:
                    device = None
                    continue
                raise self._failure(index, error) from None
            self._stats[index].runs += 1
            self._stats[index].busy_ns += ran.infer_ns * ran.executions
            values += ran.outputs
            index += 1
        return {name: values[slot] for name, slot in self._outputs.items()}


def _slots(stages: list[Stage]) -> dict[str, int]:
    """Where each value lies in the list of a chain's inputs and then of each step's outputs."""
    names = [*stages[0].inputs.values(), *(value for stage in stages for value in stage.values)]
    return {name: slot for slot, name in enumerate(names)}


def _steps(stages: list[Stage], programs: list[Program]) -> list[ChainStep]:
    slots, steps = _slots(stages), list[ChainStep]()
    for stage, program in zip(stages, programs, strict=True):
        # The first goes by position: two ports of one value differ once one of them is batched.
        inputs = [
            (port, slots[value] if steps else position)
            for position, (port, value) in enumerate(stage.inputs.items())
        ]
        steps.append(ChainStep(program.number, inputs, stage.node.priority))
    return steps
