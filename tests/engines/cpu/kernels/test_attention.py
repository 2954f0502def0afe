import numpy as np
import pytest

from tests.engines.cpu.kernels.running import on_target, schedules
from tests.oracle import assert_close_with_cancellation, normal, oracle, parse

ATTENTION = """g (float[b, m, 3, {d}] q, float[b, n, 3, {d}] k, float[b, n, 3, {e}] v,
                  bool[b, 1, m, n] mask) => (y) {{
    qt = Transpose<perm = [0, 2, 1, 3]>(q)
    kt = Transpose<perm = [0, 2, 3, 1]>(k)
    vt = Transpose<perm = [0, 2, 1, 3]>(v)
    products = MatMul(qt, kt)
    scaled = Mul(products, scale)
    scores = Where(mask, scaled, hidden)
    weights = Softmax(scores)
    lost = IsNaN(weights)
    kept = Where(lost, zero, weights)
    mixed = MatMul({weights}, vt)
    y = Transpose<perm = [0, 2, 1, 3]>(mixed)
}}"""


@pytest.mark.parametrize("lanes", [4, 8, 16])
@pytest.mark.parametrize(("d", "e", "weights"), [(32, 32, "weights"), (13, 21, "kept")])
def test_attention_matches_at_any_length_and_with_rows_that_see_nothing(lanes, d, e, weights):
    numbers = {"scale": 0.3, "hidden": -np.inf, "zero": 0}
    model = parse(
        ATTENTION.format(d=d, e=e, weights=weights),
        **{name: np.float32(value) for name, value in numbers.items()},
    )
    expected = oracle(model)
    with on_target(model, lanes) as graph:
        assert "queries" in schedules(graph)
        for b, m, n in [(1, 1, 1), (1, 1, 77), (2, 5, 16), (2, 131, 70)]:
            mask = normal(b, 1, m, n) < 1
            mask[0, 0, 2:3] = False
            shapes = {"q": (b, m, 3, d), "k": (b, n, 3, d), "v": (b, n, 3, e)}
            inputs = {name: normal(*s, seed=ord(name)) for name, s in shapes.items()}
            inputs["mask"] = mask
            assert_close_with_cancellation(graph.run(inputs), expected, inputs, 1e-5)


@pytest.mark.parametrize("mask", [(1, 1, 1, 9), (2, 6, 1, 9), (9,)])
@pytest.mark.parametrize("queries", [1, 5])
def test_grouped_heads_read_their_keys_and_values_in_place(queries, mask):
    model = parse(
        f"""g (float[n, 6, {queries}, 8] q, float[n, 2, m, 8] k, float[n, 2, m, 8] v) => (y) {{
            wide_k = Unsqueeze(k, two)
            wide_v = Unsqueeze(v, two)
            many_k = Expand(wide_k, repeats)
            many_v = Expand(wide_v, repeats)
            keys = Reshape(many_k, heads)
            values = Reshape(many_v, heads)
            turned = Transpose<perm = [0, 1, 3, 2]>(keys)
            products = MatMul(q, turned)
            scores = Add(products, mask)
            weights = Softmax(scores)
            y = MatMul(weights, values)
        }}""",
        two=np.array([2]),
        repeats=np.array([1, 1, 3, 1, 1]),
        heads=np.array([0, 6, -1, 8]),
        mask=normal(*mask),
    )
    inputs = {
        "q": normal(2, 6, queries, 8),
        "k": normal(2, 2, 9, 8),
        "v": normal(2, 2, 9, 8, seed=1),
    }
    with on_target(model) as graph:
        assert_close_with_cancellation(graph.run(inputs), oracle(model), inputs)
        assert "loops" not in schedules(graph)
