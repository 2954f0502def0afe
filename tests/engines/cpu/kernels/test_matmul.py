import numpy as np
import pytest

from tests.engines.cpu.kernels.running import on_target, relative_error, schedules
from tests.oracle import (
    assert_close,
    assert_close_with_cancellation,
    assert_within,
    check,
    normal,
    oracle,
    parse,
    single,
)

LANES = pytest.mark.parametrize("lanes", [4, 8, 16])


@LANES
@pytest.mark.parametrize(("depth", "columns"), [(5, 3), (64, 64), (130, 70), (700, 260)])
def test_every_number_of_rows_gets_its_product(lanes, depth, columns):
    weights, bias = normal(depth, columns), normal(columns)
    model = parse(
        f"g (float[n, {depth}] x) => (y) {{ p = MatMul(x, w) s = Add(p, b) y = Relu(s) }}",
        w=weights,
        b=bias,
    )
    with on_target(model, lanes) as graph:
        for rows in (*range(1, 20), 25, 49, 97, 500):
            x = normal(rows, depth)
            expected = np.maximum(x.astype(np.float64) @ weights + bias, 0)
            absolute_sums = np.abs(x) @ np.abs(weights) + np.abs(bias)
            assert_within(graph.run({"x": x})["y"], expected, 1e-6 * absolute_sums)


@LANES
def test_a_right_hand_side_from_the_request_may_have_any_layout(lanes):
    model = """g (float[b, m, k] x, float[b, k, n] plain, float[b, n, k] turned) => (y, z) {
        y = MatMul(x, plain)
        t = Transpose<perm = [0, 2, 1]>(turned)
        z = MatMul(x, t)
    }"""
    requests = [
        {"x": normal(b, m, k), "plain": normal(b, k, n), "turned": normal(b, n, k, seed=1)}
        for b, m, k, n in [(2, 7, 5, 3), (3, 1, 40, 70), (2, 30, 33, 129)]
    ]
    check(model, *requests, lanes=lanes, cancels=True)


@LANES
@pytest.mark.parametrize(
    ("image", "filters", "attributes"),
    [
        ((2, 3, 17, 19), (20, 3, 7, 7), {"strides": [2, 2], "pads": [3, 3, 3, 3]}),
        ((1, 12, 9, 8), (18, 4, 3, 2), {"group": 3, "dilations": [2, 1], "pads": [1, 0, 2, 1]}),
        ((2, 21, 11, 13), (21, 1, 3, 3), {"group": 21, "pads": [1, 1, 1, 1]}),
        ((1, 40, 12, 23), (40, 1, 5, 5), {"group": 40, "strides": [2, 2], "pads": [2, 1, 2, 2]}),
        ((1, 6, 50), (12, 1, 4), {"group": 6, "dilations": [3], "pads": [4, 5]}),
        ((1, 5, 4, 5, 6), (7, 5, 2, 3, 2), {"pads": [1, 0, 1, 0, 1, 1]}),
    ],
)
def test_convolutions_of_each_kind_match(lanes, image, filters, attributes):
    inputs = normal(*image), normal(*filters), normal(filters[0])
    check(
        *single("Conv", *inputs, constant=(1, 2), **attributes),
        lanes=lanes,
        specialized=False,
        cancels=True,
    )


@LANES
@pytest.mark.parametrize(("byte_products", "words"), [(False, "int16"), (True, "uint8 x int8")])
def test_quantised_products_are_exact_also_at_the_ends_of_their_range(lanes, byte_products, words):
    generator = np.random.default_rng(0)
    x = generator.integers(0, 256, (13, 203), np.uint8)
    weights = generator.integers(-128, 128, (203, 37), np.int8)
    x[0], weights[:, 0], weights[:, 1] = 255, -128, 127
    model, inputs = single("MatMulInteger", x, weights, np.uint8(201), constant=(1,))
    with on_target(model, lanes, byte_products=byte_products) as graph:
        expected = (x.astype(np.int64) - 201) @ weights
        np.testing.assert_array_equal(graph.run(inputs)["y0"], expected)
        assert words in schedules(graph)


