"""Imports a Loop or a Scan: where its body starts, and what is expected of its results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from onnx import ValueInfoProto, helper

from app.compiler.builder import UnsupportedError
from app.compiler.importer.model import Body, SourceNode
from app.compiler.importer.partitions import expected
from app.compiler.importer.registry import normal_axis
from app.compiler.slices import Port, SliceStart
from app.compiler.variant import Carried, LoopStep, Scanned

BodyTracer = Callable[[SliceStart], Mapping[str, Port]]
"""Gives each port and output of a body. Equal labels in them are equal sizes."""

_LAST_OPSET_OF_BATCHED_SCAN = 8


def import_loop(
    node: SourceNode,
    given: Sequence[Port | None],
    around: SliceStart,
    opset: int,
    trace: BodyTracer,
) -> tuple[LoopStep, list[Port]]:
    """The step and its results. `around` has what the body captures, and the Ifs decided so far.

    Raises UnsupportedError if the host engine must run the node.
    """
    assert node.body is not None
    scan = _batched_scan if opset <= _LAST_OPSET_OF_BATCHED_SCAN else _scan
    try:
        step = (scan if node.proto.op_type == "Scan" else _loop)(node, node.body, given, around)
    except (IndexError, KeyError, ValueError) as error:
        raise UnsupportedError(f"its body does not fit its inputs ({error!r})") from error
    step, found = _with_steady_shapes(step, trace)
    if any("(" in found[each.part.name].dtype for each in step.stacked):
        raise UnsupportedError("it stacks a value that is not a tensor")
    declared = helper.get_node_attr_value(node.proto, "body").output
    declared_shapes = {
        name: expected(value).shape for name, value in zip(node.body.outputs, declared, strict=True)
    }
    stacked = [
        replace(
            s, part=_unlabelled(found[s.part.name]), declared_shape=declared_shapes[s.part.name]
        )
        for s in step.stacked
    ]
    before = {port.name: port for port in step.body.ports}
    results = [
        _final(value.final, before[value.before], found[value.after]) for value in step.carried
    ]
    results += [_sequence_of(found[value.after], value.final) for value in step.appended]
    results += map(_whole, stacked)
    if step.lengths is not None:
        results = [replace(p, shape=None if p.shape is None else (None, *p.shape)) for p in results]
    return replace(step, stacked=tuple(stacked)), results


def _loop(
    node: SourceNode, body: Body, given: Sequence[Port | None], around: SliceStart
) -> LoopStep:
    limit, condition = (*node.proto.input, "", "")[:2]
    controls = [
        Port(value.name, dtype, (1,) * len(value.type.tensor_type.shape.dim))
        for value, dtype in zip(body.inputs[:2], ("int64", "bool"), strict=True)
    ]
    carried, ports = _carried(node, given[2:], body.inputs[2:], body.outputs[1:])
    parts = zip(node.proto.output[len(carried) :], body.outputs[1 + len(carried) :], strict=True)
    stacked = tuple(Scanned(whole, Port(part, "", None)) for whole, part in parts)
    appended = tuple(value for value in carried if value.before in body.appended)
    ports = [port for port in ports if port.name not in body.appended]
    tensors = tuple(value for value in carried if value not in appended)
    step = _step(node, around, (*controls, *ports), tensors, stacked)
    going = Carried(condition, controls[1].name, body.outputs[0], "")
    return replace(step, appended=appended, limit=limit, condition=going)


def _batched_scan(
    node: SourceNode, body: Body, given: Sequence[Port | None], around: SliceStart
) -> LoopStep:
    rows = [port and replace(port, shape=port.shape and port.shape[1:]) for port in given[1:]]
    return replace(_scan(node, body, rows, around), lengths=node.proto.input[0])


def _scan(
    node: SourceNode, body: Body, given: Sequence[Port | None], around: SliceStart
) -> LoopStep:
    attributes = {item.name: helper.get_attribute_value(item) for item in node.proto.attribute}
    if "directions" in attributes:
        attributes["scan_input_directions"] = attributes["directions"]

    def ways(side: str, count: int) -> list[tuple[int, int]]:
        lists = (attributes.get(f"scan_{side}_{a}", [0] * count) for a in ("axes", "directions"))
        return list(zip(*lists, strict=True))

    count, names = len(given) - attributes["num_scan_inputs"], [v.name for v in body.inputs]
    carried, ports = _carried(node, given[:count], body.inputs[:count], body.outputs)
    scanned = []
    for whole, name, (axis, backward) in zip(
        given[count:], names[count:], ways("input", len(given) - count), strict=True
    ):
        if whole is None or "(" in whole.dtype:
            raise ValueError("a scanned input is not a tensor")
        part = Port(name, whole.dtype, None)
        if whole.shape is not None:
            axis = normal_axis(axis, len(whole.shape))
            part = replace(part, shape=whole.shape[:axis] + whole.shape[axis + 1 :])
        scanned.append(Scanned(whole.name, part, axis, bool(backward)))
    if not scanned:
        raise ValueError("nothing is scanned")
    wholes = node.proto.output[count:]
    stacked = tuple(
        Scanned(whole, Port(part, "", None), axis, bool(backward))
        for whole, part, (axis, backward) in zip(
            wholes, body.outputs[count:], ways("output", len(wholes)), strict=True
        )
    )
    step = _step(node, around, (*ports, *(each.part for each in scanned)), carried, stacked)
    return replace(step, scanned=tuple(scanned))


def _carried(
    node: SourceNode,
    initial: Sequence[Port | None],
    before: Sequence[ValueInfoProto],
    after: Sequence[str],
) -> tuple[tuple[Carried, ...], list[Port]]:
    pairs = list(zip(filter(None, initial), before, strict=True))
    carried = (
        Carried(p.name, v.name, after[n], node.proto.output[n]) for n, (p, v) in enumerate(pairs)
    )
    return tuple(carried), [_entering(port, expected(value)) for port, value in pairs]


def _entering(initial: Port, declared: Port) -> Port:
    """The body may take as an optional what starts as a plain value."""
    is_optional = declared.dtype.startswith("optional(")
    dtype = declared.dtype if is_optional or not initial.dtype else initial.dtype
    return Port(declared.name, dtype, declared.shape if initial.shape is None else initial.shape)


def _final(name: str, before: Port, after: Port) -> Port:
    """The body may also give a plain value for an optional."""
    shape = _unlabelled(after).shape if before.shape is None else before.shape
    return Port(name, after.dtype or before.dtype, shape)


def _sequence_of(element: Port, name: str) -> Port:
    """ONNX's inference, which sees the body as it was, gives the sequence for the element."""
    dtype = element.dtype.removeprefix("seq(").removesuffix(")")
    return Port(name, dtype and f"seq({dtype})", element.shape and (None,) * len(element.shape))


