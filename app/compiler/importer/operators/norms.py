"""Lp norms whose powers neither overflow nor underflow while the norm itself is in range."""

import math
from collections.abc import Sequence

from app.compiler.builder import Builder
from app.compiler.dtypes import FLOAT32, FLOAT64
from app.compiler.graph import Node


def compute_norm(b: Builder, x: Node, p: int, axes: Sequence[int]) -> Node:
    """The norm in float64. The reduced `axes` stay, with size 1."""
    widened = b.cast(x, FLOAT64)
    if p == 1 or (p == 2 and x.dtype == FLOAT32):
        return compute_root(b, b.reduce("add", compute_abs_power(b, widened, p), axes), p)
    max_magnitude = b.reduce("max", b.map("abs", widened), axes)
    is_positive_finite = b.map(
        "and", b.map("lt", 0, max_magnitude), b.map("lt", max_magnitude, math.inf)
    )
    scale = b.map("where", is_positive_finite, max_magnitude, 1)
    powers = compute_abs_power(b, b.map("div", widened, scale), p)
    return b.map("mul", compute_root(b, b.reduce("add", powers, axes), p), scale)


def compute_abs_power(b: Builder, x: Node, p: int) -> Node:
    """`abs(x) ** p`."""
    if p == 2:
        return b.map("mul", x, x)
    return b.map("abs", x) if p == 1 else b.map("pow", b.map("abs", x), p)


def compute_root(b: Builder, x: Node, p: int) -> Node:
    """`x ** (1 / p)`."""
    if p == 2:
        return b.map("sqrt", x)
    return x if p == 1 else b.map("pow", x, 1 / p)
