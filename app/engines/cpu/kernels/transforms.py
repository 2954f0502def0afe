"""The transforms of Winograd's convolution F(m, 3): m outputs from m + 2 products.

They evaluate polynomials at 0, at infinity, and at pairs of opposite points. The points of F(4, 3)
lie nearer to 1 than the usual 1 and 2, which makes its rounding error several times smaller.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.polynomial import polynomial

from app.compiler.dtypes import Array
from app.engines.cpu.emit.values import Value

_POINTS = {2: (1.0,), 4: (0.625, 1.5)}


@dataclass(frozen=True)
class Transform:
    outputs: int

    @property
    def size(self) -> int:
        return self.outputs + 2

    @cached_property
    def _points(self) -> list[float]:
        return [0.0, *(sign * point for point in _POINTS[self.outputs] for sign in (1, -1))]

    def _without(self, point: float | None) -> Array:
        """The polynomial whose roots are the other points, lowest power first."""
        return np.asarray(polynomial.polyfromroots([p for p in self._points if p != point]))

    def filter_matrix(self) -> Array:
        rows = (
            np.power(p, range(3)) / polynomial.polyval(p, self._without(p)) for p in self._points
        )
        return np.array([*rows, [0, 0, 1]])

    def apply_to_input(self, values: Sequence[Value]) -> list[Value]:
        result = [_combine(values, self._without(0.0))]
        for point in _POINTS[self.outputs]:  # the rows of opposite points differ in sign only
            row = self._without(point)
            even, odd = _combine(values[::2], row[::2]), _combine(values[1::2], row[1::2] / point)
            result += [odd.multiply_add(point, even), odd.multiply_add(-point, even)]
        return [*result, _combine(values, self._without(None))]

    def apply_to_products(self, values: Sequence[Value]) -> list[Value]:
        pairs = list(zip(values[1:-1:2], values[2:-1:2], strict=True))
        parts = [a + b for a, b in pairs], [a - b for a, b in pairs]
        result = [
            _combine(parts[power % 2], np.power(_POINTS[self.outputs], power))
            for power in range(self.outputs)
        ]
        return [result[0] + values[0], *result[1:-1], result[-1] + values[-1]]

    def apply_to_variances(self, values: Sequence[Value], scale: float = 1) -> list[Value]:
        """Return `scale` times each output's variance, for independent errors in the products."""
        pairs = [a + b for a, b in zip(values[1:-1:2], values[2:-1:2], strict=True)]
        last = self.outputs - 1
        return [
            _combine(
                [values[0], *pairs, values[-1]],
                scale * np.array([n == 0, *np.power(_POINTS[self.outputs], 2 * n), n == last]),
            )
            for n in range(self.outputs)
        ]


def _combine(values: Sequence[Value], factors: Array) -> Value:
    """A weighted sum that starts from a term of weight 1, if there is one."""
    terms = [(float(f), value) for f, value in zip(factors, values, strict=False) if abs(f) > 1e-9]
    (factor, first), *others = sorted(terms, key=lambda term: term[0] != 1)
    total = first * factor
    for factor, value in others:
        total = (
            total + value
            if factor == 1
            else total - value
            if factor == -1
            else value.multiply_add(factor, total)
        )
    return total
