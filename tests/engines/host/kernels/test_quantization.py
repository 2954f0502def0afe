import numpy as np
import pytest
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn, int4

from app.errors import RunError
from tests.engines.host.running import run_single_node

ONE = np.float32(1)


@pytest.mark.parametrize(
    ("dtype", "opset", "expected"),
    [
        (int4, 21, [7, 7, -8, 3, 1]),
        (np.int8, 28, [127, 127, -128, 3, 1]),
        (float8_e4m3fn, 21, [448, 448, -448, 3.5, 0.5]),
    ],
)
def test_quantization_adds_the_zero_point_and_saturates(dtype, opset, expected):
    x = np.float32([1e10, np.inf, -1e10, 2.5, -0.5])
    y = run_single_node("QuantizeLinear", x, ONE, np.ones((), dtype), opset=opset)
    assert (y.dtype, y.tolist()) == (dtype, expected)


@pytest.mark.parametrize("dtype", [int4, float4_e2m1fn])
def test_blocked_dequantization_subtracts_the_zero_point(dtype):
    x, zero_point = (np.float32(v).astype(dtype) for v in ([[1, 2, 3]], [[1, -1]]))
    scale = np.float32([[2, 4]]).astype(bfloat16)
    y = run_single_node("DequantizeLinear", x, scale, zero_point, block_size=2, opset=23)
    assert (y.dtype, y.tolist()) == (bfloat16, [[0, 2, 16]])


def test_a_scale_of_the_wrong_length_is_refused():
    with pytest.raises(RunError, match=r"shape \[2\]; expected \[3\] for axis=1"):
        run_single_node("DequantizeLinear", np.ones((2, 3), int4), np.float32([1, 2]))


def test_quantized_matmul_scales_rows_and_columns_without_float16_underflow():
    a, b = np.int8([[10, 20], [30, 40]]), np.uint8([[1, 0], [0, 1]])
    a_parameters = np.float16([2**-14, 2**-13]), np.int8([1, 2])
    b_parameters = np.float16([2**-14, 2**-14]), np.uint8([0, 0])
    y_parameters = np.float16(2**-24), np.int8(0)
    a = a * 2 + [[14], [0]]
    y = run_single_node(
        "QLinearMatMul", a.astype(np.int8), *a_parameters, b, *b_parameters, *y_parameters
    )
    assert y.tolist() == np.rint((a - [[1], [2]]) / [[16], [8]]).tolist()


def test_quantized_convolution_of_mixed_signs_has_a_scale_for_each_channel():
    x, w = np.int8([[[1, 2, 3]]]), np.uint8([[[1, 2]], [[5, 6]]])
    weight_parameters = np.float32([1, 2]), np.uint8([0, 4])
    y = run_single_node(
        "QLinearConv",
        x,
        ONE,
        np.int8(0),
        w,
        *weight_parameters,
        ONE,
        np.int8(-1),
        np.int32([0, 10]),
    )
    assert y.tolist() == [[[4, 7], [29, 35]]]
