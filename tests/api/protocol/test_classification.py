"""Expected strings follow Triton's `classification.cc`, which formats with `std::to_string`."""

import numpy as np
import pytest

from api.protocol.classification import rank_classes
from app.compiler.signature import Signature, TensorSpec
from app.workers.tensors import tensor_of, value_of
from tests.small_models import text_model


def classify_scores(scores, count, input_shape=("N", 3), output_shape=None):
    specs = (TensorSpec("x", "float32", input_shape), TensorSpec("y", "float32", output_shape))
    signature = Signature(specs[:1], specs[1:])
    return value_of(rank_classes(tensor_of("y", scores), count, signature)).tolist()


def test_output_with_trailing_axes_is_ranked_through_the_server(graph, server):
    graph.add(text_model("g (float[1, 4, 1, 1] x) => (float[1, 4, 1, 1] y) { y = Identity(x) }"))
    request = {
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4, 1, 1], "data": [1, 7, 3, 5]}],
        "outputs": [{"name": "y", "parameters": {"classification": 2}}],
    }
    response = server.http.post(f"/v2/models/{graph.name}/infer", json=request)
    (output,) = response.json()["outputs"]
    assert (output["shape"], output["data"]) == ([1, 2], ["7.000000:1", "5.000000:3"])


@pytest.mark.parametrize(
    ("input_shape", "output_shape", "expected"),
    [
        (("N", 3), ("N", 2, 2), [["7:1", "5:3"], ["9:2", "4:0"]]),
        ((2, 3), (2, 2, 2), [["7:1", "5:3"], ["9:2", "4:0"]]),
        ((3, 8, 8), (2, 2, 2), ["9:6", "7:1"]),
    ],
    ids=["dynamic_batch", "fixed_batch", "no_batch"],
)
def test_all_axes_but_the_batch_axis_are_ranked_together(input_shape, output_shape, expected):
    scores = np.array([[[1, 7], [3, 5]], [[4, 0], [9, 2]]], np.int32)
    assert classify_scores(scores, 2, input_shape, output_shape) == expected


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        (np.array([2**53, -(2**63), 2**53 + 1]), [f"{2**53 + 1}:2", f"{2**53}:0", f"{-(2**63)}:1"]),
        (np.array([0, 2**64 - 1], np.uint64), [f"{2**64 - 1}:1", "0:0"]),
        (np.array([3, 255, 3, 3], np.uint8), ["255:1", "3:0", "3:2"]),
        (np.array([np.nan, -1, np.inf], np.float16), ["inf:2", "-1.000000:1", "nan:0"]),
        (np.array([False, True]), ["1:1", "0:0"]),
        (np.array(2.5), ["2.500000:0"]),
        (np.zeros((0, 4, 1)), []),
    ],
    ids=["int64", "uint64", "ties", "non_finite", "bool", "scalar", "empty"],
)
def test_scores_are_compared_and_written_in_their_own_type(scores, expected):
    assert classify_scores(scores, 3) == expected
