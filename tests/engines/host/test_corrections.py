"""Integer products do not saturate, and no kernel writes to an input or an initializer."""

import numpy as np
import pytest

from app.engines.host.corrections import apply_corrections
from tests.engines.host.running import run_on_host, run_single_node
from tests.oracle import compiled, oracle, parse, single

ONE = np.float32(1)
HEADER = '<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1, "local" : 1]>\n'


def make_extreme(dtype, *shape):
    """Values near both ends of the type's range, so that most pairs of products exceed int16."""
    limits = np.iinfo(dtype)
    choices = [limits.min, limits.max - 9, limits.max - 1, limits.max]
    return np.random.default_rng(shape).choice(choices, shape).astype(dtype)


def run_node(op_type, *inputs, is_constant, domain="com.microsoft", **attributes):
    constant = range(1, len(inputs)) if is_constant else ()
    return run_single_node(op_type, *inputs, domain=domain, constant=constant, **attributes)


def round_and_clip(values, dtype):
    return np.clip(np.rint(values), np.iinfo(dtype).min, np.iinfo(dtype).max)


with_constant_weights = pytest.mark.parametrize("is_constant", [False, True])
with_all_signs = pytest.mark.parametrize(
    ("a_type", "b_type"),
    [(np.uint8, np.int8), (np.int8, np.int8), (np.int8, np.uint8), (np.uint8, np.uint8)],
)


def test_qgemm_does_not_saturate():
    model = parse(
        HEADER + "g (uint8[1, 2] a) => (uint8[1, 1] y) "
        "{ y = com.microsoft.QGemm(a, one, a0, b, one, b0, , scale, y0) }",
        b=np.int8([[127], [127]]),
        one=ONE,
        scale=np.float32(512),
        a0=np.uint8(0),
        b0=np.int8(0),
        y0=np.uint8(128),
    )
    with compiled(model) as graph:
        assert graph.run({"a": np.uint8([[255, 255]])})["y"].tolist() == [[255]]


@with_constant_weights
@with_all_signs
def test_integer_matmul_and_convolution_are_exact(a_type, b_type, is_constant):
    a, b = make_extreme(a_type, 5, 64), make_extreme(b_type, 64, 16)
    x, w = a.T.reshape(1, 64, 5, 1).copy(), b.T.reshape(16, 64, 1, 1).copy()
    for zero_points in ((), (a_type(3), b_type(5))):
        a0, b0 = map(int, zero_points or (0, 0))
        expected = (a.astype(int) - a0) @ (b.astype(int) - b0)
        options = {"is_constant": is_constant, "domain": ""}
        product = run_node("MatMulInteger", a, b, *zero_points, **options)
        np.testing.assert_array_equal(product, expected)
        image = run_node("ConvInteger", x, w, *zero_points, **options)
        np.testing.assert_array_equal(image.reshape(16, 5).T, expected)


@with_constant_weights
@with_all_signs
def test_quantized_matmul_and_convolution_are_exact(a_type, b_type, is_constant):
    a, b = make_extreme(a_type, 5, 64), make_extreme(b_type, 64, 16)
    x, w = a.T.reshape(1, 64, 5, 1).copy(), b.T.reshape(16, 64, 1, 1).copy()
    expected = round_and_clip((a.astype(int) - 3) @ b.astype(int) / 16384 + 7, a_type)
    a_parameters, tail = (ONE, a_type(3)), (ONE, b_type(0), np.float32(16384), a_type(7))
    options = {"is_constant": is_constant, "domain": ""}
    product = run_node("QLinearMatMul", a, *a_parameters, b, *tail, **options)
    image = run_node("QLinearConv", x, *a_parameters, w, *tail, **options)
    assert product.dtype == image.dtype == a_type
    np.testing.assert_array_equal(product, expected)
    np.testing.assert_array_equal(image.reshape(16, 5).T, expected)


@with_constant_weights
@pytest.mark.parametrize("has_zero_points", [False, True])
def test_products_with_float_results_are_exact(has_zero_points, is_constant):
    a, b = make_extreme(np.uint8, 5, 64), make_extreme(np.int8, 64, 16)
    scales, b0 = np.exp2(np.arange(16, dtype=np.float32)), np.arange(16, dtype=np.int8)
    b0 *= has_zero_points
    expected = a.astype(int) @ (b.astype(int) - b0) * scales
    optional, options = b0 if has_zero_points else None, {"is_constant": is_constant}
    for actual in (
        run_node("MatMulIntegerToFloat", a, b, ONE, scales, None, optional, **options),
        run_node("DynamicQuantizeMatMul", a.astype("f"), b, scales, optional, **options),
        run_node("QGemm", a, ONE, np.uint8(0), b, scales, b0, **options),
    ):
        np.testing.assert_array_equal(actual, expected)


