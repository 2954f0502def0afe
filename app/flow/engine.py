"""A running flow: stations wired from its feed to its outputs."""

import asyncio
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from app.compiler.signature import Signature
from app.errors import InputError, RunError
from app.flow.errors import combined
from app.flow.function_runner import FunctionRunner, Surroundings
from app.flow.graph_runner import GraphRunner, Program
from app.flow.hosts import Hosts
from app.flow.memory import Shares
from app.flow.placement import Placement
from app.flow.plan import FEED, GraphUse, Plan, Stage, source_of, value_name
from app.flow.repeats import held_values, holding_of, stand_in
from app.flow.station import Scheduler, Source, Station
from app.flow.transactions import Call, Transaction, Values, new_id, renamed
from app.flow.work import Runner, StageStats
from app.runtime.inputs import check_inputs
from app.workers.cluster import Device
from app.workers.tensors import Tensor, size_of, value_of


@dataclass(frozen=True)
class Resources:
    """What a flow shares with the flows that it invokes."""

    programs: dict[str, list[Program]]
    """For each graph stage, one for each instance."""
    placement: Placement
    hosts: Hosts
    shares: dict[Device, Shares]
    max_bytes: int
    stats: dict[str, StageStats] = field(default_factory=dict)


class Engine:
    """Making one starts the processes of its functions."""

    def __init__(self, plan: Plan, resources: Resources, *, invoked: bool = False) -> None:
        self.plan = plan
        self.open = 0
        """Transactions that have been submitted and are not complete."""
        self.open_bytes = 0
        self._idle: asyncio.Future[None] | None = None
        self.waiting: deque[tuple[Transaction, Values | None]] = deque()
        self._resources = resources
        self._held = held_values(plan, invoked=invoked)
        self._values = {spec.name: value_name(FEED, spec.name) for spec in plan.signature.inputs}
        self._accepted: list[tuple[str, str, tuple[int, ...]]] | None = None
        self._order: list[int] = []
        """Where the first stage's inputs lie in the accepted layout."""
        self._invoked: list[Engine] = []
        self._by_optional_inputs: dict[tuple[str, ...], Engine] = {}
        self._functions: list[FunctionRunner] = []
        scheduler = Scheduler()
        self._feed = Source(scheduler, self._admit)
        groups = resources.placement.groups(plan)
        self._stations = [Station(group, scheduler, resources.max_bytes) for group in groups]
        sources = {stage.name: each.source for each in self._stations for stage in each.stages}
        sources[FEED] = self._feed
        for station in self._stations:
            station.connect(sources)
        self._ends = self._connect_outputs(sources)
        for station in self._stations:
            for stage in station.stages:
                resources.stats.setdefault(stage.name, StageStats())
            station.runners = self._runners(station)
        self._chain = self._sole_chain()

    def _sole_chain(self) -> GraphRunner | None:
        station, *others = self._stations
        runner, *instances = station.runners
        plain = not (others or instances or station.stage.batch or self._feed.outputs)
        return runner if plain and isinstance(runner, GraphRunner) else None

    def _connect_outputs(self, sources: dict[str, Source]) -> int:
        """A transaction is complete when the last message of every source has come here."""
        for source in set(sources.values()):
            outputs = [
                (name, value)
                for name, value in self.plan.outputs.items()
                if sources[source_of(value)] is source
            ]
            if outputs or not source.receivers:
                source.outputs = partial(self._collect, outputs)
        return sum(source.outputs is not None for source in set(sources.values()))

    def _runners(self, station: Station) -> list[Runner]:
        stage, resources = station.stage, self._resources
        instances = range(stage.node.instances)
        if isinstance(stage.work, GraphUse):
            taken = {value for _, needed in station.source.receivers for value in needed}
            taken.update(self.plan.outputs.values())
            wanted = {value for each in station.stages for value in each.values} & taken
            return [
                GraphRunner(
                    station.stages,
                    [resources.programs[each.name][instance] for each in station.stages],
                    wanted,
                    self._held,
                    resources.stats,
                    station.source.wake,
                )
                for instance in instances
            ]
        invoked = {
            key: Engine(plan, resources, invoked=True) for key, plan in stage.invokes.items()
        }
        self._invoked += invoked.values()
        invoke = partial(_invoke, stage, invoked)
        around = Surroundings(
            station,
            resources.stats[stage.name],
            resources.hosts,
            resources.shares,
            invoke,
            holding_of(stage, self._held),
        )
        runners = [FunctionRunner(around, instance) for instance in instances]
        self._functions += runners
        return list(runners)

    def stations(self) -> Iterator[Station]:
        yield from self._stations
        for engine in self._invoked:
            yield from engine.stations()

    def functions(self) -> Iterator[FunctionRunner]:
        yield from self._functions
        for engine in self._invoked:
            yield from engine.functions()

    async def started(self) -> None:
        """Wait for every function's process, and report all that cannot start."""
        outcomes = [await asyncio.shield(runner.started) for runner in self.functions()]
        if errors := [error for error in outcomes if error]:
            raise combined(errors)

    async def idle(self) -> None:
        """Wait until nothing is under way, not even an invocation that was given up."""
        while self.open:
            self._idle = asyncio.Future()
            await self._idle
        for engine in self._invoked:
            await engine.idle()

    def close(self) -> None:
        for runner in self.functions():
            runner.close()

    def follow_devices(self) -> None:
        """A device has come, failed or recovered."""
        for station in self.stations():
            for runner in station.runners:
                runner.follow_devices()
            station.source.wake()

    def wake(self) -> None:
        """Something outside has made room, or has given a transaction up."""
        for station in self._stations:
            if station.paused:
                station.source.wake()

    def select_engine(self, inputs: list[Tensor]) -> "Engine":
        """An invoked graph has an engine for each set of optional inputs, on the same program."""
        signature = self.plan.signature
        if len(inputs) <= len(signature.inputs):
            return self
        sent = {tensor.name for tensor in inputs}
        names = tuple(spec.name for spec in signature.optional_inputs if spec.name in sent)
        if not names:
            return self
        if names not in self._by_optional_inputs:
            engine = Engine(self.plan.connect_optional_inputs(names), self._resources, invoked=True)
            self._by_optional_inputs[names] = engine
            self._invoked.append(engine)
        return self._by_optional_inputs[names]

    def check(self, inputs: list[Tensor]) -> None:
        layout = [(tensor.name, tensor.dtype, tensor.shape) for tensor in inputs]
        if layout != self._accepted:
            check_inputs(self.plan.signature, {tensor.name: stand_in(tensor) for tensor in inputs})
            places = {self._values[tensor.name]: index for index, tensor in enumerate(inputs)}
            self._order = [places[value] for value in self._stations[0].stage.inputs.values()]
            self._accepted = layout

    def check_some(self, inputs: list[Tensor]) -> None:
        given = {tensor.name: value_of(tensor) for tensor in inputs}
        specs = tuple(spec for spec in self.plan.signature.inputs if spec.name in given)
        check_inputs(Signature(specs, ()), given)

    def submit(self, transaction: Transaction, inputs: list[Tensor] | None) -> None:
        """Enter all of the inputs at once, as soon as each of their queues has room."""
        values = None
        if inputs is None:
            self.open += 1
        else:
            transaction.input_bytes = size_of(inputs)
            self._enter(inputs, transaction.input_bytes)
            values = {self._values[tensor.name]: tensor for tensor in inputs}
        self.waiting.append((transaction, values))
        self._feed.wake()

    def withdraw(self, transaction: Transaction) -> bool:
        """Take back a transaction, unless it has been admitted."""
        for index, (waiting, _) in enumerate(self.waiting):
            if waiting is transaction:
                del self.waiting[index]
                self._leave(transaction.input_bytes)
                return True
        return False

    async def call(self, call: Call, inputs: list[Tensor]) -> Values:
        self.submit(call, inputs)
        try:
            return await call.answer
        except asyncio.CancelledError:
            call.fail(RunError("Its caller has left."))
            self.wake()
            raise

    async def run(self, inputs: list[Tensor], size: int, priority: int) -> Values:
        """A call that is never cancelled. One chain of graphs with room needs no transaction."""
        chain, station = self._chain, self._stations[0]
        if chain is None or chain.load >= chain.window or station.queue:
            return await self.call(Call(new_id(), priority), inputs)
        self._enter(inputs, size)
        station.taken += 1
        try:
            values = await chain.run(list(map(inputs.__getitem__, self._order)), priority)
        finally:
            self._leave(size)
            if station.has_waiting:
                station.source.wake()
        outputs = {}
        for name, value in self.plan.outputs.items():
            tensor = values[value]
            outputs[name] = tensor if tensor.name == name else renamed(tensor, name)
        return outputs

    def _enter(self, inputs: list[Tensor], size: int) -> None:
        self.check(inputs)
        self.open += 1
        self.open_bytes += size

    def _admit(self) -> None:
        while self.waiting and self._feed.has_room():
            transaction, values = self.waiting.popleft()
            transaction.admitted()
            self._feed.send(transaction, values, True)

    def _collect(
        self,
        ports: list[tuple[str, str]],
        transaction: Transaction,
        values: Values | None,
        last: bool,
    ) -> None:
        if values:
            outputs = {
                name: renamed(values[value], name) for name, value in ports if value in values
            }
            if last:
                transaction.sole_outputs |= outputs
            elif outputs:
                transaction.deliver(outputs)
        transaction.ended_sources += last
        if transaction.ended_sources == self._ends:
            transaction.complete()
            self._leave(transaction.input_bytes)

    def _leave(self, size: int) -> None:
        self.open -= 1
        self.open_bytes -= size
        if self._idle and not self.open and not self._idle.done():
            self._idle.set_result(None)


async def _invoke(
    stage: Stage, engines: dict[str, Engine], key: str, inputs: list[Tensor], cause: Transaction
) -> list[Tensor]:
    if key not in engines:
        raise RunError(f"the function invokes {key!r:.80}, but the stage binds {list(engines)}.")
    engine = engines[key].select_engine(inputs)
    try:
        engine.check(inputs)
    except InputError as error:
        raise RunError(f"invoking {stage.name}/{key}: {error.detail}", error.code) from None
    return list((await engine.call(Call(cause.id, cause.priority), inputs)).values())
