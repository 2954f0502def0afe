"""Pooling over sliding windows."""

from collections.abc import Sequence

from app.compiler.builder import Builder
from app.compiler.dtypes import BOOL, FLOAT64, INT64
from app.compiler.graph import Node
from app.compiler.importer.operators.convolutions import compute_geometry
from app.compiler.importer.operators.indexing import look_up
from app.compiler.importer.operators.norms import compute_abs_power, compute_root
from app.compiler.importer.registry import Call, operator
from app.compiler.primitives.indexing import Addressing
from app.compiler.primitives.windows import Geometry, Window
from app.compiler.sizes import Shape, product


@operator("MaxPool")
def max_pool(b: Builder, call: Call) -> Sequence[Node]:
    x = call[0]
    geometry, _ = compute_geometry(b, call, x.shape[2:], call.get("kernel_shape"))
    maxima = b.add(Window("max", geometry), x)
    if not call.wants(1):
        return [maxima]
    return [maxima, _find_max_indices(b, x, maxima, geometry, bool(call.get("storage_order")))]


def _find_max_indices(
    b: Builder, x: Node, maxima: Node, geometry: Geometry, is_column_major: bool
) -> Node:
    """The index in the flattened `x` of each window's first maximum, or of its first NaN."""
    sides = x.shape[2:]
    rank = x.rank + len(sides)  # the output's axes, then those of the window
    coordinates, is_match = [], b.scalar(True, BOOL)
    for axis, size in enumerate(sides):
        starts = b.iota(geometry.output[axis], 2 + axis, rank)
        taps = b.iota(geometry.taps[axis], x.rank + axis, rank)
        offsets = b.map("mul", taps, geometry.dilations[axis])
        padded = b.map("add", b.map("mul", starts, geometry.strides[axis]), offsets)
        coordinate = b.map("sub", padded, b.size(geometry.before[axis], INT64))
        clamped = b.map("min", b.map("max", coordinate, 0), b.size(size - 1, INT64))
        is_match = b.map("and", is_match, b.map("eq", coordinate, clamped))
        coordinates.append(clamped)
    addressing = Addressing((*maxima.shape, *geometry.taps), (0, 1, *[None] * len(sides)))
    values = look_up(b, x, addressing, coordinates)
    is_maximum = b.map("eq", values, b.reshape(maxima, (*maxima.shape, *[1] * len(sides))))
    is_match = b.map("and", is_match, b.map("or", is_maximum, b.map("ne", values, values)))
    flat = b.scalar(0, INT64)
    for coordinate, size in zip(coordinates, sides, strict=True):
        flat = b.map("add", b.map("mul", flat, b.size(size, INT64)), coordinate)
    candidates = b.map("where", is_match, flat, b.size(product(sides) - 1, INT64))
    indices = b.reshape(b.reduce("min", candidates, range(x.rank, rank)), maxima.shape)
    if is_column_major:
        indices = _to_column_major(b, indices, sides)
    planes = b.reshape(b.iota(product(x.shape[:2])), (*x.shape[:2], *[1] * len(sides)))
    return b.map("add", b.map("mul", planes, b.size(product(sides), INT64)), indices)


def _to_column_major(b: Builder, indices: Node, shape: Shape) -> Node:
    """Convert row-major `indices` into a tensor of `shape`."""
    result = b.scalar(0, INT64)
    for size in reversed(shape):
        radix = b.size(size, INT64)
        result = b.map("add", b.map("mul", result, radix), b.map("fmod", indices, radix))
        indices = b.map("div", indices, radix)
    return result


@operator("AveragePool")
def average_pool(b: Builder, call: Call) -> Node:
    x = call[0]
    sides = x.shape[2:]
    geometry, after = compute_geometry(b, call, sides, call.get("kernel_shape"))
    counted = geometry
    if call.get("count_include_pad"):
        sides = tuple(a + n + z for a, n, z in zip(geometry.before, sides, after, strict=True))
        start = (0,) * len(sides)
        counted = Geometry(
            geometry.taps, geometry.strides, geometry.dilations, start, geometry.output
        )
    sums = b.add(Window("add", geometry), x)
    if not counted.ranges(sides, sides):
        return b.map("div", sums, b.size(product(geometry.taps), x.dtype))
    return b.map("div", sums, b.add(Window("add", counted), b.full((1, 1, *sides), 1, x.dtype)))


@operator("LpPool", since=2)
def lp_pool(b: Builder, call: Call) -> Node:
    geometry, _ = compute_geometry(b, call, call[0].shape[2:], call.get("kernel_shape"))
    powers = compute_abs_power(b, b.cast(call[0], FLOAT64), call.get("p"))
    norms = compute_root(b, b.add(Window("add", geometry), powers), call.get("p"))
    return b.cast(norms, call[0].dtype)