def _step(
    node: SourceNode,
    around: SliceStart,
    ports: tuple[Port, ...],
    carried: tuple[Carried, ...],
    stacked: tuple[Scanned, ...],
) -> LoopStep:
    start = replace(around, ports=tuple(map(_relax_zeros, (*ports, *around.ports))), loop=node.id)
    return LoopStep(
        node.id, str(node), start, tuple(p.name for p in around.ports), carried, stacked
    )


def _relax_zeros(port: Port) -> Port:
    """A loop over the rows of an empty tensor never runs, so its body need not fit that size."""
    return replace(port, shape=port.shape and tuple(size or None for size in port.shape))


def _with_steady_shapes(step: LoopStep, trace: BodyTracer) -> tuple[LoopStep, Mapping[str, Port]]:
    """Make dynamic each carried size that the body changes, so one variant serves throughout."""
    after = {value.before: value.after for value in step.carried}
    while True:
        found = trace(step.body)
        ports = tuple(
            _steady(port, found[port.name], found[after[port.name]]) if port.name in after else port
            for port in step.body.ports
        )
        if ports == step.body.ports:
            return step, found
        step = replace(step, body=replace(step.body, ports=ports))


def _steady(port: Port, before: Port, after: Port) -> Port:
    if port.shape is None:  # such as an empty sequence, to which the body adds tensors
        return replace(port, shape=after.shape and (None,) * len(after.shape))
    shape, old, new = port.shape, before.shape or (), after.shape
    if new is None or len(new) != len(old):
        new = (None,) * len(old)
    sizes = zip(shape, old, new, strict=True)
    return replace(port, shape=tuple(size if a == b else None for size, a, b in sizes))


def _unlabelled(port: Port) -> Port:
    """Labels mean nothing outside the body that made them."""
    shape = port.shape and tuple(size if isinstance(size, int) else None for size in port.shape)
    return Port(port.name, port.dtype, shape)


def _whole(stacked: Scanned) -> Port:
    shape = stacked.part.shape
    if shape is not None:
        axis = normal_axis(stacked.axis, len(shape) + 1)
        shape = (*shape[:axis], None, *shape[axis:])
    return Port(stacked.whole, stacked.part.dtype, shape)
