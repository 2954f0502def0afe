"""Refuses a model that is too large or too deep, before anything expands its functions."""

from collections.abc import Iterable
from typing import NamedTuple

import onnx

from app.compiler.source import subgraphs
from app.errors import LimitError

_FunctionId = tuple[str, str, str]


class Extent(NamedTuple):
    nodes: int
    """With a function's nodes counted for each call."""
    nesting: int
    """The most subgraphs and function calls that lie around one node."""


def check_extent(model: onnx.ModelProto, most: Extent) -> None:
    bodies = {(f.domain, f.name, f.overload): f.node for f in model.functions}
    known: dict[_FunctionId, Extent] = {}

    def check_depth(depth: int) -> None:
        if depth > most.nesting:
            raise LimitError(
                f"The model's subgraphs and functions nest more than {most.nesting} deep "
                "(GRAPHKILN_MAX_NESTING), or a function calls itself.",
                "nested_too_deeply",
            )

    def measure(nodes: Iterable[onnx.NodeProto], depth: int) -> Extent:
        check_depth(depth)
        count = nesting = 0
        for node in nodes:
            inner = [measure(graph.node, depth + 1) for graph in subgraphs(node)]
            if (called := (node.domain, node.op_type, node.overload)) in bodies:
                if called not in known:
                    known[called] = measure(bodies[called], depth + 1)
                inner.append(known[called])
            count += (called not in bodies) + sum(each.nodes for each in inner)
            nesting = max([nesting, *(1 + each.nesting for each in inner)])
        return Extent(count, nesting)

    found = measure(model.graph.node, 0)
    check_depth(found.nesting)
    nodes = max(found.nodes, sum(map(len, bodies.values())))
    if nodes > most.nodes:
        raise LimitError(
            f"The model has {nodes:,} nodes, and the limit is {most.nodes:,} "
            "(GRAPHKILN_MAX_NODES).",
            "too_many_nodes",
        )
