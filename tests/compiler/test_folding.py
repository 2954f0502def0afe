"""What constant folding computes, and the bounds on what it may allocate."""

import tracemalloc

import numpy as np
import pytest

from app.compiler import folding
from app.compiler.builder import Builder
from app.compiler.dtypes import FLOAT32, INT64
from app.compiler.folding import constant_of, size_array, sizes_of
from app.compiler.guards import SizeContext
from app.compiler.sizes import symbol
from tests.oracle import compiled, normal, parse

HUGE = "big = ConstantOfShape<value=float[1] {2}>(side)"


@pytest.fixture
def b():
    return Builder(SizeContext({"n": 5}, sampled=False))


@pytest.mark.parametrize(
    "body",
    [
        f"{HUGE} e = Exp(big)  y = Mul(e, x)",
        f"{HUGE} r = Reshape(big, flat)  y = Mul(r, x)",
        f"{HUGE} n = NonZero(big)  c = Cast<to=1>(n)  y = Mul(c, x)",
        "r = Range(zero, many, one)  c = Cast<to=1>(r)  y = Mul(c, x)",
        "c = Unsqueeze(row, flat)  s = Add(row, c)  y = Mul(s, x)",
        "t = Tile(row, repeats)  y = Mul(t, x)",
        "p = Pad(row, margins)  y = Mul(p, x)",
    ],
)
def test_a_small_model_cannot_make_the_compiler_allocate_a_huge_constant(body):
    sizes = {"side": [10_000] * 2, "flat": [-1], "zero": 0, "one": 1, "many": 10**8}
    weights = {name: np.int64(value) for name, value in (sizes | {"repeats": [10_000]}).items()}
    model = parse(
        f"g (float[1] x) => (float[] y) {{ {body} }}",
        row=normal(10_000),
        margins=np.int64([10**8, 0]),
        **weights,
    )
    tracemalloc.start()
    try:
        with compiled(model):
            peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 40 << 20


def test_a_weight_is_folded_whatever_its_size(b):
    weight = normal(300, 300)
    folded = b.transpose(b.map("mul", b.constant(weight), 2), (1, 0))
    np.testing.assert_array_equal(constant_of(folded), 2 * weight.T)


def test_folding_stops_at_its_budget(monkeypatch):
    monkeypatch.setattr(folding, "_BUDGET_BYTES", 0)
    b = Builder(SizeContext({}, sampled=False))
    x, steps = b.constant(normal(1000)), 0
    while constant_of(x := b.map("neg", x)) is not None:
        steps += 1
    assert steps == folding._BUDGET_PER_BYTE


def test_sizes_flow_through_arithmetic_and_divide_toward_zero(b):
    n = symbol("n")
    sizes = b.size_tensor(size_array([n, -n, -7], (3,)), INT64)
    assert sizes_of(b.map("div", sizes, 2)).tolist() == [n // 2, -(n // 2), -3]


def test_a_size_that_would_wrap_around_is_left_to_the_kernel(b):
    sizes = b.size_tensor(size_array([symbol("n"), 2**62], (2,)), INT64)
    assert sizes_of(b.map("mul", sizes, 4)) is None


def test_equal_nodes_are_one_node(b):
    x = b.cast(b.iota(symbol("n")), FLOAT32)
    assert b.map("add", x, 1) is b.map("add", x, 1)
    assert b.map("mul", x, 0.0) is not b.map("mul", x, -0.0)
