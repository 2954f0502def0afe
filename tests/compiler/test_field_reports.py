"""Wrong answers that users met in other engines. Each runs compiled, and folded as constants."""

import numpy as np
import pytest
from onnx import numpy_helper

from tests.oracle import assert_close, parse, run

REPORTS = {
    "a cast to an integer still truncates before a cast to bool": (
        "g (float[3] x) => (bool[3] y) { t = Cast<to=6>(x)  y = Cast<to=9>(t) }",
        21,
        np.float32([-0.2, 0, 0.2]),
        np.zeros(3, bool),
    ),
    "a transpose that changes nothing is not fused as one that does": (
        """g (float[2, 2] x) => (float[2, 2] y)
        <float[2, 2] w = {1, 0, 0, 2}, float[2] c = {10, 20}>
        { t = Transpose<perm=[0, 1]>(x)  p = MatMul(t, w)  y = Add(p, c) }""",
        21,
        np.float32([[1, 2], [3, 4]]),
        np.float32([[11, 24], [13, 28]]),
    ),
    "zero padding counts in a maximum": (
        """g (float[1, 1, 4, 4] x) => (float[1, 1, 2, 2] y) <int64[8] p = {0, 0, 1, 1, 0, 0, 1, 1}>
        { t = Pad(x, p)  y = MaxPool<kernel_shape=[3, 3], strides=[2, 2]>(t) }""",
        21,
        np.full((1, 1, 4, 4), -1, np.float32),
        np.float32([[[[0, 0], [0, -1]]]]),
    ),
    "empty tensors reshape": (
        """g (float[N, 6, 2] x) => (float[0, 0, 3] y)
        <int64[3] a = {3, 2, -1}, int64[3] b = {0, 0, 3}>
        { t = Reshape(x, a)  y = Reshape<allowzero=1>(t, b) }""",
        21,
        np.zeros((0, 6, 2), np.float32),
        np.zeros((0, 0, 3), np.float32),
    ),
    "large integers divide exactly": (
        "g (int64[2] x) => (int64[2] y) <int64 d = {11}> { y = Div(x, d) }",
        21,
        np.int64([2**31, 2**40]),
        np.int64([195225786, 99955602525]),
    ),
    "an old softmax spans all axes from its own on": (
        "g (float[2, 3, 4] x) => (float[2, 3, 4] y) { y = Softmax<axis=1>(x) }",
        11,
        np.zeros((2, 3, 4), np.float32),
        np.full((2, 3, 4), 1 / 12, np.float32),
    ),
    "a float divided by zero is not an error": (
        "g (float[3] x) => (float[3] y) <float[3] d = {0, 0, 2}> { y = Div(x, d) }",
        21,
        np.float32([0, 1, 4]),
        np.float32([np.nan, np.inf, 2]),
    ),
}


@pytest.mark.parametrize("folded", [False, True])
@pytest.mark.parametrize("report", REPORTS)
def test_the_reported_case_gives_the_right_result(report, folded):
    text, opset, x, expected = REPORTS[report]
    model = parse(text, opset)
    if folded:
        model.graph.initializer.append(numpy_helper.from_array(x, "x"))
    assert_close(run(model, {} if folded else {"x": x})["y"], expected, 1e-7)
