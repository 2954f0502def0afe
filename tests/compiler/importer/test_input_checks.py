"""Operators refuse the indices and attributes that their formulas would silently misread."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from app.errors import ModelError, RunError
from tests.oracle import assert_close, compiled, normal, single

CASES = {
    "RotaryEmbedding": (
        lambda i: [normal(1, 2, 2, 4), normal(5, 2), normal(5, 2, seed=1), np.int64([[0, i]])],
        {"opset": 23},
    ),
    "GroupedMatMul": (
        lambda i: [normal(2, 3), normal(5, 3, 2), np.int32([[0], [i]])],
        {"opset": 29},
    ),
    "NegativeLogLikelihoodLoss": (lambda i: [normal(2, 5), np.int32([0, i])], {}),
    "SoftmaxCrossEntropyLoss": (
        lambda i: [normal(3, 5), np.int64([0, -100, i])],
        {"ignore_index": -100},
    ),
    "MaxUnpool": (
        lambda i: [normal(1, 1, 2), np.int64([[[0, i]]])],
        {"kernel_shape": [3], "strides": [2]},
    ),
    "ReverseSequence": (lambda i: [normal(4, 2), np.int64([2, i])], {}),
    "TensorScatter": (lambda i: [normal(1, 5, 2), normal(1, 1, 2), np.int64([i])], {"opset": 24}),
}
"""For each operator: its inputs as a function of one index that may be 0 to 4, and attributes."""


@pytest.mark.parametrize("op_type", CASES)
def test_index_out_of_range_fails_only_its_run(op_type):
    make_inputs, attributes = CASES[op_type]
    model, request = single(op_type, *make_inputs(4), **attributes)
    (expected,) = ReferenceEvaluator(model).run(None, request)
    with compiled(model) as graph:
        for index in (-1, -5, 5):
            with pytest.raises(RunError, match=f"{op_type}.*the index {index} is outside"):
                graph.run(single(op_type, *make_inputs(index), **attributes)[1])
        assert_close(graph.run(request)["y0"], expected, magnitude=1)
        assert not graph.program.summary().host_nodes


def test_negative_constant_position_is_refused():
    make_inputs, attributes = CASES["RotaryEmbedding"]
    model, request = single("RotaryEmbedding", *make_inputs(-1), constant=[1, 2, 3], **attributes)
    with compiled(model) as graph, pytest.raises(RunError, match="the index -1 is outside"):
        graph.run(request)


def test_circular_scatter_refuses_a_negative_start():
    inputs = [normal(1, 5, 2), normal(1, 1, 2), np.int64([-5])]
    model, request = single("TensorScatter", *inputs, opset=24, mode="circular")
    with compiled(model) as graph, pytest.raises(RunError, match="the index -5 is outside"):
        graph.run(request)


def test_attention_refuses_a_negative_scale():
    model, _ = single("Attention", *[normal(1, 2, 3, 4)] * 3, scale=-0.5, opset=23)
    with pytest.raises(ModelError, match=r"scale=-0\.5 is negative"), compiled(model):
        pass


@pytest.mark.parametrize("shape", [(1, 1, 3, 4), (1, 3, 4)])
def test_attention_refuses_a_key_count_out_of_range(shape):
    inputs = [*[normal(*shape)] * 3, None, None, None, np.int64([3])]
    head_counts = {"q_num_heads": 1, "kv_num_heads": 1} if len(shape) == 3 else {}
    model, request = single("Attention", *inputs, opset=24, **head_counts)
    (expected,) = ReferenceEvaluator(model).run(None, request)
    with compiled(model) as graph:
        for key_count in (-1, 4):
            with pytest.raises(RunError, match=f"Attention.*the index {key_count} is outside"):
                graph.run(request | {"x6": np.int64([key_count])})
        assert_close(graph.run(request)["y0"], expected, magnitude=1)
