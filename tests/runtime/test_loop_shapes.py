"""A loop that runs no iteration gives its scan outputs the sizes that an iteration would."""

import numpy as np
import pytest

from tests.oracle import compiled, normal, parse

NESTED_LOOP = """size = Shape<start = 1>(x)  count = Squeeze(size)
    part = Loop(count, "") <body = inner (int64 j, bool c) => (bool c, float[] t) { t = Neg(x) }>"""
NESTED_SCAN = """part = Scan(x) <num_scan_inputs = 1, scan_output_axes = [1],
    body = inner (float[] row) => (float[] t) { t = Concat<axis = 0>(row, row) }>"""


def build_loop(body, declared="float[]"):
    return parse(f"""g (int64 n, float[A, B] x) => (float[] y) {{
        y = Loop(n, "") <body = step (int64 i, bool go) => (bool go, {declared} part) {{ {body} }}>
    }}""")


@pytest.mark.parametrize(
    ("body", "declared", "part_shape"),
    [
        ("part = Relu(x)", "float[2, 3]", (2, 3)),
        ("part = Relu(x)", "float[P, 3]", (2, 3)),
        ("part = Relu(x)", "float[]", (2, 3)),
        ("part = Identity(x)", "float[]", (2, 3)),
        ("part = Gather(x, i)", "float[]", (3,)),
        ("t = Concat<axis = 0>(x, x)  part = Flatten<axis = 0>(t)", "float[]", (1, 12)),
        ("t = Transpose(x)  u = MatMul(t, x)  d = Det(u)  part = Mul(u, d)", "float[]", (3, 3)),
        ("t = NonZero(x)  part = Cast<to = 1>(t)", "float[2, 6]", (2, 6)),
        (NESTED_LOOP, "float[]", (3, 2, 3)),
        (NESTED_SCAN, "float[]", (6, 2)),
    ],
)
def test_loop_of_no_iterations_keeps_the_other_sizes(body, declared, part_shape):
    with compiled(build_loop(body, declared)) as graph:
        for count in (0, 1):
            y = graph.run({"n": np.array(count), "x": normal(2, 3)})["y"]
            assert y.shape == (count, *part_shape)


def test_loop_over_the_rows_of_an_empty_tensor_keeps_their_size():
    with compiled(build_loop("part = Gather(x, i)")) as graph:
        for size in (3, 5):
            assert graph.run({"n": np.array(0), "x": normal(0, size)})["y"].shape == (0, size)
        assert not graph.program.summary().host_nodes


def test_empty_result_fits_the_node_that_reads_it():
    model = """g (bool go, float[N] x, float[N, 4] w) => (float[] y) {
        last, rows = Loop("", go, x) <body = step (int64 i, bool c, float[] h)
            => (bool stop, float[] new, float[] row) { stop = Not(c)  new = Neg(h)  row = Abs(h) }>
        y = MatMul(rows, w)
    }"""
    with compiled(model) as graph:
        y = graph.run({"go": np.array(False), "x": normal(3), "w": normal(3, 4)})["y"]
    assert y.shape == (0, 4)


def test_scan_of_an_empty_axis_keeps_the_other_sizes():
    model = """g (float[A, T, B] x) => (float[] y) {
        y = Scan(x) <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [-1],
            body = step (float[] row) => (float[] part) { part = Transpose(row) }>
    }"""
    with compiled(model) as graph:
        assert graph.run({"x": normal(2, 0, 3)})["y"].shape == (3, 2, 0)


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 0, 3)])
def test_batched_scan_of_an_empty_tensor_keeps_its_shape(shape):
    model = """g (float[N, T, D] x) => (float[] y) {
        y = Scan("", x) <num_scan_inputs = 1,
            body = step (float[] row) => (float[] part) { part = Neg(row) }>
    }"""
    with compiled(parse(model, opset=8)) as graph:
        assert graph.run({"x": normal(*shape)})["y"].shape == shape


@pytest.mark.parametrize(("element_type", "dtype"), [("float16", np.float16), ("string", object)])
def test_loop_of_no_iterations_keeps_the_sizes_of_any_type(element_type, dtype):
    model = f"""g (int64 n, {element_type}[N] x) => ({element_type}[] y) {{
        last, y = Loop(n, "", x) <body = step (int64 i, bool go, {element_type}[] h)
            => (bool go, {element_type}[] h, {element_type}[] part) {{ part = Identity(h) }}>
    }}"""
    with compiled(model) as graph:
        y = graph.run({"n": np.array(0), "x": np.array(["1", "2", "3"]).astype(dtype)})["y"]
    assert (y.dtype, y.shape) == (dtype, (0, 3))
