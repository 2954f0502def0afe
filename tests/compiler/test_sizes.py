"""Symbolic sizes must agree with Python's integers for all values of their symbols."""

import math
import operator

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from app.compiler.formulas import FormulaTable, evaluate
from app.compiler.sizes import (
    bounds,
    ceil_divide,
    exact_quotient,
    maximum,
    minimum,
    stride_of,
    substitute,
    symbol,
    unravel,
)

RANGES = {"a": (1, 40), "b": (1, 7), "c": (0, 5), "d": (-9, 9), "e": (-6, -1)}
A, B, C, D, E = SYMBOLS = [symbol(name, *limits) for name, limits in RANGES.items()]
OPERATIONS = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "//": (operator.floordiv, operator.floordiv),
    "%": (operator.mod, operator.mod),
    "min": (minimum, min),
    "max": (maximum, max),
}

values = st.fixed_dictionaries({name: st.integers(*limits) for name, limits in RANGES.items()})
trees = st.recursive(
    st.sampled_from(list(RANGES)) | st.integers(-12, 12),
    lambda inner: st.tuples(st.sampled_from([*OPERATIONS, "//"]), inner, inner),
    max_leaves=9,
)
seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def both(tree, given):
    """The tree as a size, and as a Python integer."""
    if isinstance(tree, int):
        return tree, tree
    if isinstance(tree, str):
        return symbol(tree, *RANGES[tree]), given[tree]
    sizes, numbers = zip(both(tree[1], given), both(tree[2], given), strict=True)
    assume(numbers[1] != 0 or tree[0] not in ("//", "%"))
    symbolic, plain = OPERATIONS[tree[0]]
    return symbolic(*sizes), plain(*numbers)


@seeded
@given(trees, values)
def test_a_size_has_the_value_and_bounds_of_the_integer_expression(tree, given):
    size, expected = both(tree, given)
    table = FormulaTable()
    slot = table.add(size)
    assert substitute(size, given) == evaluate(table.formulas, given)[slot] == expected
    assert bounds(size)[0] <= expected <= bounds(size)[1]


@seeded
@given(trees, trees, values)
def test_substituting_a_size_for_a_symbol_keeps_the_value(tree, inner, given):
    size, number = both(inner, given)
    size, number = maximum(minimum(size, 9), -9), max(min(number, 9), -9)
    outer, expected = both(tree, given | {"d": number})
    assert substitute(substitute(outer, {"d": size}), given) == expected


@seeded
@given(trees, trees, values)
def test_a_product_divides_exactly_by_its_factor(first, second, given):
    (left, _), (right, _) = both(first, given), both(second, given)
    assume(right != 0)
    assert exact_quotient(left * right, right) == left


@seeded
@given(trees, values)
def test_a_stride_is_the_change_for_one_step(tree, given):
    assume(given["a"] < RANGES["a"][1])
    (size, here), (_, there) = both(tree, given), both(tree, given | {"a": given["a"] + 1})
    stride = stride_of(size, "a")
    assert stride is None or substitute(stride, given) == there - here


@seeded
@given(st.lists(st.sampled_from([1, 2, 5, A, B]), min_size=1, max_size=4), values, st.data())
def test_unravel_agrees_with_numpy(shape, given, data):
    real = [substitute(size, given) for size in shape]
    flat = data.draw(st.integers(0, math.prod(real) - 1))
    index = unravel(symbol("flat", 0), tuple(shape))
    found = tuple(substitute(part, given | {"flat": flat}) for part in index)
    assert found == np.unravel_index(flat, real)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((A + B) * (A - B), A * A - B * B),
        (A * B * 6 // (B * 2), A * 3),
        ((A * 4 + 3) // 4, A),
        (A // 2 // 3, A // 6),
        (ceil_divide(A * 2, 2), A),
        (minimum(A, B), minimum(B, A)),
        (minimum(A + 1, A), A),
        (maximum(maximum(A, B), B), maximum(A, B)),
        (C // 6, 0),
    ],
)
def test_equal_sizes_have_one_form(left, right):
    assert left == right
    assert hash(left) == hash(right)
