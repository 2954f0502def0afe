"""Operators on data that their textbook formulas get wrong, against exact arithmetic."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from tests.oracle import assert_close, compiled, single

INF, NAN = math.inf, math.nan


def run_natively(op_type, *inputs, **attributes):
    model, request = single(op_type, *inputs, **attributes)
    with compiled(model) as graph:
        outputs = graph.run(request)
        assert not graph.program.summary().host_nodes
    return outputs["y0"] if len(outputs) == 1 else tuple(outputs.values())


@pytest.mark.parametrize("opset", [9, 13, 29])
def test_mean_variance_normalization_of_a_large_offset(opset):
    x = np.float32([[10000, 10001]])
    y = run_natively("MeanVarianceNormalization", x, axes=[1], opset=opset)
    assert_close(y, np.float32([[-1, 1]]), 1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_mean_variance_normalization_of_extreme_rows(dtype):
    x = np.array([[1e7, 1e7 + 1, 1e7 + 1], [-2e30, 1e30, 1e30], [0.1, 0.1, 0.1]], dtype)
    row = [-math.sqrt(2), math.sqrt(0.5), math.sqrt(0.5)]
    y = run_natively("MeanVarianceNormalization", x, axes=[-1])
    assert_close(y, np.array([row, row, [0, 0, 0]], dtype), 1e-6)


@pytest.mark.parametrize(
    ("dtype", "values", "threshold", "bias", "expected"),
    [
        ("int32", [-4, 1, 4], 1.5, 1.5, [-2, 0, 2]),
        ("int8", [-2, -1, 2, 3, 127], 1.5, 2.5, [0, 0, 0, 0, 124]),
        ("int8", [-128, 127], 300.0, 0.0, [0, 0]),
        ("uint8", [0, 1, 2, 200], 1.5, 0.5, [0, 0, 1, 199]),
        ("int64", [2**60 + 1, -(2**60) - 1], 0.5, 0.5, [2**60, -(2**60)]),
        ("float32", [-INF, -2, 1.5, NAN], 1.5, 0.5, [-INF, -1.5, 0, 0]),
    ],
)
def test_shrink_keeps_the_fractions_of_its_attributes(dtype, values, threshold, bias, expected):
    y = run_natively("Shrink", np.array(values, dtype), lambd=threshold, bias=bias)
    assert_close(y, np.array(expected, dtype))


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint64])
def test_mean_of_integers_whose_sum_overflows(dtype):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, (200, 3), dtype)
    expected = [int(Fraction(sum(row), 3)) for row in x.tolist()]
    assert run_natively("ReduceMean", x, axes=[1], keepdims=0, opset=13).tolist() == expected


@pytest.mark.parametrize(("dtype", "scale"), [(np.float32, 1e30), (np.float64, 1e200)])
def test_norms_whose_squares_are_out_of_range(dtype, scale):
    scales = np.array([scale, 1 / scale, 0])[:, None]
    x, norms = (np.array([scales * row], dtype) for row in ([3, -4], [5]))
    assert_close(run_natively("ReduceL2", x, axes=[2], opset=13), norms, 1e-6)
    assert_close(run_natively("GlobalLpPool", x), norms, 1e-6)
    assert_close(run_natively("GlobalLpPool", x, p=3), norms / 5 * 91 ** (1 / 3), 1e-6)
    units = np.array([[[0.6, -0.8], [0.6, -0.8], [0, 0]]], dtype)
    assert_close(run_natively("LpNormalization", x), units, 1e-6)


def test_lp_pool_whose_squares_are_out_of_range():
    y = run_natively("LpPool", np.float32([[[3e30, 4e30], [3e-30, 4e-30]]]), kernel_shape=[2])
    assert_close(y, np.float32([[[5e30], [5e-30]]]), 1e-6)


def test_log_sum_exp_keeps_small_terms():
    x = np.float32([[0, -20], [3, 3], [INF, 1], [-INF, -INF], [-INF, 2], [NAN, INF]])
    expected = np.float32([math.exp(-20), 3 + math.log(2), INF, -INF, 2, NAN])
    assert_close(run_natively("ReduceLogSumExp", x, axes=[1], keepdims=0, opset=13), expected, 1e-6)


@pytest.mark.parametrize(
    ("op_type", "make_window"), [("HannWindow", np.hanning), ("BlackmanWindow", np.blackman)]
)
def test_float64_window_has_float64_precision(op_type, make_window):
    y = run_natively(op_type, np.int64(9), periodic=0, output_datatype=11)
    assert_close(y, make_window(9), 1e-14, magnitude=1)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("constant", [[1], [0, 1]], ids=["computed", "folded"])
@pytest.mark.parametrize(
    ("largest", "expected"), [(1, [1, 4, 0, 5, 3, 2]), (0, [2, 3, 0, 5, 1, 4])]
)
def test_top_k_ranks_nan_above_infinity(dtype, constant, largest, expected):
    x = np.array([INF, NAN, -INF, 1, NAN, INF], dtype)
    values, indices = run_natively(
        "TopK", x, np.int64([6]), constant=constant, outputs=2, largest=largest, opset=24
    )
    assert indices.tolist() == expected
    assert_close(values, x[expected])


@pytest.mark.parametrize("op_type", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("constant", [[], [0]], ids=["computed", "folded"])
def test_nan_is_the_extreme_of_its_row(op_type, constant):
    x = np.float32([INF, -INF, NAN, 0, NAN])
    assert run_natively(op_type, x, constant=constant).tolist() == [2]
