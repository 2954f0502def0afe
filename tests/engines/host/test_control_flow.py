"""Each body has a StringNormalizer, so that ONNX Runtime cannot run the node as a whole."""

import numpy as np
import pytest

from tests.engines.host.running import run_on_host
from tests.oracle import normal, oracle, parse

TEXT = np.array(["a"], object)
NORMALIZER = "unused = StringNormalizer(text)"


def check_against_onnx_runtime(graph, **inputs):
    expected = oracle(parse(graph.replace("OBSTACLE", "")))(inputs)
    actual = run_on_host(parse(graph.replace("OBSTACLE", NORMALIZER), text=TEXT), inputs)
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], strict=True)


@pytest.mark.parametrize("trip_count", [0, 1, 3])
def test_loop_without_condition_stacks_scalars_and_matrices(trip_count):
    check_against_onnx_runtime(
        """g (int64 n, float[2, 3] x) => (float[] last, int64[] counters, float[] states) {
            last, counters, states = Loop(n, , x) <body = b (int64 i, bool c, float[2, 3] v)
                => (bool c2, float[2, 3] next, int64 counter, float[2, 3] state) {
                OBSTACLE  c2 = Identity(c)  next = Add(v, x)
                counter = Identity(i)  state = Neg(next) }> }""",
        n=np.array(trip_count),
        x=normal(2, 3),
    )


def test_loop_ends_on_its_condition_and_inserts_at_the_end_of_a_sequence():
    check_against_onnx_runtime(
        """g (bool go, int64 limit) => (int64[] y) {
            empty = SequenceEmpty<dtype = 7>()
            all = Loop("", go, empty) <body = b (int64 i, bool c, seq(int64) s)
                => (bool c2, seq(int64) s2) {
                OBSTACLE  c2 = Less(i, limit)  s2 = SequenceInsert(s, i, i) }>
            y = ConcatFromSequence<axis = 0, new_axis = 1>(all) }""",
        go=np.array(True),
        limit=np.array(3),
    )


def test_scan_follows_its_axes_and_directions():
    check_against_onnx_runtime(
        """g (float[2] start, float[2, 4] x) => (float[] last, float[] y) {
            last, y = Scan(start, x) <num_scan_inputs = 1,
                scan_input_axes = [-1], scan_input_directions = [1],
                scan_output_axes = [-1], scan_output_directions = [1],
                body = b (float[2] s, float[2] v) => (float[2] next, float[2] out) {
                OBSTACLE  next = Add(s, v)  out = Neg(next) }> }""",
        start=normal(2),
        x=normal(2, 4),
    )


def test_sequence_map_takes_sequences_tensors_and_captured_values():
    check_against_onnx_runtime(
        """g (float[3, 2] x, float[2] k) => (float[] y) {
            s = SplitToSequence(x)
            mapped = SequenceMap(s, k, s) <body = b (float[] p, float[] q, float[] r)
                => (float[] out) { OBSTACLE  t = Mul(p, q)  out = Sum(t, r, k) }>
            y = ConcatFromSequence<axis = 0>(mapped) }""",
        x=normal(3, 2),
        k=normal(2),
    )


@pytest.mark.parametrize("obstacle", ["", NORMALIZER])
@pytest.mark.parametrize(
    "node",
    [
        """Loop(n, "") <body = b (int64 i, bool c) => (bool c2, float[2] out) {
            OBSTACLE  c2 = Identity(c)  out = Neg(x) }>""",
        """Scan(rows) <num_scan_inputs = 1, body = b (float[K] row) => (float[2] out) {
            OBSTACLE  out = Add(row, x) }>""",
    ],
)
def test_zero_iterations_keep_the_declared_sizes(node, obstacle):
    text = f"g (int64 n, float[K] x, float[N, K] rows) => (float[] y) {{ y = {node} }}"
    inputs = {"n": np.array(0), "x": normal(2), "rows": normal(0, 2)}
    y = run_on_host(parse(text.replace("OBSTACLE", obstacle), text=TEXT), inputs)["y"]
    assert (y.dtype, y.shape) == (np.float32, (0, 2))
