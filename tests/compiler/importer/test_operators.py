"""Behaviour of importers that the conformance cases and the random graphs reach only by luck."""

import numpy as np
import pytest
from onnx import helper

from app.errors import RunError
from tests.oracle import assert_close, build, check, normal, parse, run, single


def test_a_float_range_up_to_a_size_stays_in_its_slice():
    model = """g (float[N] x) => (float[N] y) <float zero = {0}, float one = {1}> {
        n = Size(x)  end = Cast<to=1>(n)  r = Range(zero, end, one)  y = Mul(x, r)
    }"""
    summary = check(model, {"x": normal(5)}, {"x": normal(19)})
    assert (len(summary.slices), summary.compilations) == (1, 1)


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_puts_the_earlier_of_equal_values_first(largest):
    x = np.float32([[1, 3, 3, 1, -np.inf, np.inf], [-np.inf] * 6, [np.inf] * 6])
    check(*single("TopK", x, np.int64([4]), constant=[1], outputs=2, largest=largest))


def test_a_long_top_k_goes_to_the_host():
    model, inputs = single("TopK", normal(2, 40), np.int64([30]), outputs=2)
    assert check(model, inputs, native=False).host_nodes


def test_log_softmax_keeps_a_tiny_log_probability():
    result = run(*single("LogSoftmax", np.float32([0, -20])))["y0"]
    np.testing.assert_allclose(result, [-np.exp(-20), -20], rtol=1e-6)


def test_attention_gives_zeros_for_a_row_that_is_all_masked():
    q, mask = normal(1, 2, 3, 4), np.array([[True] * 3, [False] * 3, [True, False, False]])
    result = run(*single("Attention", q, q, q, mask, opset=23))["y0"]
    assert not result[:, :, 1].any()
    assert_close(result[:, :, 2], q[:, :, 0])


def test_quantised_convolution_with_a_scale_for_each_filter():
    rng = np.random.default_rng(0)
    x, w = rng.integers(0, 255, (2, 3, 6, 6), "B"), rng.integers(-60, 60, (4, 3, 3, 3), "b")
    inputs = (
        x,
        np.float32(0.5),
        np.uint8(120),
        w,
        np.float32([1, 2, 4, 8]) / 512,
        np.zeros(4, "b"),
    )
    output = (np.float32(2), np.uint8(100), np.int32([900, -900, 0, 77]))
    check(*single("QLinearConv", *inputs, *output, constant=range(1, 9), pads=[1] * 4))


def test_a_grid_that_is_not_finite_reads_no_stray_memory():
    grid = np.float32([[[[np.nan, 0], [np.inf, -np.inf], [1e30, 0], [0, 0]]]])
    result = run(*single("GridSample", np.ones((1, 1, 3, 3), "f"), grid))["y0"]
    assert result[0, 0, 0, 2:].tolist() == [0, 1]


def test_sizes_that_only_fit_when_one_is_zero_do_not_fail_the_upload():
    model = "g (float[2, N] x, float[0, 3] w) => (float[2, 3] y) { y = MatMul(x, w) }"
    result = run(model, {"x": normal(2, 0), "w": normal(0, 3)})
    assert_close(result["y"], np.zeros((2, 3), "f"))


def test_a_guess_about_broadcasting_does_not_fail_the_upload():
    model = parse(
        """g (float[N] x, float[3] w) => (float[3] y, float[] z) {
            y = Add(x, w)  z = Squeeze(x, first)
        }""",
        first=np.int64([0]),
    )
    check(model, {"x": normal(1), "w": normal(3)})


def test_a_branch_may_give_a_sequence_before_identity_could():
    model = parse(
        """g (bool c, float[2] x) => (seq(float[2]) y) { y = If(c) <
            then_branch = a () => (seq(float[2]) t) { t = SequenceConstruct(x) },
            else_branch = b () => (seq(float[2]) e) { e = SequenceConstruct(x, x) }>
        }""",
        opset=13,
    )
    assert len(run(model, {"c": np.array(False), "x": normal(2)})["y"]) == 2


@pytest.mark.parametrize("constant", [(), (0, 1)])
@pytest.mark.parametrize(
    ("op_type", "second", "message"),
    [("Div", [1, 0], "divided by zero"), ("Gather", [1, 0, 7], "index 7 is outside")],
)
def test_a_bad_value_fails_the_run_even_if_it_is_a_constant(op_type, second, message, constant):
    with pytest.raises(RunError, match=message):
        run(*single(op_type, np.int64([4, 5]), np.int64(second), constant=constant))


@pytest.mark.parametrize(("start", "end"), [(1, -1), (-90, 2**62), (1, 95)])
def test_a_long_chain_of_slices_of_a_dynamic_size_compiles(start, end):
    nodes = [helper.make_node("Slice", [f"t{n}", "start", "end"], [f"t{n + 1}"]) for n in range(40)]
    limits = {"start": np.int64([start]), "end": np.int64([end])}
    model = build(nodes, {"t0": ("f", ["N"])}, ["t40"], limits)
    check(model, *({"t0": normal(size)} for size in (100, 85, 30)), specialized=False)


@pytest.mark.parametrize("step", [2**63 - 1, -(2**63)])
def test_a_slice_may_have_any_step(step):
    check(*single("Slice", normal(7), *np.int64([[3], [6 * (step > 0)], [0], [step]])))


@pytest.mark.parametrize("shape", [[1 << 22], [1 << 19, 8]])
def test_a_long_sum_keeps_its_precision(shape):
    x = np.full(shape, 0.1, np.float32)
    result = run(*single("ReduceMean", x, np.int64([0]), constant=[1]))["y0"]
    np.testing.assert_allclose(result, 0.1, rtol=3e-5)


def test_normalising_a_large_image_keeps_its_precision():
    x = normal(1, 1, 1000, 1000) * np.float32(0.01) + 5
    result = run(*single("InstanceNormalization", x, np.float32([1]), np.float32([0]), epsilon=0.0))
    wide = x.astype(np.float64)
    expected = ((wide - wide.mean()) / wide.std()).astype("f")
    assert_close(result["y0"], expected, 5e-7, magnitude=wide / wide.std())


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
def test_weights_may_have_a_dynamic_shape(op_type):
    model = f"g (float[1, C, 9] x, float[F, D, K] w) => (float[] y) {{ y = {op_type}(x, w) }}"
    requests = ({"x": normal(1, n, 9), "w": normal(n, n, n)} for n in (2, 3))
    check(model, *requests, specialized=False, cancels=True)


def test_a_scale_of_dynamic_length_may_be_one_value_or_one_for_each_channel():
    model = "g (int8[2, 3] x, float[S] s) => (float[2, 3] y) { y = DequantizeLinear(x, s) }"
    x = np.int8([[1, 2, 3], [-4, 5, 6]])
    check(model, {"x": x, "s": normal(1)}, {"x": x, "s": normal(3)}, specialized=False)


def test_specialising_does_not_guess_values_that_the_generic_variant_never_read():
    model = """g (int64[K] rows, float[N, 2] x) => (float[] y) <int64[1] two = {2}> {
        shape = Concat<axis=0>(rows, two)  c = ConstantOfShape(shape)  y = Concat<axis=1>(c, x)
    }"""
    check(model, {"rows": np.int64([3]), "x": normal(3, 2)})


def test_a_product_is_right_though_parts_of_it_leave_float32s_range():
    factors = np.tile(np.float32([2.0**8, 2.0**-8]), 100)
    assert run(*single("ReduceProd", factors))["y0"].tolist() == [1]
