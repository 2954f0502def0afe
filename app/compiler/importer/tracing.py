"""Imports one slice: every node that can be native now, then ready host nodes and loops."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from onnx import helper

from app.compiler.builder import Builder, UnsupportedError
from app.compiler.dtypes import FLOAT32, HALVES, NATIVE, Array
from app.compiler.folding import constant_of, sizes_of
from app.compiler.graph import Graph, Node
from app.compiler.guards import SizeContext, equal
from app.compiler.importer.adaptation import Subject
from app.compiler.importer.body_shapes import record_shapes
from app.compiler.importer.halves.boundaries import (
    can_widen,
    find_half_outputs,
    get_unrounded_name,
    widen_loop,
    widen_node,
    widen_port,
)
from app.compiler.importer.halves.builder import HalfValue, ImportBuilder, get_rounded, pair_forms
from app.compiler.importer.loops import import_loop
from app.compiler.importer.model import Body, SourceNode
from app.compiler.importer.nodes import NodeImporter, may_be_native
from app.compiler.importer.partitions import HostPartition, expected, is_foldable, make_partition
from app.compiler.importer.ports import ComputedValueError, NeedsRequestError, Ports
from app.compiler.importer.selections import with_selections
from app.compiler.primitives.sources import Input
from app.compiler.sizes import Size
from app.compiler.slices import Observed, Port, SliceStart
from app.compiler.variant import LoopStep, SliceShapes
from app.errors import ModelError

HostFolder = Callable[[HostPartition], Mapping[str, object]]
"""Runs a partition that has no inputs."""

_MOST_ROUNDS = 3


@dataclass(frozen=True)
class Traced:
    graph: Graph
    builder: Builder
    ports: Ports
    aliases: dict[str, str]
    """Results that are just a port under another name."""
    native: tuple[int, ...]
    host: HostPartition | None
    host_reasons: dict[int, str]
    loops: tuple[LoopStep, ...]
    following: SliceStart | None
    ended_by: str | None
    described: dict[str, Port]
    """Its ports, and the outputs that it gives."""


def trace(
    subject: Subject,
    start: SliceStart,
    sample: Mapping[str, Observed] | None,
    sizes: SizeContext,
    fold: HostFolder,
) -> Traced:
    """Guards may show two sizes to be one: then the slice is imported again with that."""
    for _ in range(_MOST_ROUNDS):
        known = dict(sizes.equalities)
        tracer = _Tracer(subject, start, sample, sizes, fold)
        tracer.run()
        if sizes.equalities == known:
            break
    return tracer.finish()


def has_importer(subject: Subject, node: SourceNode) -> bool:
    """False if the node goes to the host engine whatever its inputs are."""
    added = not subject.added.keys().isdisjoint(node.outputs)
    opset = subject.model.opsets.get("", 1)
    return added or node.body is not None or may_be_native(node.proto, opset)


def lacks_importer(node: SourceNode) -> str:
    """The reason that the summary gives."""
    return f"no native engine has {node.proto.op_type}"


def _list_loop_inputs(step: LoopStep) -> list[str]:
    """The names that a loop reads from the slice around it."""
    carried = (*filter(None, [step.condition]), *step.carried, *step.appended)
    names = (
        step.limit,
        step.lengths,
        *(value.initial for value in carried),
        *(tensor.whole for tensor in step.scanned),
        *step.captured,
    )
    return list(filter(None, names))


class _Tracer:
    def __init__(
        self,
        subject: Subject,
        start: SliceStart,
        sample: Mapping[str, Observed] | None,
        sizes: SizeContext,
        fold: HostFolder,
    ) -> None:
        self.subject, self.start, self.sizes, self.fold = subject, start, sizes, fold
        self.model = model = subject.model
        self.opset = model.opsets.get("", 1)
        self.builder = ImportBuilder(sizes, subject.options.max_fold_bytes)
        outer_names = model.from_outside(start.loop)
        outer_ports = [port.name for port in start.ports if port.model_name in outer_names]
        self.ports = Ports(self.builder, start, sample, outer_ports)
        self.importer = NodeImporter(model, self.builder, self.ports)
        self.given = {port.name: port for port in start.ports}
        self.values: dict[str, Node] = {
            port.name: node
            for position, port in enumerate(start.ports)
            if (node := self.ports.node(position)) is not None
        }
        self.outputs = dict.fromkeys(model.outputs(start.loop))
        self.from_weights: set[str] = set()
        """Values that any slice can work out again, and that so need not be passed on."""
        self.branches = dict(start.branches)
        self.native: list[int] = []
        self.host: dict[SourceNode, str] = {}
        self.loops: dict[SourceNode, LoopStep] = {}
        self.from_loops: dict[str, Port] = {}
        self.passed_on: dict[str, str] = {}
        """Other names for ports that native code cannot read."""
        self.deferred: list[SourceNode] = []
        self.ended_by: str | None = None
        self.shape_inputs: set[str] = set()
        """Inputs of the nodes that wait for a computed value. They are passed on as declared."""
        self.pending_halves: dict[str, str] = {}
        """The type of each 16-bit tensor that a host node or a loop gives in float32."""
        for port in start.ports:
            if port.declared_name:
                unrounded = self.values[port.name]
                rounded = self.values.get(port.declared_name) or get_rounded(
                    self.builder.cast(unrounded, NATIVE[port.declared_dtype])
                )
                self.values[port.declared_name] = pair_forms(rounded, unrounded)

    def run(self) -> None:
        known = (*(port.model_name for port in self.start.ports), *self.start.finished)
        queue = deque(self.model.remaining(known, self.branches, self.start.loop))
        from_host: set[str] = set()
        has_host_halves = False
        while queue:
            node = queue.popleft()
            self.sizes.node, self.builder.origins = str(node), frozenset((node.id,))
            needed = node.inputs[:1] if node.branches else node.inputs
            missing = [name for name in needed if name not in self.given and not self._value(name)]
            if not missing:
                try:
                    queue.extendleft(reversed(self._import(node)))
                    self.native.append(node.id)
                    continue
                except ComputedValueError:
                    self.ended_by = self.ended_by or f"{node} depends on a computed value"
                    self.shape_inputs.update(node.inputs)
                except UnsupportedError as error:
                    node = self._widen_for_host(node)
                    if self._fold_on_host(node):
                        continue
                    self.host[node] = str(error)
                    operands = filter(None, map(self.values.get, node.inputs))
                    has_host_halves |= any(operand.dtype in HALVES for operand in operands)
            elif (
                from_host.issuperset(missing)
                and not has_importer(self.subject, node)
                and not any(map(self._has_unrounded, node.inputs))
                # A node can be widened only in a slice that knows its input types.
                and not (has_host_halves and can_widen(node, self.opset))
            ):
                self.host[node] = lacks_importer(node)
            if node in self.host:
                from_host.update(node.outputs)
            else:
                self.deferred.append(node)

    def _value(self, name: str) -> Node | None:
        if name not in self.values and name not in self.given and self.model.has_weight(name):
            self._define(name, self.builder.constant(self.model.weight(name)), True)
        return self.values.get(name)

    def _define(self, name: str, node: Node, from_weights: bool) -> None:
        self.values[name] = node
        for form in (node.rounded, node.unrounded) if isinstance(node, HalfValue) else (node,):
            form.name = form.name or name
        if from_weights and name not in self.outputs:
            self.from_weights.add(name)

    def _has_unrounded(self, name: str) -> bool:
        return isinstance(self.values.get(name), HalfValue)

    def _define_unrounded(self, name: str) -> str:
        """Define the float32 form of a 16-bit tensor, if it is ready. Returns that form's name."""
        unrounded_name = get_unrounded_name(name)
        if unrounded_name not in self.values and (node := self._value(name)):
            unrounded = self.builder.cast(node, FLOAT32)
            self._define(unrounded_name, unrounded, name in self.from_weights)
        return unrounded_name

    def _widen_for_host(self, node: SourceNode) -> SourceNode:
        """The node in float32, if it has 16-bit tensors to compute on and its schema allows it."""
        half_inputs = {
            name: value.dtype.name
            for name in node.inputs
            if (value := self.values.get(name)) and value.dtype in HALVES
        }
        half_outputs = find_half_outputs(node, half_inputs, self.opset) if half_inputs else None
        if half_outputs is None or not (half_outputs or any(map(self._has_unrounded, half_inputs))):
            return node
        for name in half_inputs:
            self._define_unrounded(name)
        self.pending_halves |= half_outputs
        return widen_node(node, [*half_inputs, *half_outputs])

    def _import(self, node: SourceNode) -> Sequence[SourceNode]:
        """Returns the nodes that take this one's place."""
        if node.branches:
            if node.inputs[0] not in self.values:
                raise ModelError(f"The condition of {node} is not a tensor of bool.")
            condition = self.ports.sizes(self.values[node.inputs[0]])
            if condition.size != 1:
                raise self.sizes.error(f"the condition has {condition.size} elements, not 1")
            self.branches[node.id] = not self.sizes.guard(equal(condition.item(), 0))
            return node.branches[self.branches[node.id]]
        foreign = [self.given[name] for name in node.inputs if name not in self.values]
        if node.body:
            self._import_loop(node, node.body)
        elif foreign and node.proto.op_type == "Identity":
            (port,), (name,) = foreign, node.outputs
            self.given[name] = replace(port, name=name)
            self.passed_on[name] = self.passed_on.get(port.name, port.name)
        elif foreign and has_importer(self.subject, node):
            raise UnsupportedError(f"native code has no {foreign[0].dtype or 'such type'}")
        else:
            for name, output in zip(node.proto.output, self._convert(node), strict=False):
                if name and name not in self.given and get_unrounded_name(name) not in self.given:
                    self._define(name, output, self.from_weights.issuperset(node.inputs))
        return ()

    def _convert(self, node: SourceNode) -> Sequence[Node]:
        inputs = [self.values.get(name) for name in node.proto.input]
        for name in self.subject.added.keys() & node.outputs:
            result = self.subject.added[name](self.builder, self.ports, list(filter(None, inputs)))
            return [get_rounded(result)]
        return self.importer.convert(node.proto, inputs, self.opset)

    def _import_loop(self, node: SourceNode, body: Body) -> None:
        given = [self._port(name) if name else None for name in node.proto.input]
        captured = (self._port(name) for name in body.captured if name not in self.from_weights)
        ports = tuple(captured)
        known = (*(port.name for port in ports), *(value.name for value in body.inputs))
        around = SliceStart(ports, (), self.model.deciding(known, self.branches, node.id))
        shapes: list[SliceShapes] = []
        step, results = import_loop(
            node, given, around, self.opset, partial(self._trace_body, node, shapes)
        )
        step = replace(step, shapes=tuple(shapes))
        self.loops[node], results = widen_loop(step, results, self._has_unrounded)
        for name in _list_loop_inputs(step):
            if get_unrounded_name(name) in _list_loop_inputs(self.loops[node]):
                self._define_unrounded(name)
        self.from_loops |= {port.name: port for port in results}
        self.pending_halves |= {
            port.declared_name: port.declared_dtype for port in results if port.declared_name
        }

    def _trace_body(
        self, node: SourceNode, shapes: list[SliceShapes], first: SliceStart
    ) -> dict[str, Port]:
        """Also replaces the contents of `shapes` by those of each slice that it traces."""
        shapes.clear()
        described: dict[str, Port] = {}
        start: SliceStart | None = first
        while start:
            try:
                traced = trace(self.subject, start, None, SizeContext({}, False), self.fold)
            except NeedsRequestError:
                return self._inferred_body(node, first) | described
            except ModelError as error:
                raise UnsupportedError(f"its body is unusual ({error.detail})") from None
            shapes.append(record_shapes(start, traced))
            described, start = traced.described | described, traced.following
        return described

    def _inferred_body(self, node: SourceNode, start: SliceStart) -> dict[str, Port]:
        """What ONNX's inference says of a body that can be compiled only for a request."""
        whole = self._partition([node], node.outputs).model.graph.node[0]
        results = helper.get_node_attr_value(whole, "body").output
        pairs = zip(self.model.outputs(node.id), results, strict=True)
        found = (*start.ports, *(replace(expected(value), name=name) for name, value in pairs))
        return {port.name: port for port in found}

    def _fold_on_host(self, node: SourceNode) -> bool:
        if not is_foldable(node.proto) or len(self._constants(node.inputs)) < len(node.inputs):
            return False
        results = self.fold(self._partition([node], node.outputs))
        arrays = {name: array for name, array in results.items() if isinstance(array, np.ndarray)}
        if len(arrays) < len(results):
            return False
        from_weights = self.from_weights >= set(node.inputs)
        for name, array in arrays.items():
            self._define(name, self.builder.constant(array), from_weights)
        for name in list(self.pending_halves):
            if (unrounded_name := get_unrounded_name(name)) in arrays:
                dtype = NATIVE[self.pending_halves.pop(name)]
                half = self.builder.cast(self.values[unrounded_name], dtype)
                self._define(name, half, from_weights)
        self.native.append(node.id)
        return True

    def _constants(self, names: Sequence[str]) -> dict[str, Array]:
        found = {name: constant_of(node) for name in names if (node := self._value(name))}
        return {name: array for name, array in found.items() if array is not None}

    def _port(self, name: str) -> Port:
        if name not in self.values:
            return self.given[name]
        node = self.values[name]
        values = sizes_of(node)
        return Port(
            name,
            node.dtype.name,
            tuple(map(self._label, node.shape)),
            values=None if values is None else tuple(map(self._label, values.flat)),
        )

    def _label(self, size: Size) -> int | str:
        size = self.sizes.simplify(size)
        return size if isinstance(size, int) else str(size)

    def _partition(self, nodes: Sequence[SourceNode], outputs: Sequence[str]) -> HostPartition:
        made = {name for node in nodes for name in node.outputs}
        reads = (*(name for node in nodes for name in node.inputs), *outputs)
        names = [name for name in dict.fromkeys(reads) if name not in made]
        constants = self._constants(names)
        inputs = [self._port(name) for name in names if name not in constants]
        return make_partition(self.model, nodes, inputs, constants, outputs)

    def finish(self) -> Traced:
        outputs = [name for name in self.outputs if name not in self.start.finished]
        from_host = {name for node in self.host for name in node.outputs}

        def ready(name: str) -> bool:
            made = name in from_host or name in self.from_loops
            return made or name in self.given or self._value(name) is not None

        result_names = {
            name: self._define_unrounded(name) if name in self.start.unrounded_outputs else name
            for name in outputs
        }
        finished = {name: result for name, result in result_names.items() if ready(result)}
        # An unfinished output may be ready in its other form, which the next slice converts.
        reads = dict.fromkeys(name for node in self.deferred for name in node.inputs)
        reads |= dict.fromkeys(name for name in outputs if name not in finished)
        carried = {
            form: name
            for name in reads
            if (ready(name) or name in self.pending_halves) and name not in self.from_weights
            for form in self._choose_carried_forms(name)
        }
        looped = (name for step in self.loops.values() for name in _list_loop_inputs(step))
        wanted = dict.fromkeys((*finished.values(), *carried, *looped))
        needed = [name for name in wanted if name not in self.from_loops]
        foreign = [
            n for n in needed if n in self.values and self.values[n].dtype.name not in NATIVE
        ]
        by_host = [name for name in needed if name in from_host] + foreign
        host = self._partition(list(self.host), by_host) if by_host else None
        results = {
            name: get_rounded(self.values[name])
            for name in (*needed, *(host.inputs if host else ()))
            if name not in self.given and name not in by_host
        }
        aliases = {
            name: self.start.ports[node.primitive.position].name
            for name, node in results.items()
            if isinstance(node.primitive, Input)
        }
        made = self.from_loops | with_selections(
            host.outputs if host else (), self.host, self.values
        )
        described = {
            name: made.get(name) or self._port(name)
            for name in (*self.given, *finished.values(), *carried)
        }
        passed = [self._declare(described[form], name) for form, name in carried.items()]
        complete = len(finished) == len(outputs)
        self.builder.is_importing = False
        return Traced(
            Graph({name: node for name, node in results.items() if name not in aliases}),
            self.builder,
            self.ports,
            aliases | self.passed_on,
            tuple(self.native),
            host,
            {node.id: reason for node, reason in self.host.items()} if host else {},
            tuple(self.loops.values()),
            None if complete else self._following(passed, list(finished)),
            None if complete else self._ending(),
            described,
        )

    def _choose_carried_forms(self, name: str) -> list[str]:
        """The names under which a tensor enters the next slice."""
        if name not in self.pending_halves and not self._has_unrounded(name):
            return [name]
        unrounded_name = self._define_unrounded(name)
        return [unrounded_name, name] if name in self.shape_inputs else [unrounded_name]

    def _declare(self, port: Port, name: str) -> Port:
        """`port`, which carries one form of the tensor `name`, with what the model declares."""
        if port.name == name:
            return port
        dtype = self.pending_halves.get(name) or self.values[name].dtype.name
        return widen_port(replace(port, name=name, dtype=dtype))

    def _following(self, ports: Sequence[Port], finished: Sequence[str]) -> SliceStart:
        if not (self.native or self.host or self.ended_by):
            raise ModelError(f"{self.deferred[0]} comes before a node that it reads from.")
        carried = {port.name for port in ports}
        done = tuple(name for name in (*self.start.finished, *finished) if name not in carried)
        known = (*(port.model_name for port in ports), *done)
        branches = self.model.deciding(known, self.branches, self.start.loop)
        return replace(self.start, ports=tuple(ports), finished=done, branches=branches, guesses=())

    def _ending(self) -> str | None:
        for node in self.host:
            return f"{node} runs on the host engine"
        for node in self.loops:
            return f"{node} repeats slices of its own"
        return self.ended_by
