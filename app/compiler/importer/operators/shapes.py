"""Operators that rearrange a tensor without computing."""

from collections.abc import Mapping, Sequence

from app.compiler.builder import Builder, UnsupportedError
from app.compiler.dtypes import BOOL, INT64
from app.compiler.folding import scalar_of
from app.compiler.graph import Node
from app.compiler.guards import at_least, equal
from app.compiler.importer.operators.constants import checked_shape
from app.compiler.importer.operators.indexing import take
from app.compiler.importer.registry import Call, normal_axis, operator
from app.compiler.primitives.indexing import Pad
from app.compiler.primitives.views import Source
from app.compiler.sizes import Size, ceil_divide, maximum, minimum, product, total

_ENDLESS = 2**62
"""Exporters write a number beyond this for a slice without an end."""
_LONGEST_STEP = 2**40
_LONGEST_FORMULA = 100


@operator("Identity", computes=False)
def identity(b: Builder, call: Call) -> Node:
    return call[0]


@operator("Dropout", since=7, computes=False, unless="it may be in training mode")
def dropout(b: Builder, call: Call) -> Sequence[Node]:
    training = call.optional(2)
    if training is not None and scalar_of(training) != 0:
        raise UnsupportedError("it may be in training mode")
    return call[0], b.full(call[0].shape, 1, BOOL if call.opset >= 10 else call[0].dtype)


