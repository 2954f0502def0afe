"""The operators that only arrange a sequence, on Python's lists.

ONNX Runtime copies each sequence that it takes or gives, so a loop that reads one element in each
iteration would take quadratic time.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, numpy_helper

from app.compiler.dtypes import Array


def _place(items: list[Array], position: Array | None, last: int) -> int:
    """A position from the start, up to `last`, which is also the default."""
    given = last if position is None else int(position.item())
    place = given + len(items) if given < 0 else given
    if not 0 <= place <= last:
        raise IndexError(f"the position {given} is outside a sequence of length {len(items)}")
    return place


def _insert(items: list[Array], item: Array, position: Array | None = None) -> list[Array]:
    place = _place(items, position, len(items))
    return [*items[:place], item, *items[place:]]


def _erase(items: list[Array], position: Array | None = None) -> list[Array]:
    place = _place(items, position, len(items) - 1)
    return items[:place] + items[place + 1 :]


LIST_OPERATORS: Mapping[str, Callable[..., Any]] = {
    "SequenceEmpty": list,
    "SequenceConstruct": lambda *items: list(items),
    "SequenceLength": lambda items: np.array(len(items), np.int64),
    "SequenceAt": lambda items, position: items[_place(items, position, len(items) - 1)],
    "SequenceInsert": _insert,
    "SequenceErase": _erase,
}


class ListEvaluator:
    """Runs a model of those operators alone."""

    def __init__(self, model: ModelProto) -> None:
        graph = model.graph
        self._constants = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
        for array in self._constants.values():  # they may become outputs
            array.flags.writeable = False
        self._inputs = [value.name for value in graph.input]
        self._outputs = [value.name for value in graph.output]
        self._nodes = [
            (node.op_type, node.name, list(filter(None, node.input)), node.output[0])
            for node in graph.node
        ]

    def __call__(self, given: Mapping[str, Any]) -> dict[str, Any]:
        values = self._constants | {name: given[name] for name in self._inputs}
        for op_type, name, inputs, output in self._nodes:
            try:
                values[output] = LIST_OPERATORS[op_type](*map(values.get, inputs))
            except (IndexError, ValueError) as error:
                raise ValueError(f"{op_type} node {name!r}: {error}.") from error
        return {name: values[name] for name in self._outputs}
