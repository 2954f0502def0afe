"""Which graphs with a fixed first axis are proved to compute each row from that row alone."""

import numpy as np
import pytest

from app.compiler.batching import FIXED_BATCH_SIZE
from tests.oracle import assert_close, compiled, normal, oracle, parse

WEIGHTS = {
    "zero": np.int64(0),
    "one": np.int64(1),
    "first": np.int64([0]),
    "reversed": np.int64([3, 2, 1, 0]),
    "flat": np.int64([16]),
    "square": np.int64([4, 4]),
    "cube": np.int64([4, 2, 2]),
    "halves": np.int64([2, 8]),
    "image": np.int64([4, 1, 2, 2]),
    "w": normal(4, 4),
    "kernel": normal(3, 1, 2, 2),
    "equal_rows": np.tile(normal(1, 4), (4, 1)),
    "gates": normal(1, 8, 2),
}
ROW_WISE = [
    "p = MatMul(x, w)  y = Softmax(p)",
    "t = Transpose(x)  p = MatMul(w, t)  y = Transpose(p)",
    "f = Reshape(x, flat)  r = Relu(f)  y = Reshape(r, cube)",
    "i = Reshape(x, image)  c = Conv(i, kernel)  y = Flatten(c)",
    "y = Concat<axis=1>(equal_rows, x)",
    "y = CumSum(x, one)",
    "k = ArgMax<axis=1>(x)  y = Gather(w, k)",
    """c = Reshape(x, cube)  t = Transpose<perm=[1, 0, 2]>(c)
    s, h = LSTM<hidden_size=2>(t, gates, gates)  y = Squeeze(h, first)""",
]
NOT_ROW_WISE = [
    "y = Softmax<axis=0>(x)",
    "m = ReduceMean(x, first)  y = Sub(x, m)",
    "y = ReduceSum<keepdims=0>(x, first)",
    "y = CumSum(x, zero)",
    "y = Transpose(x)",
    "y = MatMul(w, x)",
    "y = MatMul(x, x)",
    "y = Add(x, w)",
    "y = Trilu(x)",
    "y = Gather(x, reversed)",
    "k = ArgMax<axis=1>(x)  y = Gather(x, k)",
    "h = Reshape(x, halves)  s = Softmax(h)  y = Reshape(s, square)",
    "q, scale, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, scale, z)",
    "c = Reshape(x, cube)  s, h = LSTM<hidden_size=2>(c, gates, gates)  y = Flatten(s)",
]


def create_model(body):
    return parse(f"g (float[4, 4] x) => (y) {{ {body} }}", **WEIGHTS)


@pytest.mark.parametrize("body", ROW_WISE)
def test_row_wise_graph_is_proved(body):
    model, x = create_model(body), normal(4, 4)
    run = oracle(model)
    expected = [run({"x": np.pad(row[None], ((0, 3), (0, 0)))})["y"][0] for row in x]
    with compiled(model) as graph:
        assert graph.program.summary().not_batchable_reason == FIXED_BATCH_SIZE
        assert_close(graph.program.run({"x": x})["y"], np.stack(expected), magnitude=1)


@pytest.mark.parametrize("body", NOT_ROW_WISE)
def test_graph_that_depends_on_other_rows_or_the_row_index_is_not_proved(body):
    with compiled(create_model(body)) as graph:
        assert "do not share a dynamic first axis" in graph.program.summary().not_batchable_reason
