"""Sampling an image at coordinates that come from data, and making such coordinates."""

import functools
import itertools

from app.compiler.builder import Builder, UnsupportedError
from app.compiler.dtypes import INT64, is_float
from app.compiler.graph import Node
from app.compiler.guards import equal
from app.compiler.importer.operators.constants import checked_shape
from app.compiler.importer.operators.indexing import look_up
from app.compiler.importer.registry import Call, operator
from app.compiler.primitives.indexing import Addressing
from app.compiler.sizes import Size

Tap = tuple[Node, Node, Node]
"""Along one axis: an index, its weight, and whether it lies in the image."""


@operator("AffineGrid")
def affine_grid(b: Builder, call: Call) -> Node:
    """ONNX's definition fails for a batch of 1, and counts its points with a float Range."""
    theta, (batch, _, *sides) = call[0], checked_shape(b, call.sizes(1))
    rank = len(sides)
    for size, expected in zip(theta.shape, (batch, rank, rank + 1), strict=True):
        b.sizes.require("theta has size {} where {} is expected", equal(size, expected))
    columns = [
        b.reshape(b.slice(theta, 2, column, 1), (batch, *[1] * rank, rank))
        for column in range(rank + 1)
    ]
    terms = []
    for axis, size in enumerate(sides, 1):
        doubled = b.map("mul", b.cast(b.iota(size, axis, rank + 2), theta.dtype), 2)
        last = b.size(size - 1, theta.dtype)
        span = last if call.get("align_corners") else b.size(size, theta.dtype)
        # With align_corners, ONNX Runtime gives an axis of size 1 the coordinate 1.
        centers = b.map("div", b.map("sub", doubled, last), span)
        centers = b.map("where", b.map("eq", span, 0), 1, centers)
        terms.append(b.map("mul", columns[rank - axis], centers))
    return _combined(b, "add", *terms, columns[rank])


@operator("GridSample", unless="it is cubic, or samples integers")
def grid_sample(b: Builder, call: Call) -> Node:
    x, grid = call[0], b.cast(call[1], call[0].dtype if is_float(call[0].dtype) else call[1].dtype)
    (batch, channels, *sides), last = x.shape, grid.rank - 1
    mode = call.choice("mode", "linear", "bilinear", "nearest", "cubic", "bicubic")
    if "cubic" in mode or x.dtype != grid.dtype:
        raise UnsupportedError("it is cubic, or samples integers")
    if not sides or x.rank != grid.rank:
        raise ValueError("the grid does not have the input's rank")
    b.sizes.require("the grid has {} coordinates, not {}", equal(grid.shape[last], len(sides)))
    b.sizes.require("the batch sizes {} and {} differ", equal(batch, grid.shape[0]))
    points = grid.shape[1:last]
    addressing = Addressing((batch, channels, *points), (0, 1, *[None] * len(sides)))
    taps = [
        _taps(b, call, b.reshape(b.slice(grid, last, column, 1), (batch, 1, *points)), size)
        for column, size in zip(reversed(range(len(sides))), sides, strict=True)
    ]
    terms = []
    for corner in itertools.product(*taps):
        indices, weights, inside = zip(*corner, strict=True)
        term = b.map("mul", look_up(b, x, addressing, indices), _combined(b, "mul", *weights))
        if call.get("padding_mode") == "zeros":
            term = b.map("where", _combined(b, "and", *inside), term, 0)
        terms.append(term)
    return _combined(b, "add", *terms)


def _combined(b: Builder, operation: str, *nodes: Node) -> Node:
    return functools.reduce(functools.partial(b.map, operation), nodes)


def _taps(b: Builder, call: Call, coordinate: Node, size: Size) -> list[Tap]:
    """The coordinates -1 and 1 are the outer pixels' centres, or else their outer edges."""
    margin = 0.0 if call.get("align_corners") else 0.5
    last = b.size(size - 1, coordinate.dtype)
    span = b.map("add", last, 2 * margin)
    at = b.map("mul", b.map("mul", b.map("add", coordinate, 1), span), 0.5)
    is_nearest = call.get("mode") == "nearest"
    if is_nearest:  # before the reflection, which would turn a tie the other way
        at = b.map("add", b.map("round", b.map("sub", at, margin)), margin)
    padding = {"zeros": None, "border": "clamp", "reflection": "reflect"}[call.get("padding_mode")]
    if padding == "reflect":
        period = b.map("max", b.map("mul", span, 2), 1)
        phase = b.map("fmod", b.map("abs", at), period)
        at = b.map("min", phase, b.map("sub", period, phase))
    at = b.map("sub", at, margin)
    if padding:
        at = b.map("min", b.map("max", at, 0), last)

    def tap(position: Node, weight: Node) -> Tap:
        inside = b.map("and", b.map("le", 0, position), b.map("le", position, last))
        return b.cast(b.map("where", inside, position, 0), INT64), weight, inside

    if is_nearest:
        return [tap(at, b.scalar(1, at.dtype))]
    below = b.map("floor", at)
    rest = b.map("sub", at, below)
    above = b.map("add", below, 1)
    return [
        tap(below, b.map("sub", 1, rest)),
        tap(b.map("min", above, last) if padding else above, rest),
    ]
