"""An ONNX model as a flat, ordered list of nodes with stable ids."""

import heapq
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import GraphProto, NodeProto, SparseTensorProto, TensorProto, helper

from app.compiler.dtypes import Array
from app.compiler.importer.appending import bypass_appends
from app.compiler.importer.functions import inline_functions
from app.compiler.importer.sequences import bypass_sequences
from app.compiler.source import (
    ModelFiles,
    read_model,
    read_signature,
    read_tensor,
    subgraphs,
    too_deep,
)
from app.errors import ModelError

_LARGEST_INLINE_WEIGHT = 1024
_LARGEST_SPARSE_BYTES = 2 << 30


@dataclass(frozen=True, eq=False)
class Body:
    """The graph that a Loop or a Scan repeats."""

    nodes: tuple["SourceNode", ...]
    inputs: tuple[onnx.ValueInfoProto, ...]
    outputs: tuple[str, ...]
    captured: tuple[str, ...]
    """What it reads from the graphs around it."""
    appended: frozenset[str]
    """The inputs that are sequences which it only appends to. It gives the element instead."""


@dataclass(frozen=True, eq=False)
class SourceNode:
    id: int
    proto: NodeProto
    inputs: tuple[str, ...]
    """All that it reads, also from inside its subgraphs."""
    branches: tuple[tuple["SourceNode", ...], ...] = ()
    """For an If: the nodes that replace it when the condition is false, and when it is true."""
    body: Body | None = None

    @cached_property
    def name(self) -> str:
        return self.proto.name or f"{self.proto.op_type}_{self.id}"

    @cached_property
    def outputs(self) -> tuple[str, ...]:
        return tuple(name for name in self.proto.output if name)

    def __str__(self) -> str:
        return f"{self.proto.op_type} node {self.name!r}"


