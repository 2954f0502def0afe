"""Operators that read or write at positions which come from data."""

from collections.abc import Sequence

from app.compiler.builder import Builder, UnsupportedError
from app.compiler.dtypes import INT64, is_integer
from app.compiler.folding import scalar_of
from app.compiler.graph import Node
from app.compiler.guards import at_least, equal
from app.compiler.importer.operators.constants import checked_shape
from app.compiler.importer.operators.normalization import per_channel
from app.compiler.importer.progressions import counts_within, gather_as_view
from app.compiler.importer.registry import Call, normal_axis, operator
from app.compiler.primitives.indexing import Addressing, CheckIndex, Gather, Scatter
from app.compiler.sizes import Shape, Size, product

_COMBINE = {"none": None, "add": "add", "mul": "mul", "max": "max", "min": "min"}


def _checked(b: Builder, data: Node, addressing: Addressing, indices: Sequence[Node]) -> list[Node]:
    """The index tensors as int64, once the axes that they address are known to exist."""
    if 0 not in addressing.shape:
        for axis, source in enumerate(addressing.follows):
            needed = 1 if source is None else addressing.shape[source]
            reason = f"axis {axis} of the data has size {{}}, and the indices need {{}}"
            b.sizes.require(reason, at_least(data.shape[axis], needed))
    if not all(is_integer(index.dtype) for index in indices):
        raise TypeError("the indices are not integers")
    return [b.cast(index, INT64) for index in indices]


def check_indices(b: Builder, indices: Node, limit: Size) -> Node:
    """`indices` as int64, for an operator whose indices do not count from the end.

    The run fails unless each is in `range(limit)`.
    """
    if not is_integer(indices.dtype):
        raise TypeError("the indices are not integers")
    indices = b.cast(indices, INT64)
    if 0 in indices.shape or (limit != 0 and counts_within(b, indices, limit)):
        return indices
    return b.add(CheckIndex(limit), indices)


def look_up(b: Builder, data: Node, addressing: Addressing, indices: Sequence[Node]) -> Node:
    indices = _checked(b, data, addressing, indices)
    view = (
        None
        if 0 in addressing.shape or not data.rank
        else gather_as_view(b, data, addressing, indices)
    )
    return view or b.add(Gather(addressing), data, *indices)


def _scatter(
    b: Builder,
    data: Node,
    updates: Node,
    addressing: Addressing,
    indices: Sequence[Node],
    reduction: str = "none",
) -> Node:
    for given, needed in zip(updates.shape, addressing.shape, strict=True):
        b.sizes.require("the updates have size {} where the indices have {}", equal(given, needed))
    if 0 in updates.shape:
        return data
    if reduction not in _COMBINE:
        raise UnsupportedError(f"native code has no reduction {reduction!r}")
    primitive = Scatter(addressing, _COMBINE[reduction])
    return b.add(primitive, data, updates, *_checked(b, data, addressing, indices))


def take(b: Builder, data: Node, indices: Node, axis: int) -> Node:
    """As `numpy.take`."""
    before, size, after = data.shape[:axis], data.shape[axis], data.shape[axis + 1 :]
    shape = before + indices.shape + after
    if isinstance(known := scalar_of(indices), int):
        needed = known + 1 if known >= 0 else -known
        b.sizes.require(f"index {known} is outside an axis of size {{}}", at_least(size, needed))
        return b.reshape(b.slice(data, axis, known if known >= 0 else size + known, 1), shape)
    follows = (*range(axis), None, *range(axis + indices.rank, len(shape)))
    spread = b.reshape(indices, indices.shape + (1,) * len(after))
    return look_up(b, data, Addressing(shape, follows), [spread])


def _along_axis(data: Node, shape: Shape, axis: int) -> Addressing:
    if data.rank != len(shape):
        raise ValueError("the indices do not have the data's rank")
    return Addressing(shape, tuple(None if a == axis else a for a in range(data.rank)))


def take_along(b: Builder, data: Node, indices: Node, axis: int) -> Node:
    """As `numpy.take_along_axis`, without broadcasting."""
    return look_up(b, data, _along_axis(data, indices.shape, axis), [indices])


def _by_tuples(b: Builder, call: Call, batch: int) -> tuple[Addressing, list[Node]]:
    """For indices whose last axis holds the coordinates of a sub-tensor."""
    data, indices = call[0], call[1]
    last = indices.rank - 1
    width = call.ports.fix(indices.shape[last])
    if batch + width > data.rank or not 0 <= batch <= last:
        raise ValueError("the indices address more axes than the data has")
    rest: Shape = data.shape[batch + width :]
    follows = (*range(batch), *[None] * width, *range(last, last + len(rest)))
    spread = indices.shape[:last] + (1,) * len(rest)
    parts = [b.reshape(b.slice(indices, last, column, 1), spread) for column in range(width)]
    return Addressing(indices.shape[:last] + rest, follows), parts


@operator("Gather", computes=False)
def gather(b: Builder, call: Call) -> Node:
    return take(b, call[0], call[1], call.axis(call[0].rank))


