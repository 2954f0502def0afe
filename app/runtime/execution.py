"""Takes a request's values through slices, and through the iterations of their loops."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from app.compiler.dtypes import Array
from app.compiler.source import numpy_dtype
from app.compiler.variant import LoopStep, Scanned
from app.errors import InputError, RunError
from app.runtime.loop_shapes import infer_part_shape, make_placeholder
from app.runtime.placement import RunMemory
from app.runtime.slices import Choice, Slice

Values = dict[str, Any]

_ARRAY_OVERHEAD = 128
"""Bytes that NumPy takes for an array besides its elements."""


def run_slices(piece: Slice | None, values: Values, memory: RunMemory | None) -> None:
    """Add to `values` all that this slice and those after it give."""
    while piece:
        choice, arrays = piece.choose(values)
        choice.binding.run(arrays, values, memory)
        if not choice.is_plain:
            finish_slice(choice, values, memory)
        piece = choice.following


def finish_slice(choice: Choice, values: Values, memory: RunMemory | None) -> None:
    """What a variant does after its native call."""
    for name, port in choice.variant.aliases.items():
        values[name] = values[port]
    loaded = choice.binding.loaded
    if loaded.host:
        loaded.host.run(values)
    for step, body in zip(choice.variant.loops, choice.bodies, strict=True):
        repeat = _repeat if step.lengths is None else _repeat_for_each_row
        repeat(step, body, values, memory, loaded.device.max_run_bytes)


def _repeat_for_each_row(
    step: LoopStep, body: Slice, values: Values, memory: RunMemory | None, room: int
) -> None:
    """What the rows give is padded with zeros to the length of the scanned inputs."""
    states, wholes = [v.initial for v in step.carried], [each.whole for each in step.scanned]
    rows, longest = values[wholes[0]].shape[:2]
    lengths = values[step.lengths] if step.lengths else np.full(rows, longest)
    if (
        lengths.shape != (rows,)
        or not all(0 <= length <= longest for length in lengths)
        or any(len(values[name]) != rows for name in states)
        or any(values[name].shape[:2] != (rows, longest) for name in wholes)
    ):
        raise InputError(
            f"{step.label}: its inputs do not all have {rows} rows of up to {longest} steps.",
            "invalid_shape",
        )
    # An input may be captured too, so its row takes another name.
    for_a_row = replace(
        step,
        carried=tuple(replace(value, initial=value.before) for value in step.carried),
        scanned=tuple(replace(each, whole=each.part.name) for each in step.scanned),
    )
    results = []
    for row, length in enumerate(lengths):
        own = {name: values[name] for name in step.captured}
        own.update((v.before, values[v.initial][row, ...]) for v in step.carried)
        own.update((s.part.name, values[s.whole][row, :length]) for s in step.scanned)
        _repeat(for_a_row, body, own, memory, room // rows)
        results.append(own)
    absent_row = {name: values[name] for name in step.captured}
    absent_row |= {name: make_placeholder(values[name].shape[1:]) for name in (*states, *wholes)}
    for value in step.carried:
        finals = [own[value.final] for own in results]
        values[value.final] = _stacked(step, finals) if rows else values[value.initial]
    for each in step.stacked:
        parts = [own[each.whole] for own in results]
        usual = max(parts, key=len) if rows else _make_empty_result(step, each, absent_row)
        blank = "" if usual.dtype.hasobject else 0
        values[each.whole] = whole = np.full((rows, longest, *usual.shape[1:]), blank, usual.dtype)
        for row, part in enumerate(parts):
            if len(part):
                _check_shapes(step, (part[0, ...], usual[0, ...]))
                whole[row, : len(part)] = part


def _repeat(
    step: LoopStep, body: Slice, values: Values, memory: RunMemory | None, room: int
) -> None:
    inner = {name: values[name] for name in step.captured}
    inner.update((value.before, values[value.initial]) for value in step.carried)
    scanned = {each.part.name: _parts(each, values[each.whole]) for each in step.scanned}
    collected = (*(each.part.name for each in step.stacked), *(v.after for v in step.appended))
    results: dict[str, list[Array]] = {name: [] for name in collected}
    counter, condition = step.body.ports[:1], step.condition
    if condition:
        inner[condition.before] = np.ones((1,) * len(step.body.ports[1].shape or ()), bool)
    for count in _counts(step, values, scanned.values()):
        if condition:
            inner[counter[0].name] = np.array(count, np.int64, ndmin=len(counter[0].shape or ()))
        for name, parts in scanned.items():
            inner[name] = parts[count, ...]
        run_slices(body, inner, memory)
        for value in step.carried:
            old, new = inner[value.before], inner[value.after]
            inner[value.before] = new
            if isinstance(new, list):
                room -= _bytes_added(old or [], new)
        for name, so_far in results.items():
            so_far.append(inner[name])
            room -= 2 * so_far[-1].nbytes + _ARRAY_OVERHEAD
        if room < 0:
            raise InputError(
                f"{step.label}: after {count + 1:,} iterations, its results are over the limit "
                "for one run's memory (GRAPHKILN_MAX_RUN_BYTES).",
                "run_too_large",
            )
        if condition and not _only_element(step, inner[condition.after], "the body's condition"):
            break
    for stacked in step.stacked:
        outputs = results[stacked.part.name]
        values[stacked.whole] = (
            _stacked(step, outputs[::-1] if stacked.backward else outputs, stacked.axis)
            if outputs
            else _make_empty_result(step, stacked, values)
        )
    values.update((value.final, inner[value.before]) for value in step.carried)
    values.update((v.final, values[v.initial] + results[v.after]) for v in step.appended)


def _bytes_added(old: Sequence[Array], new: Sequence[Array]) -> int:
    """An estimate that does not walk the sequences: their ends stand for what came or went."""
    added = len(new) - len(old)
    longer = new if added > 0 else old
    return added and added * (max(longer[0].nbytes, longer[-1].nbytes) + _ARRAY_OVERHEAD)


def _parts(scanned: Scanned, whole: Array) -> Array:
    parts = np.moveaxis(whole, scanned.axis, 0)
    return np.ascontiguousarray(parts[::-1] if scanned.backward else parts)


def _counts(step: LoopStep, values: Values, scanned: Iterable[Array]) -> Iterable[int]:
    if step.condition is None:
        lengths = [len(parts) for parts in scanned]
        if len(set(lengths)) > 1:
            raise InputError(
                f"{step.label}: its inputs have the lengths {lengths}.", "invalid_shape"
            )
        return range(lengths[0])
    initial = step.condition.initial
    if initial and not _only_element(step, values[initial], "the condition"):
        return ()
    if step.limit:
        return range(_only_element(step, values[step.limit], "the trip count"))
    return itertools.count()


def _only_element(step: LoopStep, array: Array, what: str) -> int:
    if array.size != 1:
        raise RunError(f"{step.label}: {what} has {array.size} elements, not 1.")
    return int(array.item())


def _check_shapes(step: LoopStep, parts: Sequence[Array]) -> None:
    if len(shapes := {part.shape for part in parts}) > 1:
        raise RunError(f"{step.label}: its iterations gave the shapes {sorted(shapes)[:2]}.")


def _stacked(step: LoopStep, parts: Sequence[Array], axis: int = 0) -> Array:
    _check_shapes(step, parts)
    return np.stack(parts, axis)


def _make_empty_result(step: LoopStep, stacked: Scanned, values: Values) -> Array:
    """A scan output of a loop that ran no iteration on `values`."""
    part = stacked.part
    if not part.dtype:
        raise RunError(f"{step.label}: it never ran, and the model has no type for its results.")
    shape = infer_part_shape(step, stacked, values)
    empty = np.empty((0, *(shape or ())), numpy_dtype(part.dtype))
    return empty if shape is None else np.moveaxis(empty, 0, stacked.axis)