class Model:
    """Model-local functions are inlined, and each name inside a subgraph is unique in the model."""

    def __init__(self, files: ModelFiles, edited: onnx.ModelProto | None = None) -> None:
        self.files = files
        proto = edited or read_model(files)
        self.signature = read_signature(proto)
        self._weights: dict[str, TensorProto | SparseTensorProto] = {}
        self._keep_weights(proto.graph)
        optional = {spec.name for spec in self.signature.optional_inputs}
        self.proto = _inlined(_without_weights(proto, optional))
        self.opsets = {domain_of(entry): entry.version for entry in self.proto.opset_import}
        bypass_sequences(self.proto, self.opsets.get("", 1), optional)
        self.declared: dict[str, onnx.ValueInfoProto] = {}
        """The types that the file states, also in subgraphs."""
        self.all_nodes: list[SourceNode] = []
        self._ids = itertools.count()
        given = {spec.name for spec in self.signature.inputs}
        self.nodes = _sorted(self._convert(self.proto.graph), given | self._weights.keys())
        self.all_nodes.sort(key=lambda node: node.id)
        produced = given.union(self._weights, *(node.outputs for node in self.nodes))
        for output in self.signature.outputs:
            if output.name not in produced:
                raise ModelError(f"No node produces the output {output.name!r}.")

    def has_weight(self, name: str) -> bool:
        return name in self._weights

    def weight(self, name: str) -> Array:
        return self.tensor(self._weights[name])

    def tensor(self, tensor: TensorProto | SparseTensorProto) -> Array:
        if isinstance(tensor, TensorProto):
            return read_tensor(self.files, tensor)
        values, indices = self.tensor(tensor.values), self.tensor(tensor.indices)
        subject = f"The sparse tensor {tensor.values.name!r}"
        if (size := math.prod(tensor.dims) * values.itemsize) > _LARGEST_SPARSE_BYTES:
            raise ModelError(f"{subject} would take {size:,} bytes, and the limit is 2 GiB.")
        try:
            dense = np.zeros(tuple(tensor.dims), values.dtype)
            if indices.ndim == 1:
                dense.flat[indices] = values
            else:
                dense[tuple(indices.T)] = values
        except (IndexError, ValueError) as error:
            raise ModelError(f"{subject} is malformed: {error}") from error
        return dense

    def outputs(self, loop: int | None) -> tuple[str, ...]:
        """Of the model, or of the body of the node with the id `loop`."""
        body = None if loop is None else self.all_nodes[loop].body
        return body.outputs if body else tuple(spec.name for spec in self.signature.outputs)

    def from_outside(self, loop: int | None) -> tuple[str, ...]:
        """The model's inputs, or what the body of the node with the id `loop` captures."""
        body = None if loop is None else self.all_nodes[loop].body
        return body.captured if body else tuple(spec.name for spec in self.signature.all_inputs)

    def remaining(
        self, given: Iterable[str], branches: Mapping[int, bool], loop: int | None = None
    ) -> list[SourceNode]:
        """The nodes that must still run once `given` is known and these Ifs are decided."""
        known = set(given)
        needed = set(self.outputs(loop)) - known
        kept = []
        for node in reversed(list(_spliced(self.nodes, branches))):
            if not needed.isdisjoint(node.outputs):
                kept.append(node)
                needed.update(name for name in node.inputs if name not in known)
        return kept[::-1]

    def deciding(
        self, given: Iterable[str], branches: Mapping[int, bool], loop: int | None = None
    ) -> tuple[tuple[int, bool], ...]:
        """Those of the decided Ifs that hold a remaining node.

        A slice that starts with only these is the same whichever way the others went.
        """
        if not branches:
            return ()
        left = {node.id for node in self.remaining(given, branches, loop)} | {loop}
        return tuple(
            (number, side)
            for number, side in sorted(branches.items())
            if any(node.id in left for node in _spliced([self.all_nodes[number]], branches))
        )

    def _keep_weights(self, graph: GraphProto) -> None:
        self._weights |= {tensor.name: tensor for tensor in graph.initializer}
        self._weights |= {tensor.values.name: tensor for tensor in graph.sparse_initializer}

    def _convert(self, graph: GraphProto) -> list[SourceNode]:
        nodes = [self._node(proto) for proto in graph.node]
        stated = (*graph.input, *graph.value_info, *graph.output)
        self.declared |= {value.name: value for value in stated if value.type.ByteSize()}
        return nodes

    def _node(self, proto: NodeProto) -> SourceNode:
        number = next(self._ids)
        graphs = {attribute.name: attribute.g for attribute in proto.attribute}
        branches: tuple[tuple[SourceNode, ...], ...] = ()
        if (proto.op_type, domain_of(proto)) == ("If", "") and len(graphs) == 2:
            sides = (side for side in ("else_branch", "then_branch") if side in graphs)
            branches = tuple(self._branch(proto, graphs[s], f"/{number}{s[0]}") for s in sides)
        repeats = proto.op_type in ("Loop", "Scan") and not domain_of(proto) and "body" in graphs
        body = self._body(graphs["body"], f"/{number}") if repeats else None
        node = SourceNode(number, proto, tuple(dict.fromkeys(reads_of(proto))), branches, body)
        self.all_nodes.append(node)
        return node

    def _branch(
        self, owner: NodeProto, original: GraphProto, suffix: str
    ) -> tuple[SourceNode, ...]:
        return tuple(self._convert(self._own_copy(original, suffix, owner.output)))

    def _body(self, original: GraphProto, suffix: str) -> Body:
        outputs = tuple(f"{value.name}{suffix}.{n}" for n, value in enumerate(original.output))
        graph = self._own_copy(original, suffix, outputs)
        reads = [name for node in graph.node for name in reads_of(node)]
        appended = bypass_appends(graph, reads)
        local = _defined(graph)
        captured = tuple(name for name in dict.fromkeys(reads) if name not in local)
        return Body(tuple(self._convert(graph)), tuple(graph.input), outputs, captured, appended)

    def _own_copy(self, original: GraphProto, suffix: str, outputs: Sequence[str]) -> GraphProto:
        """A subgraph with `suffix` on all its names, which gives its results as `outputs`."""
        graph = GraphProto()
        graph.CopyFrom(original)
        computed = {name for node in graph.node for name in node.output}
        pairs = zip(graph.output, outputs, strict=False)
        results = {inner.name: outer for inner, outer in pairs if outer and inner.name in computed}
        _rename(graph, {name: name + suffix for name in _defined(graph)} | results)
        self._keep_weights(graph)
        for inner, outer in zip(graph.output, outputs, strict=False):
            if inner.name != outer:
                graph.node.append(helper.make_node("Identity", [inner.name], [outer]))
        return graph


