"""If, Loop, Scan and SequenceMap, for subgraphs that ONNX Runtime cannot run as a whole."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import GraphProto, ValueInfoProto, helper

from app.compiler.dtypes import Array
from app.engines.host.models import Runner


@dataclass(frozen=True)
class Subgraph:
    graph: GraphProto
    runner: Runner

    def run(self, scope: Mapping[str, Any], *inputs: Any) -> list[Any]:
        """`scope` has the values that it captures."""
        names = (value.name for value in self.graph.input)
        results = self.runner({**scope, **dict(zip(names, inputs, strict=True))})
        return [results[value.name] for value in self.graph.output]


def run_if(
    scope: Mapping[str, Any], condition: Array, *, then_branch: Subgraph, else_branch: Subgraph
) -> list[Any]:
    return (then_branch if condition.item() else else_branch).run(scope)


def run_loop(
    scope: Mapping[str, Any],
    trip_count: Array | None = None,
    condition: Array | None = None,
    *initial: Any,
    body: Subgraph,
) -> list[Any]:
    counter_rank, condition_rank = (len(v.type.tensor_type.shape.dim) for v in body.graph.input[:2])
    condition = np.array(condition is None or condition.item(), ndmin=condition_rank)
    states, iterations = list(initial), []
    for index in itertools.count() if trip_count is None else range(trip_count.item()):
        if not condition.item():
            break
        counter = np.array(index, np.int64, ndmin=counter_rank)
        condition, *outputs = body.run(scope, counter, condition, *states)
        states = outputs[: len(states)]
        iterations.append(outputs[len(states) :])
    output_infos = body.graph.output[1 + len(states) :]
    return states + [
        _stack_outputs([outputs[i] for outputs in iterations], value)
        for i, value in enumerate(output_infos)
    ]


def run_scan(
    scope: Mapping[str, Any],
    *inputs: Array,
    body: Subgraph,
    num_scan_inputs: int,
    **layouts: Sequence[int],
) -> list[Any]:
    """From opset 9 on. `layouts` has the attributes for axes and directions."""
    states, scanned = list(inputs[:-num_scan_inputs]), inputs[-num_scan_inputs:]
    output_infos = body.graph.output[len(states) :]

    def get_layouts(prefix: str, count: int) -> list[tuple[int, int]]:
        axes, directions = (
            layouts.get(f"scan_{prefix}_{name}", [0] * count) for name in ("axes", "directions")
        )
        return [(axis, -1 if flag else 1) for axis, flag in zip(axes, directions, strict=True)]

    sequences = [
        np.moveaxis(x, axis, 0)[::step]
        for x, (axis, step) in zip(scanned, get_layouts("input", len(scanned)), strict=True)
    ]
    if len(set(lengths := list(map(len, sequences)))) > 1:
        raise ValueError(f"its scan inputs have the lengths {lengths}")
    iterations = []
    for index in range(lengths[0]):
        outputs = body.run(scope, *states, *(x[index, ...] for x in sequences))
        states = outputs[: len(states)]
        iterations.append(outputs[len(states) :])
    return states + [
        np.moveaxis(
            _stack_outputs([outputs[i] for outputs in iterations[::step]], output_infos[i]), 0, axis
        )
        for i, (axis, step) in enumerate(get_layouts("output", len(output_infos)))
    ]


def map_sequence(
    scope: Mapping[str, Any], sequence: list[Array], *others: Any, body: Subgraph
) -> list[Any]:
    columns = (other if isinstance(other, list) else [other] * len(sequence) for other in others)
    iterations = [body.run(scope, *inputs) for inputs in zip(sequence, *columns, strict=True)]
    return [[outputs[index] for outputs in iterations] for index in range(len(body.graph.output))]


def _stack_outputs(tensors: Sequence[Array], declared: ValueInfoProto) -> Array:
    """After zero iterations, the result has the declared sizes, and 0 for symbolic ones."""
    if tensors:
        return np.stack(tensors)
    tensor_type = declared.type.tensor_type
    if not tensor_type.elem_type:
        raise ValueError(f"it ran 0 iterations, and the model has no type for {declared.name!r}")
    shape = (0, *(max(dimension.dim_value, 0) for dimension in tensor_type.shape.dim))
    return np.empty(shape, helper.tensor_dtype_to_np_dtype(tensor_type.elem_type))


CONTROL_FLOW: Mapping[str, Callable[..., list[Any]]] = {
    "If": run_if,
    "Loop": run_loop,
    "Scan": run_scan,
    "SequenceMap": map_sequence,
}
