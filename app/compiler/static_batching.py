"""Proves that a graph whose first axis has a fixed size computes each row from that row alone.

No symbol marks the batch axis here, so the proof follows it backwards from axis 0 of the outputs.
A tensor is *row-wise* along an axis if that axis has an equal run of elements for each row, and
every run is the same function of its own row of the inputs.
"""

from collections.abc import Collection

from app.compiler.expressions import walk
from app.compiler.graph import Graph, Node
from app.compiler.primitives.base import RecordingReader, TensorType
from app.compiler.primitives.forest import Forest
from app.compiler.primitives.indexing import Concat, Scatter
from app.compiler.primitives.recurrence import Recurrence
from app.compiler.primitives.reductions import Accumulate
from app.compiler.primitives.sources import Constant, Input
from app.compiler.primitives.views import Reshape
from app.compiler.sizes import exact_quotient, product, symbol, symbols

type _Requirement = tuple[Node, int | None]
"""The node must be row-wise along the axis or, with None, independent of the stacked inputs."""


def is_row_wise(
    graph: Graph, row_count: int, stacked_inputs: Collection[TensorType | None]
) -> bool:
    """`stacked_inputs` has the type objects of the Input nodes whose first axis has the rows."""
    if row_count < 2 or any(node.shape[:1] != (row_count,) for node in graph.outputs.values()):
        return False
    pending: list[_Requirement] = [(node, 0) for node in graph.outputs.values()]
    visited = set(pending)
    while pending:
        node, axis = pending.pop()
        if isinstance(node.primitive, Input):
            # By identity, since an input that is bound to a variable may have an equal type.
            is_stacked = any(node.primitive.type is stacked for stacked in stacked_inputs)
            if axis != (0 if is_stacked else None):
                return False
            continue
        input_requirements = _derive_requirements(node, axis, row_count)
        if input_requirements is None:
            return False
        pending += set(input_requirements) - visited
        visited.update(input_requirements)
    return True


def _derive_requirements(node: Node, axis: int | None, row_count: int) -> list[_Requirement] | None:
    """Return what the inputs of `node` must meet, or None if it cannot be row-wise along `axis`."""
    if axis is None:
        return [(operand, None) for operand in node.inputs]
    match node.primitive:
        case Constant(array):
            runs = array.swapaxes(0, axis).reshape(row_count, -1)
            return [] if (runs == runs[0]).all() else None
        case Reshape():
            shape, outer_size = node.inputs[0].shape, product(node.shape[:axis])
            for source_axis, size in enumerate(shape):
                is_divisible = exact_quotient(size, row_count) is not None
                if is_divisible and product(shape[:source_axis]) == outer_size:
                    return [(node.inputs[0], source_axis)]
            return None
        case Concat(along) | Accumulate(along):
            return None if along == axis else [(operand, axis) for operand in node.inputs]
        case Recurrence():
            return list(zip(node.inputs, (2, None, 2, None), strict=True)) if axis == 3 else None
        case Forest():
            return [(node.inputs[0], 0)] if axis == 0 else None
        case Scatter():
            return None
    return _derive_body_requirements(node, axis)


def _derive_body_requirements(node: Node, axis: int) -> list[_Requirement] | None:
    index = tuple(symbol(f"i{number}", 0) for number in range(node.rank))
    row_symbol = str(index[axis])
    reader = RecordingReader([operand.type for operand in node.inputs])
    if any(row_symbol in symbols(*step.sizes) for step in walk(node.primitive.body(reader, index))):
        return None
    requirements: list[_Requirement] = []
    for position, source in reader.reads:
        operand = node.inputs[position]
        match [along for along, offset in enumerate(source) if row_symbol in symbols(offset)]:
            case []:
                requirements.append((operand, None))
            case [along] if (source[along], operand.shape[along]) == (
                index[axis],
                node.shape[axis],
            ):
                requirements.append((operand, along))
            case _:
                return None
    return requirements
