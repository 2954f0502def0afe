"""ONNX Runtime's own operators, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import helper

from app.errors import RunError
from tests.oracle import assert_close, check, compiled, normal, parse, run, single

X, SKIP, MATRIX = normal(2, 5, 8), normal(2, 5, 8, seed=1), normal(8, 24) / 3
SCALE, SHIFT, BIAS = (normal(8, seed=seed) for seed in range(3))
TOKENS, MASK = np.int32([[3, 0, 8, 1, 1], [2, 2, 7, 0, 4]]), np.int32([[1] * 5, [1, 1, 0, 0, 0]])
TABLES = [normal(9, 8), normal(7, 8), normal(2, 8), SCALE, SHIFT]
ATTENTION = [X, MATRIX, normal(24)]

NODES = [
    ("Gelu", [X], {}),
    ("BiasGelu", [X, BIAS], {}),
    ("FastGelu", [X, BIAS], {}),
    ("QuickGelu", [X], {"alpha": 1.5}),
    ("FusedMatMul", [X, SKIP], {"transB": 1, "alpha": 0.5}),
    ("LayerNormalization", [X, SCALE, SHIFT], {"epsilon": 0.1}),
    ("SimplifiedLayerNormalization", [X, normal(5, 8)], {"axis": 1}),
    ("SkipLayerNormalization", [X, SKIP, SCALE, SHIFT, BIAS], {"outputs": 4}),
    ("SkipLayerNormalization", [X, SKIP[0], SCALE], {"epsilon": 0.1}),
    ("SkipSimplifiedLayerNormalization", [X, SKIP, SCALE, BIAS], {"outputs": 4}),
    ("EmbedLayerNormalization", [TOKENS, MASK, *TABLES, MASK], {"outputs": 3}),
    ("EmbedLayerNormalization", [TOKENS, MASK, *TABLES, None, MASK[1:]], {"outputs": 2}),
    ("EmbedLayerNormalization", [TOKENS, None, *TABLES], {"outputs": 2}),
    ("Attention", ATTENTION, {"num_heads": 2}),
    ("Attention", [*ATTENTION, np.int32([[0], [1]])], {"num_heads": 2, "mask_filter_value": -1e9}),
    ("Attention", [*ATTENTION, np.int32([[0]])], {"num_heads": 2}),
    ("Attention", [*ATTENTION, np.int32([9, 1])], {"num_heads": 2}),
    ("Attention", [*ATTENTION, MASK], {"num_heads": 2, "scale": 0.3}),
    ("Attention", [*ATTENTION, np.int32([5, 2])], {"num_heads": 4}),
    ("Attention", [*ATTENTION, np.int32(normal(2, 5, 5) > -1)], {"num_heads": 1}),
    ("Attention", [*ATTENTION, MASK, None, normal(1, 2, 5, 5)], {"num_heads": 2}),
]


def node_of(op_type, inputs, attributes):
    model, request = single(op_type, *inputs, opset=14, **attributes)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    (node,) = model.graph.node
    node.domain = "" if op_type.startswith(("Layer", "Simplified")) else "com.microsoft"
    if len(node.output) == 4:  # the statistics are for training
        node.output[1:3] = ["", ""]
        del model.graph.output[1:3]
    for output in model.graph.output:
        is_lengths = output.name == "y1"
        output.type.tensor_type.elem_type = 6 if is_lengths else 1
    return model, request


@pytest.mark.parametrize(("op_type", "inputs", "attributes"), NODES)
def test_the_operator_is_native(op_type, inputs, attributes):
    check(*node_of(op_type, inputs, attributes), cancels=True)


@pytest.mark.parametrize("attributes", [{"unidirectional": 1}, {"qkv_hidden_sizes": [4, 4, 16]}])
def test_another_form_goes_to_the_host(attributes):
    model, request = node_of("Attention", ATTENTION, {"num_heads": 2, **attributes})
    assert check(model, request, native=False).host_nodes


def test_each_request_may_send_another_form_of_mask():
    model, request = node_of("Attention", [*ATTENTION, MASK], {"num_heads": 2})
    for dimension in model.graph.input[3].type.tensor_type.shape.dim:
        dimension.Clear()
    masks = (MASK, np.int32([[0], [1]]), np.int32([[1]]), MASK)
    check(model, *(request | {"x3": mask} for mask in masks), cancels=True)


@pytest.mark.parametrize("op_type", ["LayerNormalization", "SimplifiedLayerNormalization"])
@pytest.mark.parametrize(
    ("input_type", "scale_type"),
    [("float", "float16"), ("float16", "float"), ("double", "float"), ("float", "double")],
)
def test_normalization_has_the_type_of_its_scale(op_type, input_type, scale_type):
    dtypes = {"float16": np.float16, "float": np.float32, "double": np.float64}
    dtype = dtypes[scale_type]
    model = f"""g ({input_type}[1, 2] x) => ({scale_type}[1, 1] y) {{
        normalized = {op_type}(x, scale)  y = MatMul(normalized, weights) }}"""
    weights = {"scale": np.array([2, 3], dtype), "weights": np.array([[5], [1]], dtype)}
    y = run(parse(model, opset=14, **weights), {"x": np.array([[64, -64]], dtypes[input_type])})
    assert_close(y["y"], np.array([[7]], dtype))


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("EmbedLayerNormalization", [TOKENS - 1, MASK, *TABLES], {"outputs": 2}),
        ("EmbedLayerNormalization", [TOKENS, -MASK, *TABLES], {"outputs": 2}),
        ("EmbedLayerNormalization", [TOKENS, MASK, *TABLES, None, -MASK], {"outputs": 2}),
        ("Attention", [*ATTENTION, np.int32([-1, 2])], {"num_heads": 2}),
        ("RotaryEmbedding", [X, -np.int64(MASK), normal(9, 4), normal(9, 4)], {}),
    ],
)
def test_negative_index_is_refused(op_type, inputs, attributes):
    model, request = node_of(op_type, inputs, attributes)
    with compiled(model) as graph, pytest.raises(RunError, match=r"(index|value) -1 "):
        graph.run(request)


def test_skip_with_more_rows_than_the_input_does_not_widen_the_result():
    model, request = node_of("SkipLayerNormalization", [X[:1], SKIP, SCALE], {})
    check(model, request, native=False, cancels=True)
