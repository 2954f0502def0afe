"""Finds the shapes of a loop's scan outputs without running its body.

Tensors that were not computed are represented by placeholders: zeros that take no memory.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from app.compiler.dtypes import Array
from app.compiler.formulas import evaluate
from app.compiler.sizes import LARGEST_DIMENSION
from app.compiler.variant import LoopStep, Scanned, SliceShapes, SymbolSource


def infer_part_shape(
    step: LoopStep, stacked: Scanned, values: Mapping[str, Any]
) -> list[int] | None:
    """The shape of what the first iteration would add to the scan output `stacked`.

    A size that depends on computed data is 0, and a shape of unknown rank is None.
    """
    return _get_part_shape(stacked, _infer_iteration(step, values))


def make_placeholder(shape: Sequence[int]) -> Array:
    return np.broadcast_to(np.False_, [max(size, 0) for size in shape])


def _get_scanned_shape(scanned: Scanned, values: Mapping[str, Any]) -> tuple[int, ...]:
    """The shape of a scanned input with its scanned axis first, or () if it is not known."""
    tensor = values.get(scanned.whole)
    if not isinstance(tensor, np.ndarray) or not tensor.ndim:
        return ()
    return tuple(np.moveaxis(tensor, scanned.axis, 0).shape)


def _infer_iteration(step: LoopStep, values: Mapping[str, Any]) -> dict[str, Any]:
    inner = {name: values.get(name) for name in step.captured}
    inner.update((value.before, values.get(value.initial)) for value in step.carried)
    for scanned in step.scanned:
        if shape := _get_scanned_shape(scanned, values):
            inner[scanned.part.name] = make_placeholder(shape[1:])
    # The shapes were recorded before the loop's 16-bit tensors got their float32 names.
    inner |= {port.model_name: inner.get(port.name) for port in step.body.ports}
    for shapes in step.shapes:
        _infer_slice(shapes, inner)
    return inner


def _infer_slice(shapes: SliceShapes, values: dict[str, Any]) -> None:
    symbols = {s.name: _read_symbol(s, values.get(shapes.ports[s.port])) for s in shapes.symbols}
    slots = evaluate(shapes.formulas, symbols)
    for name, pattern in shapes.results.items():
        shape = [slots[slot] for slot in pattern.shape]
        if pattern.values is None:
            values[name] = make_placeholder(shape)
        else:
            values[name] = np.reshape([slots[slot] for slot in pattern.values], shape)
    for step in shapes.loops:
        if step.lengths is None:
            _infer_nested_loop(step, values)


def _read_symbol(source: SymbolSource, value: object) -> int:
    if not isinstance(value, np.ndarray):
        return 0
    if source.from_value:
        return int(value.flat[source.position]) if source.position < value.size else 0
    return int(value.shape[source.position]) if source.position < value.ndim else 0


def _infer_nested_loop(step: LoopStep, values: dict[str, Any]) -> None:
    """Its iteration count is taken to be its trip count, or the length of its scanned inputs."""
    inner, count = _infer_iteration(step, values), 0
    if step.scanned and (scanned_shape := _get_scanned_shape(step.scanned[0], values)):
        count = scanned_shape[0]
    elif isinstance(limit := values.get(step.limit), np.ndarray) and limit.size == 1:
        count = min(int(limit.item()), LARGEST_DIMENSION)
    for value in step.carried:
        values[value.final] = inner.get(value.after, inner[value.before])
    for stacked in step.stacked:
        if (shape := _get_part_shape(stacked, inner)) is not None:
            values[stacked.whole] = np.moveaxis(make_placeholder([count, *shape]), 0, stacked.axis)


def _get_part_shape(stacked: Scanned, inner: Mapping[str, Any]) -> list[int] | None:
    """For each axis: the size that compiling found, else the declared one, else the inferred."""
    inferred = inner.get(stacked.part.model_name)
    inferred_shape = inferred.shape if isinstance(inferred, np.ndarray) else None
    candidates = (stacked.part.shape, stacked.declared_shape, inferred_shape)
    shapes = [shape for shape in candidates if shape is not None]
    if not shapes:
        return None
    axes = zip(*(shape for shape in shapes if len(shape) == len(shapes[0])), strict=True)
    return [next((size for size in sizes if isinstance(size, int)), 0) for sizes in axes]
