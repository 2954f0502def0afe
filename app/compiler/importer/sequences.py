"""Bypasses sequences that only carry tensors from one node to the next.

PyTorch exports `split` and `unbind` as SplitToSequence and SequenceAt, and `stack` may use
ConcatFromSequence. Their readers become operators on tensors, and the sequence is then dead code.
"""

from collections.abc import Iterator, Mapping, Set
from contextlib import suppress

import onnx
import onnx.parser
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from app.compiler.importer.schemas import INVALID_MODEL

_OLDEST_OPSET = 13
_MOST_PARTS = 64
"""Each reader repeats the split."""

# If the axis has no such part, the last length is negative, and so the request is refused.
_EQUAL_PART = """
    one = Constant<value_ints=[1]>()  axes = Constant<value_ints=[{axis}]>()
    number = Constant<value_ints=[{index}]>()
    wide = Cast<to=7>(split)  each = Reshape(wide, one)
    shape = Shape(x)  size = Gather(shape, axes)
    start = Mul(each, number)  left = Sub(size, start)  most = Min(each, left)
    length = Max(most, one)  rest = Sub(left, length)  lengths = Concat<axis=0>(start, length, rest)
    before, y, after = Split<axis={axis}>(x, lengths)
"""


def bypass_sequences(model: ModelProto, opset: int, optional_inputs: Set[str]) -> None:
    """Changes the main graph in place. Large weights must have been taken out of it."""
    graph = model.graph
    sources = {
        node.output[0]: node
        for node in graph.node
        if node.op_type in ("SplitToSequence", "SequenceConstruct")
        and (not node.domain and node.input and node.output)
        # Without `keepdims` the rank depends on the value of `split`; see `_is_unbind`.
        and (_setting(node, "keepdims", 1) or optional_inputs.isdisjoint(node.input[1:2]))
    }
    if not sources:
        return
    integers, shapes = _integers(model), _inferred_shapes(model)
    for node in sources.values():
        if _is_unbind(node, integers, shapes):
            del node.input[1]
    if opset < _OLDEST_OPSET:
        return
    nodes: list[NodeProto] = []
    for node in graph.node:
        source = sources.get(node.input[0]) if node.input and len(node.output) == 1 else None
        steps = source and not node.domain and _steps(source, node, integers, shapes)
        nodes += _named(steps, source, node) if source and steps else [node]
    graph.CopyFrom(
        helper.make_graph(
            nodes, "g", graph.input, graph.output, graph.initializer, "", graph.value_info
        )
    )


def _is_unbind(
    node: NodeProto, integers: Mapping[str, int], shapes: Mapping[str, list[int]]
) -> bool:
    """ONNX ignores `keepdims` when `split` is given. PyTorch and ONNX Runtime heed it for 1."""
    split = "".join(node.input[1:2])
    is_one = integers.get(split) == 1 and shapes.get(split) == []
    return node.op_type == "SplitToSequence" and is_one and not _setting(node, "keepdims", 1)


def _steps(
    source: NodeProto,
    reader: NodeProto,
    integers: Mapping[str, int],
    shapes: Mapping[str, list[int]],
) -> str | None:
    """Nodes in the text syntax that give the reader's result as `y`."""
    if (source.op_type, reader.op_type) == ("SequenceConstruct", "ConcatFromSequence"):
        axis, parts = _setting(reader, "axis", 0), [f"x{n}" for n in range(len(source.input))]
        steps = f"axes = Constant<value_ints=[{axis}]>()"
        if _setting(reader, "new_axis", 0):
            steps += "".join(f" u{part} = Unsqueeze({part}, axes)" for part in parts)
            parts = [f"u{part}" for part in parts]
        return f"{steps} y = Concat<axis={axis}>({', '.join(parts)})"
    index = integers.get(reader.input[-1])
    if (source.op_type, reader.op_type) != ("SplitToSequence", "SequenceAt") or index is None:
        return None
    axis, split = _setting(source, "axis", 0), "".join(source.input[1:2])
    if not split:
        value = f"value_ints=[{index}]" if _setting(source, "keepdims", 1) else f"value_int={index}"
        return f"index = Constant<{value}>()  y = Gather<axis={axis}>(x, index)"
    match shapes.get(split):
        case [] if index >= 0:
            return _EQUAL_PART.format(axis=axis, index=index)
        case [count] if -count <= index < count <= _MOST_PARTS:
            parts = ["y" if n == index % count else f"part{n}" for n in range(count)]
            return f"wide = Cast<to=7>(split)  {', '.join(parts)} = Split<axis={axis}>(x, wide)"
    return None


def _named(steps: str, source: NodeProto, reader: NodeProto) -> Iterator[NodeProto]:
    """The model's names replace those of the text only after it is parsed."""
    (result,) = reader.output
    names = {f"x{n}": name for n, name in enumerate(source.input)}
    names |= {"x": source.input[0], "split": source.input[-1], "y": result}
    for node in onnx.parser.parse_graph(f"g () => () {{ {steps} }}").node:
        node.name = reader.name if "y" in node.output else ""
        for side in (node.input, node.output):
            side[:] = [names.get(name, f"{result}/sequence/{name}") for name in side]
        yield node


def _setting(node: NodeProto, name: str, default: int) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)


def _integers(model: ModelProto) -> dict[str, int]:
    """The constants that are one integer."""
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    found = {}
    for node in model.graph.node:
        if node.op_type == "Constant" and len(node.attribute) == len(node.output) == 1:
            tensors[node.output[0]] = node.attribute[0].t
            if node.attribute[0].name == "value_int":
                found[node.output[0]] = node.attribute[0].i
    for name, tensor in tensors.items():
        is_integer = tensor.data_type in (TensorProto.INT32, TensorProto.INT64)
        if is_integer and list(tensor.dims) in ([], [1]) and not tensor.external_data:
            with suppress(ValueError):  # the import reports a malformed tensor
                found[name] = numpy_helper.to_array(tensor).item()
    return found


def _inferred_shapes(model: ModelProto) -> dict[str, list[int]]:
    """A size that is not known is 0."""
    try:
        graph = onnx.shape_inference.infer_shapes(model).graph
    except INVALID_MODEL:
        return {}
    types = {value.name: value.type.tensor_type for value in (*graph.input, *graph.value_info)}
    shapes = {
        n: [d.dim_value for d in t.shape.dim] for n, t in types.items() if t.HasField("shape")
    }
    return shapes | {tensor.name: list(tensor.dims) for tensor in graph.initializer}
