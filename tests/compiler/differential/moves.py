"""Steps that move elements: views, concatenation, padding, gather and scatter."""

import math

import numpy as np

from tests.compiler.differential.arithmetic import broadcastable
from tests.compiler.differential.draft import (
    BOOL,
    INT64,
    REQUESTS,
    fixed,
    is_fixed,
    need,
    per_request,
    times,
)

(_ONE,) = fixed(1)


def transpose(d, x):
    need(x.rank)
    return d.node("Transpose", x, perm=d.random.sample(range(x.rank), x.rank))


def reshape(d, x):
    """Merges a run of axes, and may split it again in another way."""
    first = d.between(0, x.rank)
    last = d.between(first, min(first + 3, x.rank))
    run, merged = x.shape[first:last], times(x.shape[first:last])
    factor = d.pick(*(n for n in range(1, 18) if math.gcd(*merged) % n == 0))
    split = [*fixed(factor), tuple(size // factor for size in merged)]
    middle = d.pick([merged], [merged], split, split[::-1], run[::-1])
    shape = [*x.shape[:first], *middle, *x.shape[last:]]
    unknown = [n for n, size in enumerate(shape) if size not in x.shape and not is_fixed(size)]
    if unknown or d.chance(0.3):
        shape[d.pick(*unknown or range(len(shape)))] = fixed(-1)[0]
    if first and shape[0] == x.shape[0] and d.chance(0.3):
        shape[0] = fixed(0)[0]
    elif d.opset >= 14 and d.chance(0.3):
        return d.node("Reshape", x, d.sizes(shape), allowzero=1)
    return d.node("Reshape", x, d.sizes(shape))


def change_rank(d, x):
    ones = [axis for axis, size in enumerate(x.shape) if size == _ONE]
    if ones and d.chance(0.6):
        return d.node_with("Squeeze", x, 13, "axes", [d.axis(x.rank, d.pick(*ones))])
    if d.chance(0.3):
        return d.node("Flatten", x, axis=d.axis(x.rank))
    return d.node_with("Unsqueeze", x, 13, "axes", [d.axis(x.rank + 1)])


def slice_(d, x):
    axes = d.some_axes(x.rank)[:2]
    steps = [d.pick(1, 1, 1, 2, 3, -1, -2) if d.opset >= 10 else 1 for _ in axes]
    starts, ends = [], []
    for axis, step in zip(axes, steps, strict=True):
        size = max(x.shape[axis])
        low = d.pick(0, 0, 1, size // 3, -2, -size - 3)
        high = d.pick(2**63 - 1, 2**31 - 1, -1, size // 2 + 1, size + 2)
        starts.append(low if step > 0 else high)
        ends.append(high if step > 0 else d.pick(low, -(2**63)))
    if d.opset < 10:
        return d.node("Slice", x, starts=starts, ends=ends, axes=axes)
    limits = [
        d.size() if step > 0 and d.chance(0.2) else end
        for end, step in zip(fixed(*ends), steps, strict=True)
    ]
    axes = [d.axis(x.rank, axis) for axis in axes]
    return d.node(
        "Slice", x, d.sizes(fixed(*starts)), d.sizes(limits), *map(d.constant, (axes, steps))
    )


def split(d, x):
    axis = d.axis(x.rank)
    size = x.shape[axis]
    if d.opset >= 18 and d.chance(0.4):
        parts = d.node("Split", x, outputs=2, axis=axis, num_outputs=2)
    else:
        need(is_fixed(size))
        cut = d.pick(size[0] // 2, d.between(0, size[0]))
        parts = d.node_with("Split", x, 13, "split", [cut, size[0] - cut], outputs=2, axis=axis)
    if parts[0].shape == parts[1].shape and x.is_float:
        return d.node("Mul", *parts, rounds=True)
    return d.pick(*parts)


def concat(d, x):
    axis, parts = d.axis(x.rank), [x]
    for _ in range(d.between(1, 2)):
        shape = list(x.shape)
        shape[axis] = d.pick(shape[axis], d.size())
        parts.insert(d.between(0, len(parts)), d.partner(shape, x.dtype))
    return d.node("Concat", *parts, axis=axis)


def repeat(d, x):
    if d.chance(0.4):
        return d.node("Tile", x, d.sizes(fixed(*(d.pick(1, 1, 2, 3) for _ in x.shape))))
    shape = [d.size() if size == _ONE else d.pick(size, _ONE) for size in x.shape]
    return d.node("Expand", x, d.sizes(d.shape(d.between(0, 1)) + shape))


def pad(d, x):
    need(x.rank and x.is_filled)
    mode = d.pick("constant", "constant", "edge", "reflect", "wrap" if d.opset >= 19 else "edge")
    amounts = [d.pick(0, 0, 1, 2, -(mode == "constant")) for _ in range(2 * x.rank)]
    limits = [min(size) - (mode == "reflect") for size in x.shape] * 2
    if mode != "constant":
        amounts = list(map(min, amounts, limits))
    need(all(min(size) > 2 for size, n in zip(x.shape * 2, amounts, strict=True) if n < 0))
    if d.opset < 11:
        return d.node("Pad", x, pads=amounts, mode=mode, value=d.pick(0.0, 1.5))
    fill = d.pick(None, d.constant(1, x.dtype))
    return d.node("Pad", x, d.sizes(fixed(*amounts)), fill, mode=mode)


def shuffle_blocks(d, x):
    need(x.rank == 4)
    mode = {"mode": d.pick("DCR", "CRD")} if d.opset >= 11 else {}
    if d.chance(0.5):
        return d.node("DepthToSpace", x, blocksize=2, **mode)
    return d.node("SpaceToDepth", x, blocksize=2)


def _indices(d, shape, size, dtype=INT64):
    need(min(size) and max(times(shape)) < 20_000)
    lowest = -1 if d.opset >= 11 else 0
    if is_fixed(*shape) and d.chance(0.5):
        return d.constant(d.numbers.integers(lowest * min(size), min(size), per_request(shape)[0]))
    pairs = zip(per_request(shape), size, strict=True)
    return d.given([np.asarray(d.numbers.integers(lowest * n, n, s), dtype) for s, n in pairs])


def gather(d, x):
    axis, dtype = d.axis(x.rank), d.pick(INT64, np.int32)
    if d.chance(0.6):
        indices = _indices(d, d.shape(d.between(0, 2)), x.shape[axis], dtype)
        return d.node("Gather", x, indices, axis=axis)
    shape = [d.pick(size, size, tuple(min(n, 2) for n in size)) for size in x.shape]
    shape[axis] = d.size()
    return d.node("GatherElements", x, _indices(d, shape, x.shape[axis], dtype), axis=axis)


def _counting(d, size):
    """Indices into an axis of this size, from a range whose end is computed."""
    end = d.node("Gather", d.sizes([size]), d.constant(0))
    indices = d.node("Range", d.constant(d.pick(0, 0, 1, -1)), end, d.constant(d.pick(1, 1, 2)))
    if d.chance(0.2):
        return d.node("Sub", d.node("Sub", end, d.constant(1)), indices)
    return indices


def gather_by_ranges(d, x):
    """`x[rows[:, None], columns]`, in the two ways in which PyTorch exports it."""
    need(x.rank >= 2 and x.is_filled)
    rows = d.node_with("Unsqueeze", _counting(d, x.shape[0]), 13, "axes", [1])
    columns = _counting(d, x.shape[1])
    if d.chance(0.5):
        flat = d.node("Reshape", x, d.sizes([*fixed(-1), *x.shape[2:]]))
        starts = d.node("Mul", rows, d.sizes(x.shape[1:2]))
        return d.node("Gather", flat, d.node("Add", starts, columns))
    grid = d.node("Shape", d.node("Max", rows, columns))
    spread = (d.node("Expand", indices, grid) for indices in (rows, columns))
    pairs = (d.node_with("Unsqueeze", indices, 13, "axes", [2]) for indices in spread)
    return d.node("GatherND", x, d.node("Concat", *pairs, axis=2))


def sample_grid(d, x):
    need(x.rank == 4 and x.is_filled and x.is_finite and min(map(min, x.shape[2:])) > 1)
    grid = d.partner([x.shape[0], d.size(), d.size(), *fixed(2)], x.dtype)
    need(grid.is_finite and grid.is_filled)
    mode = d.pick("nearest", "linear" if d.opset >= 20 else "bilinear")
    padding = d.pick("zeros", "border", "reflection")
    settings = {"mode": mode, "padding_mode": padding, "align_corners": d.between(0, 1)}
    return d.node("GridSample", x, grid, rounds=True, **settings)


def _coordinates(d, shape, sizes):
    parts = [_indices(d, [*shape, _ONE], size) for size in sizes]
    return d.node("Concat", *parts, axis=len(shape))


def gather_tuples(d, x):
    batch = d.between(0, min(x.rank - 1, d.opset >= 12))
    addressed = x.shape[batch : d.between(batch + 1, x.rank)]
    indices = _coordinates(d, x.shape[:batch] + d.shape(d.between(0, 2)), addressed)
    return d.node("GatherND", x, indices, **({"batch_dims": 1} if batch else {}))


def scatter(d, x):
    """Indices repeat only under a reduction: the order of plain updates is not defined."""
    need(x.is_filled and x.is_finite and x.rank)
    how = (
        {"reduction": d.pick("add", "mul", "max", "min")} if d.opset >= 18 and d.chance(0.6) else {}
    )
    axis, count = d.axis(x.rank), d.size() if how else _ONE
    if d.chance(0.5):
        shape = list(x.shape)
        shape[axis] = count
        indices = _indices(d, shape, x.shape[axis])
        op_type, how = "ScatterElements" if d.opset >= 11 else "Scatter", how | {"axis": axis}
    else:
        width = d.between(1, x.rank)
        op_type, shape = "ScatterND", [count, *x.shape[width:]]
        indices = _coordinates(d, [count], x.shape[:width])
    updates = d.partner(shape, x.dtype)
    need(updates.is_finite)
    return d.node(op_type, x, indices, updates, rounds=x.is_float, **how)


def triangle(d, x):
    return d.node("Trilu", x, d.constant(d.between(-2, 2)), upper=d.between(0, 1))


def resize(d, x):
    need(x.rank == 4 and x.is_filled and x.is_finite and d.opset >= 11)
    mode = d.pick("nearest", "linear", "cubic") if x.is_float else "nearest"
    transformations = ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")
    attributes = {
        "mode": mode,
        "coordinate_transformation_mode": d.pick(*transformations),
        "nearest_mode": d.pick("floor", "round_prefer_floor", "round_prefer_ceil", "ceil"),
    }
    nothing = d.constant([], np.float32)
    nothing.is_parameter = True
    if d.chance(0.6):
        scales = [1, 1, d.pick(2, 2, 3, 0.5, 1.5, 1.3), d.pick(2, 2, 1, 0.75)]
        target = [d.constant(scales, np.float32)]
        target[0].is_parameter = True
    else:
        target = [nothing, d.sizes([*x.shape[:2], d.size(), d.size()])]
    y = d.node("Resize", x, nothing, *target, rounds=mode != "nearest", **attributes)
    # ONNX Runtime copies the input whenever the shape stays, whatever the scales say.
    need(all(a.shape != b.shape and b.size for a, b in zip(x.arrays, y.arrays, strict=True)))
    return y


def top(d, x):
    need(x.is_finite and x.is_filled and d.opset >= 11)
    axis = d.axis(x.rank)
    count = d.sizes(fixed(d.between(1, min(x.shape[axis]))))
    return d.pick(*d.node("TopK", x, count, outputs=2, axis=axis, largest=d.between(0, 1)))


def end_slice(d, x):
    """The result's shape depends on data."""
    need(x.rank)
    if d.chance(0.5):
        return d.node("NonZero", d.node("Cast", x, to=9))
    axis = d.axis(x.rank)
    return d.node("Compress", x, d.input([x.shape[axis]], BOOL), axis=axis)


def fill(d, x):
    value = d.node("ConstantOfShape", d.sizes(broadcastable(d, x.shape)))
    return d.node("Add", x, value, rounds=True)


def reverse_sequences(d, x):
    need(x.rank >= 2 and x.is_filled)
    time = d.between(0, 1)
    sizes = [(x.shape[time][n], x.shape[1 - time][n]) for n in range(REQUESTS)]
    lengths = d.given([d.numbers.integers(1, steps + 1, count) for steps, count in sizes])
    return d.node("ReverseSequence", x, lengths, time_axis=time, batch_axis=1 - time)


STEPS = {
    transpose: 9,
    reshape: 9,
    change_rank: 3,
    slice_: 6,
    split: 3,
    concat: 5,
    repeat: 3,
    pad: 4,
    shuffle_blocks: 2,
    gather: 4,
    gather_tuples: 1,
    gather_by_ranges: 1.5,
    sample_grid: 2,
    scatter: 3,
    triangle: 1,
    resize: 4,
    top: 1,
    end_slice: 1,
    fill: 1,
    reverse_sequences: 0.5,
}