def domain_of(proto: NodeProto | onnx.OperatorSetIdProto) -> str:
    return "" if proto.domain == "ai.onnx" else proto.domain


def _without_weights(model: onnx.ModelProto, optional: set[str]) -> onnx.ModelProto:
    """A copy that is cheap to pass to the tools of `onnx`: large weights become inputs.

    It lacks the default values of the `optional` inputs too, so that no rewrite relies on one.
    """
    graph = model.graph
    small = [
        tensor
        for tensor in graph.initializer
        if math.prod(tensor.dims) <= _LARGEST_INLINE_WEIGHT
        and not (tensor.external_data or tensor.name in optional)
    ]
    declared = {value.name for value in graph.input} | {tensor.name for tensor in small}
    large = [
        helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        for tensor in graph.initializer
        if tensor.name not in declared
    ]
    inputs = [*graph.input, *large]
    return onnx.ModelProto(
        ir_version=max(model.ir_version, 4),
        opset_import=model.opset_import,
        functions=model.functions,
        graph=helper.make_graph(graph.node, "g", inputs, graph.output, small, "", graph.value_info),
    )


def _inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    try:
        return inline_functions(model)
    except DecodeError:
        raise too_deep() from None
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise ModelError(f"The model's functions cannot be inlined: {error}") from error


def _defined(graph: GraphProto) -> set[str]:
    names = {value.name for value in graph.input} | {value.name for value in graph.initializer}
    names.update(tensor.values.name for tensor in graph.sparse_initializer)
    return names.union(*(node.output for node in graph.node)) - {""}


def reads_of(node: NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        local = _defined(graph)
        inner = itertools.chain(*map(reads_of, graph.node), (value.name for value in graph.output))
        yield from (name for name in inner if name not in local)


def _rename(graph: GraphProto, names: Mapping[str, str]) -> None:
    sparse = (tensor.values for tensor in graph.sparse_initializer)
    for value in (*graph.input, *graph.output, *graph.value_info):
        value.name = names.get(value.name, value.name)
    for tensor in (*graph.initializer, *sparse):
        tensor.name = names.get(tensor.name, tensor.name)
    rename_in_nodes(graph, names)


def rename_in_nodes(graph: GraphProto, names: Mapping[str, str]) -> None:
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for inner in subgraphs(node):
            _rename(inner, names)


def _spliced(nodes: Iterable[SourceNode], branches: Mapping[int, bool]) -> Iterator[SourceNode]:
    for node in nodes:
        if node.id in branches:
            yield from _spliced(node.branches[branches[node.id]], branches)
        else:
            yield from _spliced(node.body.nodes, branches) if node.body else ()
            yield node


def _sorted(nodes: Sequence[SourceNode], given: set[str]) -> list[SourceNode]:
    """The nodes in an order that can run, as near to the file's as possible."""
    produced = set(given)
    for node in nodes:
        for name in node.outputs:
            if name in produced:
                raise ModelError(f"{node} produces {name!r}, which is already defined.")
            produced.add(name)
    waiting: dict[str, list[int]] = {}
    missing = [0] * len(nodes)
    for position, node in enumerate(nodes):
        for name in set(node.inputs) - given:
            if name not in produced:
                raise ModelError(f"{node} reads {name!r}, which nothing produces.")
            waiting.setdefault(name, []).append(position)
            missing[position] += 1
    ready = [position for position, count in enumerate(missing) if not count]
    ordered = []
    while ready:
        ordered.append(nodes[heapq.heappop(ready)])
        for position in (p for name in ordered[-1].outputs for p in waiting.get(name, ())):
            missing[position] -= 1
            if not missing[position]:
                heapq.heappush(ready, position)
    if len(ordered) < len(nodes):
        stuck = next(node for node, count in zip(nodes, missing, strict=True) if count)
        raise ModelError(f"The graph has a cycle that {stuck} depends on.")
    return ordered
