"""Checks a definition against the graphs, flows and functions that it names, and flattens it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from typing import Protocol

from app.compiler.signature import Signature, TensorSpec
from app.errors import GraphkilnError
from app.flow import ports
from app.flow.definition import Definition, Node, Port, QueueSpec, Target
from app.flow.definition import ports as ports_of
from app.flow.errors import MOST_PROBLEMS, FlowError
from app.flow.functions import declared_outputs, find_function
from app.flow.plan import FEED, GraphUse, Plan, Stage, source_of, value_name
from app.workers.function_messages import FunctionSpec

DEEPEST_NESTING = 16
DEEPEST_INVOKING = 4
MOST_STAGES = 512
MOST_PROCESSES = 64


@dataclass(frozen=True)
class Source:
    """A definition with the path of each file that was uploaded with it."""

    name: str
    definition: Definition
    files: Mapping[str, str]


class Library(Protocol):
    """What a session has. A lookup raises a GraphkilnError that says what is missing."""

    functions_dir: str | None

    def graph(self, target: Target) -> GraphUse: ...

    def flow(self, name: str, number: int | None) -> Source: ...


class _Fatal(Exception):
    """Ends the whole check, where going on could take very long."""


@dataclass(frozen=True)
class _Scope:
    prefix: str
    flows: tuple[str, ...]
    invoked: int


def flatten(source: Source, library: Library) -> Plan:
    """Raises a FlowError that lists every problem."""
    flattener = _Flattener(library)
    try:
        plan = flattener.flow(source, _Scope("", (source.name,), 0))
    except _Fatal as error:
        raise FlowError(str(error)) from None
    if plan is None:
        raise FlowError.listing(flattener.problems)
    functions = (each for each in plan.all_stages() if isinstance(each.work, FunctionSpec))
    if (count := sum(each.node.instances for each in functions)) > MOST_PROCESSES:
        raise FlowError(f"The flow needs {count} processes, and the limit is {MOST_PROCESSES}.")
    return plan


class _Flattener:
    def __init__(self, library: Library) -> None:
        self.library = library
        self.problems: list[str] = []
        self._stages = 0

    def count_stage(self) -> None:
        self._stages += 1
        if self._stages > MOST_STAGES:
            raise _Fatal(f"A flow may have up to {MOST_STAGES} stages, nested ones included.")

    def flow(self, source: Source, scope: _Scope) -> Plan | None:
        before = len(self.problems)
        level = _Level(self, source, scope)
        for name in level.order():
            level.add(name)
        plan = level.finish(sound=len(self.problems) == before)
        return plan if len(self.problems) == before else None

    def nested(self, target: Target, stage: str, scope: _Scope, *, invoked: bool) -> Plan | None:
        flow = target.flow or ""
        inner = _Scope(f"{stage}/", (*scope.flows, flow), scope.invoked + invoked)
        if flow in scope.flows:
            raise _Fatal(f"Stage {stage!r}: flows form a cycle: {' -> '.join(inner.flows)}.")
        if len(scope.flows) > DEEPEST_NESTING:
            raise _Fatal(f"Stage {stage!r}: flows may nest {DEEPEST_NESTING} deep at most.")
        if inner.invoked > DEEPEST_INVOKING:
            raise _Fatal(f"Stage {stage!r}: invoked flows nest {DEEPEST_INVOKING} deep at most.")
        return self.flow(self.library.flow(flow, target.version), inner)

    def invoked(self, target: Target, name: str, scope: _Scope) -> Plan | None:
        """An invoked graph is a flow of one stage."""
        self.count_stage()
        if target.flow is not None:
            plan = self.nested(target, name, scope, invoked=True)
            if plan and (windowed := plan.windowed_stage):
                raise FlowError(f"it cannot be invoked, since {windowed.name!r} makes windows.")
            return plan
        use = self.library.graph(target)
        inputs = {spec.name: value_name(FEED, spec.name) for spec in use.signature.inputs}
        outputs = {spec.name: value_name(name, spec.name) for spec in use.signature.outputs}
        if not inputs:
            raise FlowError("the graph has no inputs, so nothing would start it.")
        node = Node(target.graph, target.version, target.options)
        stage = Stage(name, node, use, inputs, tuple(outputs), QueueSpec())
        return Plan(use.signature, (stage,), outputs)


def _ports(specs: tuple[TensorSpec, ...]) -> list[Port]:
    return [Port(spec.name, spec.dtype, spec.shape) for spec in specs]


class _Level:
    """One definition. What takes from a stage that has a problem is not blamed for it."""

    def __init__(self, flattener: _Flattener, source: Source, scope: _Scope) -> None:
        self._flattener = flattener
        self._source = source
        self._scope = scope
        self._nodes = source.definition.nodes
        self._stages: list[Stage] = []
        self._types: dict[str, Port] = {}
        self._offered: dict[str, dict[str, str]] = {}
        """For each sound node, the value behind each of its outputs."""
        self._inputs: dict[str, str] = {}
        for port in ports_of(source.definition.inputs):
            value = self._inputs[port.name] = value_name(FEED, port.name)
            self._types[value] = self._normalized(port, f"The input {port.name!r:.80}")
            if "." in port.name and source_of(port.name) in self._nodes:
                self._report(f"The input {port.name!r:.80}", "it is named like a stage's output.")

    def _report(self, place: str, problem: str) -> None:
        problems = self._flattener.problems
        problems.append(f"{place}: {problem}")
        if len(problems) > MOST_PROBLEMS:
            raise _Fatal(FlowError.listing(problems).detail)

    def _normalized(self, port: Port, place: str) -> Port:
        try:
            return ports.normalized(port)
        except ValueError as error:
            self._report(place, f"{error}.")
            return Port(port.name)

    def order(self) -> list[str]:
        before = {
            name: [
                source_of(each.source)
                for each in node.connections.values()
                if each.source not in self._inputs and source_of(each.source) in self._nodes
            ]
            for name, node in self._nodes.items()
        }
        try:
            return list(TopologicalSorter(before).static_order())
        except CycleError as error:
            cycle = " -> ".join(self._scope.prefix + name for name in error.args[1])
            raise _Fatal(
                f"The stages form a cycle: {cycle}. For a loop, have a function invoke a graph."
            ) from None

    def add(self, local: str) -> None:
        self._flattener.count_stage()
        node, name = self._nodes[local], self._scope.prefix + local
        found = {
            port: self._find(each.source, f"Stage {name!r}, input {port!r:.80}")
            for port, each in node.connections.items()
        }
        inputs = {port: value for port, value in found.items() if value is not None}
        try:
            if node.flow is not None:
                offered = self._add_flow(name, node, inputs)
            elif node.graph is not None:
                offered = self._add_graph(name, node, inputs)
            else:
                offered = self._add_function(name, node, inputs)
        except GraphkilnError as error:
            self._report(f"Stage {name!r}", error.detail)
            return
        if offered is not None:
            self._offered[local] = offered

    def _find(self, source: str, place: str) -> str | None:
        if source in self._inputs:
            return self._inputs[source]
        node, _, port = source.partition(".")
        if node not in self._nodes:
            known = f"the flow's inputs {list(self._inputs)} nor stage.port for {list(self._nodes)}"
            self._report(place, f"{source!r:.80} is neither one of {known:.500}.")
        elif node in self._offered and port not in self._offered[node]:
            has = list(self._offered[node])
            self._report(place, f"{node!r} has no output {port!r:.80}. It has {has!r:.500}.")
        return self._offered.get(node, {}).get(port)

    def _add_flow(self, name: str, node: Node, inputs: dict[str, str]) -> dict[str, str] | None:
        for port_name, connection in node.connections.items():
            if (batch := connection.batch) and (not batch.splits or batch.mode == "stack"):
                raise FlowError(
                    f"the input {port_name!r:.80} of a nested flow cannot have a window or be "
                    "stacked. Put the batch on a stage of that flow."
                )
        plan = self._flattener.nested(node, name, self._scope, invoked=False)
        if plan is None or not self._connect(name, node, inputs, _ports(plan.signature.inputs)):
            return None
        outer = {value_name(FEED, port): value for port, value in inputs.items()}
        for stage in plan.stages:
            taken = {port: outer.get(value, value) for port, value in stage.inputs.items()}
            self._stages.append(replace(stage, inputs=taken))
        offered = {port: outer.get(value, value) for port, value in plan.outputs.items()}
        for port in _ports(plan.signature.outputs):
            self._types.setdefault(offered[port.name], port)
        return offered

    def _add_graph(self, name: str, node: Node, inputs: dict[str, str]) -> dict[str, str]:
        use = self._flattener.library.graph(node)
        self._connect(name, node, inputs, _ports(use.signature.inputs))
        return self._add_stage(name, node, use, inputs, _ports(use.signature.outputs), {})

    def _add_function(self, name: str, node: Node, inputs: dict[str, str]) -> dict[str, str]:
        invokes = {}
        for key, target in node.invokes.items():
            try:
                if plan := self._flattener.invoked(target, f"{name}/{key}", self._scope):
                    invokes[key] = plan
            except GraphkilnError as error:
                self._report(f"Stage '{name}/{key}'", error.detail)
        given = {port: self._types.get(inputs.get(port, ""), Port(port)) for port in node.inputs}
        wanted, outputs = declared_outputs(node, given)
        self._connect(name, node, inputs, wanted)
        outputs = [self._normalized(p, f"Stage {name!r}, output {p.name!r:.80}") for p in outputs]
        folder = self._flattener.library.functions_dir
        spec = find_function(node, outputs, folder, self._source.files)
        return self._add_stage(name, node, spec, inputs, outputs, invokes)

    def _add_stage(
        self,
        name: str,
        node: Node,
        work: GraphUse | FunctionSpec,
        inputs: dict[str, str],
        outputs: list[Port],
        invokes: dict[str, Plan],
    ) -> dict[str, str]:
        names = tuple(port.name for port in outputs)
        queue = node.queue or self._source.definition.queue
        stage = Stage(name, node, work, inputs, names, queue, invokes)
        self._stages.append(stage)
        batch = stage.batch
        for port, value in zip(outputs, stage.values, strict=True):
            share = ports.after_splitting(port, batch) if batch and batch.splits else port
            if share is None:
                problem = 'a scalar cannot be split among a batch. Set "split": false.'
                self._report(f"Stage {name!r}, output {port.name!r}", problem)
            self._types[value] = share or port
        return dict(zip(names, stage.values, strict=True))

    def _connect(self, name: str, node: Node, inputs: dict[str, str], wanted: list[Port]) -> bool:
        """Check a stage's inputs, and narrow the flow's own by them. False if one is missing."""
        names, connections = {port.name: None for port in wanted}, node.connections
        for unknown in (port for port in connections if port not in names):
            problem = f"there is no such input. It takes {list(names)!r:.500}."
            self._report(f"Stage {name!r}, input {unknown!r:.80}", problem)
        for port in wanted:
            place, value = f"Stage {name!r}, input {port.name!r:.80}", inputs.get(port.name)
            if port.name not in connections:
                self._report(place, "nothing is connected to it.")
            if value is None:
                continue
            source, batch = connections[port.name].source, connections[port.name].batch
            each = ports.before_batching(port, batch) if batch else port
            both = each and ports.common(self._types[value], each)
            if both is None:
                given = f"{'a batch of ' if batch else ''}{ports.describe(self._types[value])}"
                self._report(place, f"it takes {ports.describe(port)}, but {source!r} is {given}.")
            elif source_of(value) == FEED:
                self._types[value] = both
        return all(port in inputs for port in names)

    def finish(self, *, sound: bool) -> Plan:
        outputs = {}
        for name, source in self._source.definition.outputs.items():
            if value := self._find(source, f"The output {name!r:.80}"):
                outputs[name] = value
        signature = Signature(
            self._specs("input", self._inputs, sound), self._specs("output", outputs, sound)
        )
        return Plan(signature, tuple(self._stages), outputs)

    def _specs(self, side: str, values: dict[str, str], sound: bool) -> tuple[TensorSpec, ...]:
        specs = []
        for name, value in values.items():
            port = self._types[value]
            if port.dtype is None and sound:
                owner = f"outputs of {source_of(value)!r}" if source_of(value) else "flow's inputs"
                example = f'{{"name": "{port.name}", "dtype": "float32"}}'
                problem = f"its type is unknown. Declare it in the {owner}, like {example}."
                self._report(f"The {side} {name!r:.80}", problem)
            specs.append(TensorSpec(name, port.dtype or "", port.shape))
        return tuple(specs)
