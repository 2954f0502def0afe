"""Marks the sizes that count what a host node such as NonZero has selected."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from onnx import NodeProto

from app.compiler.folding import constant_of
from app.compiler.graph import Node
from app.compiler.importer.model import SourceNode
from app.compiler.sizes import LARGEST_DIMENSION, bounds, product
from app.compiler.slices import Port


def with_selections(
    results: Iterable[Port], nodes: Iterable[SourceNode], values: Mapping[str, Node]
) -> dict[str, Port]:
    """Selections from equal inputs get one label: PyTorch has a NonZero for each use of a mask."""
    ports = {port.name: port for port in results}
    labels: dict[object, str] = {}
    for node in nodes:
        axis = _selected_axis(node.proto)
        port = ports.get(node.outputs[0]) if node.outputs else None
        if axis is None or port is None or not port.shape:
            continue
        axis %= len(port.shape)
        key = (node.proto.op_type, axis, *(values.get(name, name) for name in node.inputs))
        label = labels.setdefault(key, f"{port.name}_{axis}")
        shape = (*port.shape[:axis], label, *port.shape[axis + 1 :])
        ranges = [(0, _most(node.proto, values) if size == label else None) for size in shape]
        ports[port.name] = replace(port, shape=shape, ranges=tuple(ranges), selection=label)
    return ports


def _most(node: NodeProto, values: Mapping[str, Node]) -> int | None:
    """At most each element of the mask, the condition or the scores is selected."""
    first, second, third, *_ = (*map(values.get, node.input), None, None, None)
    among = first if node.op_type == "NonZero" else second
    if among is None:
        return None
    shape = among.shape
    if third and (limit := constant_of(third)) is not None and limit.size == 1:
        shape = (*shape[:-1], max(int(limit.item()), 1))  # so many boxes for each class
    most = min(bounds(product(each))[1] for each in (shape, among.shape))
    return most if most < LARGEST_DIMENSION else None


def _selected_axis(node: NodeProto) -> int | None:
    if node.op_type == "Compress":
        return next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0)
    return {"NonZero": 1, "NonMaxSuppression": 0}.get(node.op_type)
