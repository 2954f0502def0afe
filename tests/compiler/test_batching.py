"""Which graphs are proved to keep stacked requests apart."""

import numpy as np
import pytest

from tests.oracle import assert_close, compiled, normal, oracle, parse

WEIGHTS = {
    **{"zero": np.int64(0), "one": np.int64(1), "first": np.int64([0]), "second": np.int64([1])},
    **{"flat": np.int64([-1]), "rows": np.int64([-1, 4]), "columns": np.int64([4, -1])},
    "w": normal(4, 4),
}
RANGES = """s = Shape(x)  n = Gather(s, zero)  m = Gather(s, one)  i = Range(zero, n, one)
    rows2 = Unsqueeze(i, second)  j = Range(zero, m, one)"""
FLAT_INDEX = f"{RANGES} f = Reshape(x, flat)  a = Mul(rows2, m)  k = Add(j, a)  y = Gather(f, k)"

APART = [
    "p = MatMul(x, w)  y = Softmax(p)",
    "t = Transpose(x)  p = MatMul(w, t)  y = Transpose(p)",
    "f = Reshape(x, flat)  r = Relu(f)  y = Reshape(r, rows)",
    "y = CumSum(x, one)",
    FLAT_INDEX,
    f"""{RANGES} e = Expand(rows2, s)  f = Expand(j, s)  u = Unsqueeze(e, flat)
    v = Unsqueeze(f, flat)  k = Concat<axis=-1>(u, v)  y = GatherND(x, k)""",
]
MIXED = [
    "y = Softmax<axis=0>(x)",
    "m = ReduceMean(x, first)  y = Sub(x, m)",
    "y = CumSum(x, zero)",
    "y = Concat<axis=0>(x, x)",
    "t = Transpose(x)  y = MatMul(x, t)",
    "r = Reshape(x, columns)  y = Transpose(r)",
    "y = Trilu(x)",
    "n = Size(x)  f = Cast<to=1>(n)  y = Div(x, f)",
    "q, scale, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, scale, z)",
    f"{RANGES} l = Sub(n, one)  k = Sub(l, i)  y = Gather(x, k)",
    FLAT_INDEX.replace("Mul(rows2, m)", "Mul(rows2, one)"),
]


def model(body):
    return parse(f"g (float[N, 4] x) => (float[] y) {{ {body} }}", **WEIGHTS)


@pytest.mark.parametrize("body", APART)
def test_stacked_requests_get_what_they_would_alone(body):
    requests = [normal(2, 4), normal(3, 4)]
    alone = [oracle(model(body))({"x": x})["y"] for x in requests]
    with compiled(model(body)) as graph:
        assert graph.program.batchable
        stacked = graph.program.run({"x": np.concatenate(requests)}, batched=True)
    assert_close(stacked["y"], np.concatenate(alone))


@pytest.mark.parametrize("body", MIXED)
def test_a_graph_that_mixes_rows_is_not_batchable(body):
    with compiled(model(body)) as graph:
        assert not graph.program.batchable
