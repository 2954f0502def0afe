"""Nodes for which ONNX Runtime has no kernel, or a defective one, follow their specification."""

import math

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, int4
from onnx import TensorProto

from app.errors import ModelError, RunError
from tests.engines.host.running import run_single_node
from tests.oracle import normal, oracle, single

LETTERS = np.array([["a", "b"], ["c", "d"]], object)
IMAGE = normal(2, 4, 5, 6)
WINDOW = {"kernel_shape": [2, 3], "strides": [2, 1], "pads": [1, 0, 0, 2]}
UNARY_OPERATORS = (
    "Acos Acosh Asin Asinh Atan Atanh Cosh Elu GlobalAveragePool GlobalLpPool GlobalMaxPool "
    "HardSigmoid Hardmax NonZero Selu Sinh Softplus Softsign Tan ThresholdedRelu"
)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        *((op_type, [IMAGE], {}) for op_type in UNARY_OPERATORS.split()),
        ("AveragePool", [IMAGE], WINDOW),
        ("LpPool", [IMAGE], WINDOW),
        ("LRN", [IMAGE], {"size": 3, "alpha": 0.5}),
        ("Conv", [IMAGE, normal(6, 2, 2, 3)], {**WINDOW, "group": 2}),
        ("ConvTranspose", [IMAGE, normal(4, 3, 2, 3), normal(3)], WINDOW),
        ("ConvTranspose", [IMAGE, normal(4, 3, 2, 3), normal(6)], {**WINDOW, "group": 2}),
        ("AveragePool", [IMAGE], {**WINDOW, "ceil_mode": 1, "count_include_pad": 1}),
        ("Attention", [IMAGE, IMAGE[:, :2], IMAGE[:, 2:]], {"opset": 23, "is_causal": 1}),
        ("Upsample", [IMAGE], {"opset": 7, "scales": [1.0, 1.0, 1.5, 2.0]}),
        ("InstanceNormalization", [IMAGE, normal(4), normal(4, seed=1)], {}),
        ("Det", [normal(2, 3, 3)], {}),
        ("Col2Im", [normal(1, 8, 4), np.array([3, 3]), np.array([2, 2])], {}),
        ("Resize", [IMAGE, None, None, np.array([2, 4, 7, 4])], {"mode": "cubic"}),
    ],
)
def test_float64_agrees_with_onnx_runtimes_float32(op_type, inputs, attributes):
    model, request = single(op_type, *inputs, **attributes)
    doubles = [x.astype("d") if x is not None and x.dtype == np.float32 else x for x in inputs]
    actual = run_single_node(op_type, *doubles, **attributes)
    np.testing.assert_allclose(actual, oracle(model)(request)["y0"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("Softmax", [IMAGE], {"opset": 11, "axis": 1}),
        ("BatchNormalization", [IMAGE, *[abs(normal(4))] * 4], {"opset": 9, "momentum": 0.5}),
        ("ConvTranspose", [IMAGE, normal(4, 1, 2, 3), normal(2)], {"opset": 22, "group": 2}),
        ("ReduceSum", [abs(normal(4000))], {}),
        ("RoiAlign", [IMAGE, np.float32([[0, 1, 3, 4]]), np.array([1])], {"opset": 22}),
        (
            "MaxRoiPool",
            [IMAGE, np.float32([[1, 0, 1, 3, 4]])],
            {"opset": 22, "pooled_shape": [2, 2]},
        ),
    ],
)
def test_bfloat16_is_onnx_runtimes_float32_rounded_once(op_type, inputs, attributes):
    halves = [x.astype(bfloat16) if x.dtype == np.float32 else x for x in inputs]
    floats = [x.astype("f") if x.dtype == bfloat16 else x for x in halves]
    opset = min(attributes.get("opset", 21), 21)
    model, request = single(op_type, *floats, **attributes | {"opset": opset})
    expected = oracle(model)(request)["y0"].astype(bfloat16)
    actual = run_single_node(op_type, *halves, **attributes)
    assert (actual.dtype, actual.tolist()) == (bfloat16, expected.tolist())


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "expected"),
    [
        ("Gather", [LETTERS, [1]], {}, [["c", "d"]]),
        ("Gather", [LETTERS[0], -1], {}, "b"),
        ("Pad", [LETTERS, [0, 1, 0, -1]], {}, [["", "a"], ["", "c"]]),
        ("Pad", [LETTERS[0], [1, 0], np.array("x", object)], {}, ["x", "a", "b"]),
        ("Resize", [LETTERS[0], None, np.float32([2])], {}, ["a", "a", "b", "b"]),
        ("Resize", [np.int64([2**60 + 1]), None, None, [2]], {}, [2**60 + 1] * 2),
        ("Upsample", [np.int64([2**60 + 1]), np.float32([2])], {"opset": 9}, [2**60 + 1] * 2),
        ("Trilu", [LETTERS], {}, [["a", "b"], ["", "d"]]),
        ("Expand", [np.complex64([np.inf]), [2]], {}, [np.inf, np.inf]),
        ("Unsqueeze", [np.complex64([1, 2j])], {"axes": [2, 0], "opset": 11}, [[[1], [2j]]]),
        ("Where", [[True, False], np.uint64(2**64 - 1), np.uint64(1)], {}, [2**64 - 1, 1]),
        ("Transpose", [np.array([[1, -8]], int4)], {}, [[1], [-8]]),
        ("Pad", [np.array([1.5], float8_e4m3fn), [1, 0]], {}, [0, 1.5]),
        ("OneHot", [np.array([1.7, -2]), 2, LETTERS[0]], {}, [["a", "b"], ["b", "a"]]),
        ("Unique", [np.uint16([65535, 3, 65535])], {"sorted": 0}, [65535, 3]),
        ("NonZero", [np.array([1e-300, 0, 2])], {}, [[0, 2]]),
        ("Bernoulli", [np.float32([0, 1, 1])], {}, [0, 1, 1]),
        ("Bernoulli", [np.float16([1, 0])], {"opset": 22, "dtype": 9, "seed": 0.5}, [True, False]),
        (
            "GridSample",
            [np.full((1, 1, 1, 1), 0.1), np.zeros((1, 1, 1, 2))],
            {"opset": 16, "mode": "bilinear"},
            [[[[0.1]]]],
        ),
        (
            "LRN",
            [np.float32([[[[2]], [[2]]]])],
            {"size": 2, "alpha": 2.0, "beta": 1.0, "bias": 0.0},
            [[[[0.25]], [[0.5]]]],
        ),
        (
            "Scaler",
            [np.float32([[3, 5]])],
            {"domain": "ai.onnx.ml", "opset": 1, "offset": [1.0, 2.0], "scale": [2.0]},
            [[4, 6]],
        ),
        ("Erf", [np.array([0.1])], {}, [math.erf(0.1)]),
        ("Pow", [np.array([3]), np.uint64([39])], {}, [3**39]),
        ("Cast", [np.array(["1e9"], object)], {"to": TensorProto.FLOAT8E4M3FN}, [448]),
        ("GridSample", [np.int32([[[[2, 6]]]]), np.zeros((1, 1, 1, 2), "f")], {}, [[[[4]]]]),
        (
            "ScatterND",
            [[1.0, 1.0], [[0], [0]], [2.0, 6.0]],
            {"reduction": "mean", "opset": 29},
            [3, 1],
        ),
        (
            "Col2Im",
            [np.float32([[[1], [2], [3], [4]]]), [3], [2]],
            {"dilations": [2]},
            [[[1, 0, 2], [3, 0, 4]]],
        ),
    ],
)
def test_result_follows_the_specification(op_type, inputs, attributes, expected):
    assert run_single_node(op_type, *inputs, **attributes).tolist() == expected


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_linear_regressor_gives_float32_for_any_input_type(dtype):
    attributes = {"coefficients": [2.0, 0.5], "intercepts": [0.25], "opset": 1}
    y = run_single_node(
        "LinearRegressor", np.array([[3, 1]], dtype), domain="ai.onnx.ml", **attributes
    )
    assert (y.dtype, y.tolist()) == (np.float32, [[6.75]])