@pytest.mark.parametrize("byte_products", [False, True])
def test_a_quantised_convolution_pads_with_its_zero_point(byte_products):
    generator = np.random.default_rng(0)
    x = generator.integers(0, 256, (2, 5, 9, 9), np.uint8)
    weights = generator.integers(0, 256, (7, 5, 3, 3), np.uint8)
    zeros = np.uint8(3), np.uint8(128)
    model, inputs = single("ConvInteger", x, weights, *zeros, constant=(1, 3), pads=[1, 1, 1, 1])
    with on_target(model, byte_products=byte_products) as graph:
        assert_close(graph.run(inputs), oracle(model)(inputs))


@pytest.mark.parametrize(("byte_products", "words"), [(False, "int16"), (True, "uint8 x int8")])
@pytest.mark.parametrize(
    ("product", "axis", "weights", "zero"),
    [
        ("Conv<pads = [1, 0, 1, 1]>", 0, (9, 6, 3, 2), np.int8(-7)),
        ("MatMul", 1, (11, 9), np.uint8(90)),
    ],
)
def test_a_qdq_product_runs_on_integers(byte_products, words, product, axis, weights, zero):
    floats = normal(*weights)
    steps = abs(np.moveaxis(floats, axis, 0)).reshape(9, -1).max(axis=1) / 127
    model = parse(
        f"""g (float[2, 6, 5, 11] x) => (y) {{
            q = QuantizeLinear(x, step, zero)
            rounded = DequantizeLinear(q, step, zero)
            bytes = QuantizeLinear<axis = {axis}>(floats, steps, zeros)
            w = DequantizeLinear<axis = {axis}>(bytes, steps, zeros)
            y = {product}(rounded, w)
        }}""",
        step=np.float32(0.02),
        zero=zero,
        floats=floats,
        steps=steps,
        zeros=np.zeros(9, np.int8),
    )
    inputs = {"x": normal(2, 6, 5, 11)}
    with on_target(model, byte_products=byte_products) as graph:
        absolute_inputs = {"x0": abs(inputs["x"]), "x1": abs(floats)}
        absolute_model = f"g (float[] x0, float[] x1) => (y) {{ y = {product}(x0, x1) }}"
        absolute_sums = oracle(absolute_model)(absolute_inputs)
        assert_close(graph.run(inputs), oracle(model)(inputs), 1e-6, magnitude=absolute_sums)
        assert words in schedules(graph)


def test_strict_gives_a_row_the_same_bits_in_any_batch():
    model = parse(
        """g (float[n, 300] x) => (y) {
            p = MatMul(x, w)
            c = LayerNormalization(p, s)
            y = Softmax(c)
        }""",
        w=normal(300, 260),
        s=normal(260),
    )
    x = normal(131, 300)
    with on_target(model, 16, "strict", spare_adders=True) as graph:
        together = graph.run({"x": x})["y"]
        graph.settle()
        assert np.array_equal(graph.run({"x": x})["y"], together)
        for rows in (slice(0, 1), slice(5, 12), slice(100, 131)):
            assert np.array_equal(graph.run({"x": x[rows]})["y"], together[rows])


@LANES
def test_bf16_rounds_the_factors_and_sums_in_float32(lanes):
    x, weights = normal(9, 101), normal(101, 50)
    model, inputs = single("MatMul", x, weights, constant=(1,))
    rounded = [a.astype("bfloat16").astype(np.float64) for a in (x, weights)]
    with on_target(model, lanes, "bf16", bfloat_products=True) as graph:
        assert relative_error(graph.run(inputs)["y0"], rounded[0] @ rounded[1]) < 1e-6


@pytest.mark.parametrize(
    ("operator", "shape", "weights", "lanes", "paired"),
    [
        ("MatMul", (110, 960), (960, 290), 8, False),
        ("MatMul", (110, 960), (960, 290), 8, True),
        ("MatMul", (110, 950), (950, 288), 16, True),
        ("Conv", (1, 60, 12, 13), (70, 60, 3, 2), 16, False),
    ],
)
def test_a_panel_too_long_for_the_cache_is_summed_in_parts(operator, shape, weights, lanes, paired):
    x = normal(*shape)
    x[..., 7, :] *= x[..., 7, :] > 3  # sparse, so that its tile takes plain sums
    model, inputs = single(operator, x, normal(*weights), constant=(1,))
    with on_target(model, lanes, cache_bytes=32 << 10, spare_adders=paired) as graph:
        assert_close_with_cancellation(graph.run(inputs), oracle(model), inputs, 2e-5)
        assert ("parts" in schedules(graph), "paired" in schedules(graph)) == (True, paired)