@with_constant_weights
def test_quantized_attention_matches_float_attention(is_constant):
    x, w = make_extreme(np.uint8, 1, 3, 16), make_extreme(np.int8, 16, 48)
    bias, scale = np.zeros(48, "f"), np.float32(1 / 256)
    options = {"is_constant": is_constant, "num_heads": 2}
    actual = run_node("QAttention", x, w, bias, scale, scale, **options)
    expected = run_node("Attention", x * scale, w * scale, bias, **options)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@with_constant_weights
def test_quantized_lstm_matches_float_lstm(is_constant):
    x = make_extreme(np.uint8, 3, 1, 16).astype("f") / 255
    w, r = make_extreme(np.int8, 1, 16, 32), make_extreme(np.int8, 1, 8, 32)
    parameters = np.float32([1 / 1024]), np.int8([0])
    options = {"is_constant": is_constant, "hidden_size": 8}
    actual = run_node("DynamicQuantizeLSTM", x, w, r, *[None] * 5, *parameters * 2, **options)
    weights = (matrix.swapaxes(1, 2).astype("f") / 1024 for matrix in (w, r))
    np.testing.assert_allclose(actual, run_node("LSTM", x, *weights, domain="", **options), 0, 2e-3)


@pytest.mark.parametrize(
    "body",
    [
        """y = If(c) <then_branch = t () => (int32[1, 1] p) { p = MatMulInteger(a, b) },
                      else_branch = e () => (int32[1, 1] q) { q = MatMulInteger(a, b) }> }""",
        """y = local.Multiply(a, b) }
        <domain: "local", opset_import: ["" : 21]>
        Multiply (p, q) => (r) { r = MatMulInteger(p, q) }""",
    ],
)
def test_products_in_subgraphs_and_functions_are_exact(body):
    signature = "g (bool c, uint8[1, 2] a) => (int32[1, 1] y) {"
    model = parse(HEADER + signature + body, b=np.int8([[127], [127]]))
    results = oracle(model)({"c": np.array(True), "a": np.uint8([[255, 255]])})
    assert results["y"].tolist() == [[2 * 255 * 127]]


def test_product_of_an_operand_without_inferred_type_is_exact():
    model = parse(
        HEADER + "g (uint8[1, 2] a, int8[2] v) => (int32[1, 1] y) "
        "{ b = com.microsoft.ExpandDims(v, axis)  y = MatMulInteger(a, b) }",
        axis=np.int32(1),
    )
    results = run_on_host(model, {"a": np.uint8([[255, 255]]), "v": np.int8([127, 127])})
    assert results["y"].tolist() == [[2 * 255 * 127]]


def test_weights_that_cannot_saturate_keep_the_faster_signed_kernel():
    model, _ = single("MatMulInteger", np.uint8([[255, 255]]), np.int8([[64], [-64]]), constant=[1])
    corrected = model.FromString(apply_corrections(model.SerializeToString(), int8_saturates=True))
    assert [node.op_type for node in corrected.graph.node] == ["MatMulInteger"]


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (15, "y, m, v = BatchNormalization<training_mode = 1>(x, one, zero, zero, one)"),
        (9, "y, m, v, sm, sv = BatchNormalization(x, one, zero, zero, one)"),
    ],
)
def test_training_batch_normalization_keeps_no_statistics_between_runs(opset, node):
    text = f"g (float[N, 1] x) => (float[N, 1] y) {{ {node} }}"
    with compiled(parse(text, opset, one=np.ones(1, "f"), zero=np.zeros(1, "f"))) as graph:
        for x in ([[1], [3]], [[1e4], [9e4]], [[1], [3]]):
            np.testing.assert_allclose(graph.run({"x": np.float32(x)})["y"], [[-1], [1]], 1e-4)


def test_training_batch_normalization_does_not_write_to_its_inputs():
    model = parse(
        """g (float[2, 1] x, float[1] mean, float[1] var) => (float[1] total) {
            y, m, v = BatchNormalization<training_mode = 1, momentum = 0.5>(x, var, mean, mean, var)
            total = Add(m, v) }"""
    )
    inputs = {"x": np.float32([[2], [6]]), "mean": np.float32([0]), "var": np.float32([1])}
    assert run_on_host(model, inputs)["total"].tolist() == [(0 + 4) / 2 + (1 + 4) / 2]
    assert (inputs["mean"].tolist(), inputs["var"].tolist()) == ([0], [1])