def test_imputer_keeps_the_digits_of_float64():
    attributes = {"imputed_value_floats": [7.0], "replaced_value_float": np.nan, "opset": 1}
    y = run_single_node("Imputer", np.array([[0.1, np.nan]]), domain="ai.onnx.ml", **attributes)
    assert y.tolist() == [[0.1, 7]]


def test_unseeded_random_values_of_a_new_opset_have_the_requested_type():
    y = run_single_node("RandomUniform", shape=[64], low=2.0, high=3.0, dtype=16, opset=22)
    assert y.dtype == bfloat16
    assert 2 <= y.min() < y.max() <= 3


def test_a_case_that_the_reference_gets_wrong_is_refused():
    with pytest.raises(ModelError, match="No engine can run Hardmax") as raised:
        run_single_node("Hardmax", np.ones((1, 4, 3)), opset=11)
    assert raised.value.code == "unsupported_operator"


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_an_attribute_that_onnx_runtime_rejects_is_not_given_to_another_library(dtype):
    with pytest.raises(ModelError, match=r"No engine can run Resize.*blurry"):
        run_single_node("Resize", np.ones(2, dtype), None, np.float32([2]), mode="blurry")


def test_a_dft_over_the_last_axis_is_refused():
    with pytest.raises(RunError, match="cannot be transformed"):
        run_single_node("DFT", normal(1, 4, 2), None, np.array(-1))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(
    ("is_sorted", "expected"),
    [
        (1, [[1, 2, np.nan], [2, 1, 0], [2, 1, 0, 2, 1], [1, 2, 2]]),
        (0, [[np.nan, 2, 1], [0, 1, 2], [0, 1, 2, 0, 1], [2, 2, 1]]),
    ],
)
def test_unique_keeps_the_values_beside_nan(dtype, is_sorted, expected):
    x = np.array([np.nan, 2, 1, np.nan, 2], dtype)
    np.testing.assert_equal(run_single_node("Unique", x, outputs=4, sorted=is_sorted), expected)