@operator("GatherElements", computes=False)
def gather_elements(b: Builder, call: Call) -> Node:
    return take_along(b, call[0], call[1], call.axis(call[0].rank))


@operator("GatherND", computes=False)
def gather_nd(b: Builder, call: Call) -> Node:
    return look_up(b, call[0], *_by_tuples(b, call, call.get("batch_dims", 0)))


@operator("Scatter", "ScatterElements", unless="the reduction is a mean")
def scatter_elements(b: Builder, call: Call) -> Node:
    addressing = _along_axis(call[0], call[1].shape, call.axis(call[0].rank))
    return _scatter(b, call[0], call[2], addressing, [call[1]], call.get("reduction", "none"))


@operator("ScatterND", unless="the reduction is a mean")
def scatter_nd(b: Builder, call: Call) -> Node:
    addressing, indices = _by_tuples(b, call, 0)
    return _scatter(b, call[0], call[2], addressing, indices, call.get("reduction", "none"))


@operator("TensorScatter", computes=False)
def tensor_scatter(b: Builder, call: Call) -> Node:
    cache, update, starts = call[0], call[1], call.optional(2)
    axis = call.axis(cache.rank)
    for other in set(range(cache.rank)) - {axis}:
        reason = f"the cache and the update have sizes {{}} and {{}} on axis {other}"
        b.sizes.require(reason, equal(cache.shape[other], update.shape[other]))
    positions = b.iota(update.shape[axis], axis, cache.rank)
    starts = per_channel(b, starts, update, 0) if starts else b.scalar(0, INT64)
    positions = b.map("add", positions, starts)
    if call.choice("mode", "linear", "circular") == "circular":
        wrapped = b.map("fmod", positions, b.size(cache.shape[axis], INT64))
        positions = b.map("where", b.map("lt", starts, 0), starts, wrapped)
    positions = check_indices(b, positions, cache.shape[axis])
    return _scatter(b, cache, update, _along_axis(cache, update.shape, axis), [positions])


@operator("MaxUnpool", computes=False)
def max_unpool(b: Builder, call: Call) -> Node:
    x, taps = call[0], call.get("kernel_shape")
    strides, pads = call.get("strides", [1] * len(taps)), call.get("pads", [0] * 2 * len(taps))
    axes = zip(x.shape[2:], taps, strides, pads[: len(taps)], pads[len(taps) :], strict=True)
    sides = [
        (size - 1) * stride + tap - before - after for size, tap, stride, before, after in axes
    ]
    shape = checked_shape(b, call.sizes(2) or [*x.shape[:2], *sides])
    values, indices = (b.reshape(given, (product(given.shape),)) for given in call.inputs[:2])
    flat = b.full((product(shape),), 0, x.dtype)
    indices = check_indices(b, indices, product(shape))
    return b.reshape(
        _scatter(b, flat, values, _along_axis(flat, indices.shape, 0), [indices]), shape
    )


@operator("ReverseSequence", computes=False)
def reverse_sequence(b: Builder, call: Call) -> Node:
    x, time, batch = call[0], call.get("time_axis"), call.get("batch_axis")
    if {time, batch} != {0, 1}:
        raise ValueError("the axes are not 0 and 1")
    lengths = per_channel(b, check_indices(b, call[1], x.shape[time] + 1), x, batch)
    step = b.iota(x.shape[time], time, x.rank)
    mirrored = b.map("sub", b.map("sub", lengths, 1), step)
    source = b.map("where", b.map("lt", step, lengths), mirrored, step)
    return look_up(b, x, _along_axis(x, x.shape, time), [source])


@operator("OneHot", computes=False)
def one_hot(b: Builder, call: Call) -> Node:
    indices, values = b.cast(call[0], INT64), call[2]
    given = call.sizes(1) if is_integer(call[1].dtype) else None
    depth = given[0] if given else int(call.ports.constant(call[1]).item())
    b.sizes.require("the depth is {}", at_least(depth, 1))
    rank = indices.rank + 1
    axis = normal_axis(call.get("axis"), rank)
    indices = b.reshape(indices, (*indices.shape[:axis], 1, *indices.shape[axis:]))
    wrapped = b.map("add", indices, b.size(depth, INT64))
    hot = b.map(
        "eq", b.map("where", b.map("lt", indices, 0), wrapped, indices), b.iota(depth, axis, rank)
    )
    off, on = (take(b, values, b.scalar(which, INT64), 0) for which in (0, 1))
    return b.map("where", hot, on, off)


@operator("Trilu", computes=False)
def triangle(b: Builder, call: Call) -> Node:
    x, shift = call[0], call.optional(1)
    *_, rows, columns = x.shape
    distance = b.map("sub", b.iota(columns, 1, 2), b.iota(rows, 0, 2))
    limit = b.only_element(shift) if shift else 0
    kept = b.map("le", limit, distance) if call.get("upper") else b.map("le", distance, limit)
    return b.map("where", kept, x, 0)