@operator("Reshape", since=5, computes=False)
def reshape(b: Builder, call: Call) -> Node:
    x, shape = call[0], call.sizes(1) or []
    free = []
    for axis, size in enumerate(shape):
        if b.sizes.guard(at_least(size, 1), usual=True):
            continue
        b.sizes.require("the size {} is not allowed", at_least(size, -1))
        if b.sizes.guard(equal(size, -1), usual=True):
            shape[axis] = 1
            free.append(axis)
        elif call.get("allowzero"):
            shape[axis] = 0
        elif axis < x.rank:
            shape[axis] = x.shape[axis]
        else:
            raise b.sizes.error(f"the input has no axis {axis} to copy")
    count, given = product(x.shape), product(shape)
    if len(free) > 1:
        raise b.sizes.error("more than one size is -1")
    if free and given == 0:
        # Empty axes that were copied cancel on both sides.
        shape[free[0]] = product(n for n in x.shape if n != 0) // product(
            n for n in shape if n != 0
        )
    elif free:
        shape[free[0]] = b.extent(count // given)
    b.sizes.require("{} elements cannot be reshaped to {}", equal(count, product(shape)))
    return b.reshape(x, tuple(shape))


@operator("Flatten", computes=False)
def flatten(b: Builder, call: Call) -> Node:
    shape, axis = call[0].shape, call.get("axis")
    if abs(axis) > len(shape):
        raise ValueError("the axis is out of range")
    return b.reshape(call[0], (product(shape[:axis]), product(shape[axis:])))


@operator("Squeeze", computes=False)
def squeeze(b: Builder, call: Call) -> Node:
    x, given = call[0], call.integers(1, "axes")
    if not given:
        axes = [a for a, size in enumerate(x.shape) if b.sizes.guard(equal(size, 1), usual=False)]
        return b.squeeze(x, axes)
    axes = [normal_axis(axis, x.rank) for axis in given]
    for axis in axes:
        b.sizes.require(f"axis {axis} has size {{}}, not {{}}", equal(x.shape[axis], 1))
    return b.squeeze(x, axes)


@operator("Unsqueeze", computes=False)
def unsqueeze(b: Builder, call: Call) -> Node:
    x, given = call[0], call.integers(1, "axes") or []
    rank = x.rank + len(given)
    axes = {normal_axis(axis, rank) for axis in given}
    if len(axes) < len(given):
        raise ValueError("an axis is repeated")
    sizes = iter(x.shape)
    return b.reshape(x, tuple(1 if axis in axes else next(sizes) for axis in range(rank)))


@operator("Transpose", computes=False)
def transpose(b: Builder, call: Call) -> Node:
    order = call.get("perm", range(call[0].rank)[::-1])
    if sorted(order) != list(range(call[0].rank)):
        raise ValueError("perm is not a permutation of the axes")
    return b.transpose(call[0], order)


@operator("Expand", computes=False)
def expand(b: Builder, call: Call) -> Node:
    target = b.full(checked_shape(b, call.sizes(1)), 0, BOOL)
    x, target = b.align([call[0], target])
    rank = max(x.rank, target.rank)
    padded = ((1,) * (rank - node.rank) + node.shape for node in (x, target))
    return b.expand(x, tuple(map(b.broadcast_size, *padded)))


@operator("Tile", since=6, computes=False)
def tile(b: Builder, call: Call) -> Node:
    x = call[0]
    pairs = list(zip(checked_shape(b, call.sizes(1)), x.shape, strict=True))
    sources = [Source(2 * axis + 1) for axis in range(x.rank)]
    spread = b.view(x, tuple(size for pair in pairs for size in pair), sources)
    return b.reshape(spread, tuple(map(product, pairs)))


@operator("Concat", since=4, computes=False)
def concat(b: Builder, call: Call) -> Node:
    return b.concat(call.inputs, call.axis(call[0].rank))


@operator("Split", since=2, computes=False)
def split(b: Builder, call: Call) -> Sequence[Node]:
    x, count = call[0], len(call.wanted)
    axis = call.axis(x.rank)
    lengths = call.sizes(1, "split")
    if not lengths:
        each = ceil_divide(x.shape[axis], count)
        last = x.shape[axis] - each * (count - 1) if call.opset >= 18 else each
        lengths = [each] * (count - 1) + [last]
    if len(lengths) != count:
        raise b.sizes.error(f"{len(lengths)} lengths are given for {count} outputs")
    b.sizes.require("the parts add up to {}, not {}", equal(total(lengths), x.shape[axis]))
    parts, start = [], total([])
    for length in checked_shape(b, lengths):
        parts.append(b.slice(x, axis, start, length))
        start += length
    return parts


@operator("Slice", computes=False)
def slice_(b: Builder, call: Call) -> Node:
    x, starts, ends = call[0], call.sizes(1, "starts") or [], call.sizes(2, "ends") or []
    axes = call.integers(3, "axes") or range(len(starts))
    steps = call.integers(4) or [1] * len(starts)
    if 0 in steps or len({normal_axis(axis, x.rank) for axis in axes}) < len(axes):
        raise b.sizes.error("a step is 0, or an axis is repeated")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        axis = normal_axis(axis, x.rank)
        size = x.shape[axis]
        if size == 0:
            continue
        step = max(min(step, _LONGEST_STEP), -_LONGEST_STEP)
        low, high = (0, size) if step > 0 else (-1, size - 1)
        first = _clamp(b, start, size, (0, high), empty_above=step > 0)
        stop = _clamp(b, end, size, (low, high), empty_above=step < 0, empty_below=step > 0)
        length = b.extent(ceil_divide((stop - first) * (1 if step > 0 else -1), abs(step)))
        x = b.slice(x, axis, first, length, step if length != 1 else 1)
    return x


def _clamp(
    b: Builder,
    position: Size,
    size: Size,
    limits: tuple[Size, Size],
    empty_above: bool,
    empty_below: bool = False,
) -> Size:
    """A position counted from the start, within its limits.

    A min or max doubles the size's formula with each slice, so a guard stands in for it where the
    formula is long, and where the other outcome is an empty result, which is a variant anyway.
    """
    (low, high), is_long = limits, len(str(size)) > _LONGEST_FORMULA
    if isinstance(position, int) and abs(position) >= _ENDLESS:
        return high if position > 0 else low
    if b.sizes.guard(at_least(position, 0), usual=True):
        if empty_above or is_long:
            inside = b.sizes.guard(at_least(high, position), usual=empty_above or None)
            return position if inside else high
        return b.sizes.simplify(minimum(position, high))
    if empty_below or is_long:
        inside = b.sizes.guard(at_least(position + size, low), usual=empty_below or None)
        return position + size if inside else low
    return b.sizes.simplify(maximum(position + size, low))


@operator("Pad", since=2, computes=False)
def pad(b: Builder, call: Call) -> Node:
    x, amounts = call[0], call.sizes(1, "pads") or []
    axes = [normal_axis(axis, x.rank) for axis in call.integers(3) or range(x.rank)]
    before: list[Size] = [0] * x.rank
    after = before.copy()
    removed = {}
    for axis, *ends in zip(axes, amounts[: len(axes)], amounts[len(axes) :], strict=True):
        added = [size if b.sizes.guard(at_least(size, 0), usual=True) else 0 for size in ends]
        before[axis], after[axis] = added
        removed[axis] = (added[0] - ends[0], added[1] - ends[1])
    if call.get("mode") == "constant":  # one end may remove what the other has added
        given = call.optional(2)
        fill = b.only_element(given) if given else b.scalar(call.get("value", 0), x.dtype)
        return _cropped(b, pad_with(b, x, before, after, fill), removed)
    x = _cropped(b, x, removed)
    for axis in range(x.rank):
        if before[axis] != 0 or after[axis] != 0:
            x = take(
                b, x, _mirrored(b, call.get("mode"), x.shape[axis], before[axis], after[axis]), axis
            )
    return x


def _cropped(b: Builder, x: Node, amounts: Mapping[int, tuple[Size, Size]]) -> Node:
    for axis, (before, after) in amounts.items():
        length = x.shape[axis] - before - after
        if before != 0 or after != 0:
            b.sizes.require("the padding leaves {} elements", at_least(length, 0))
            x = b.slice(x, axis, before, b.extent(length))
    return x


def pad_with(
    b: Builder, x: Node, before: Sequence[Size], after: Sequence[Size], fill: Node
) -> Node:
    padding = Pad(tuple(before), tuple(after))
    if all(size == 0 for size in (*before, *after)):
        return x
    return b.expand(fill, padding.infer(x.type).shape) if 0 in x.shape else b.add(padding, x, fill)


def _mirrored(b: Builder, mode: str, size: Size, before: Size, after: Size) -> Node:
    """For each position of a padded axis, the position that it copies."""
    b.sizes.require("an axis of size {} has nothing to pad with", at_least(size, 1))
    position = b.map("sub", b.iota(before + size + after), b.size(before, INT64))
    if mode == "edge":
        return b.map("min", b.map("max", position, 0), b.size(size - 1, INT64))
    period = b.size({"wrap": size, "reflect": maximum(2 * size - 2, 1)}[mode], INT64)
    phase = b.map("fmod", b.map("add", b.map("fmod", position, period), period), period)
    return phase if mode == "wrap" else b.map("min", phase, b.map("sub", period, phase))


@operator("DepthToSpace", computes=False)
def depth_to_space(b: Builder, call: Call) -> Node:
    (batch, channels, height, width), block = call[0].shape, call.get("blocksize")
    if block < 1:
        raise ValueError("the block size is not positive")
    depth = channels // block**2
    b.sizes.require("{} channels do not split into {}", equal(channels, depth * block**2))
    if call.choice("mode", "DCR", "CRD") == "DCR":
        shape, order = (batch, block, block, depth, height, width), (0, 3, 4, 1, 5, 2)
    else:
        shape, order = (batch, depth, block, block, height, width), (0, 1, 4, 2, 5, 3)
    moved = b.transpose(b.reshape(call[0], shape), order)
    return b.reshape(moved, (batch, depth, height * block, width * block))


@operator("SpaceToDepth", computes=False)
def space_to_depth(b: Builder, call: Call) -> Node:
    (batch, channels, *sides), block = call[0].shape, call.get("blocksize")
    if block < 1:
        raise ValueError("the block size is not positive")
    for side in sides:
        b.sizes.require(
            f"the size {{}} is no multiple of {block}", equal(side, side // block * block)
        )
    height, width = (side // block for side in sides)
    order = (0, 3, 5, 1, 2, 4) if call.choice("mode", "DCR", "CRD") == "DCR" else (0, 1, 3, 5, 2, 4)
    moved = b.transpose(b.reshape(call[0], (batch, channels, height, block, width, block)), order)
    return b.reshape(moved, (batch, channels * block**2, height, width))
