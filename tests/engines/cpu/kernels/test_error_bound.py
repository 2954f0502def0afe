"""Under `fp32`, each element is within 2e-5 of its own sum of absolute terms, for any data."""

import itertools

import numpy as np
import pytest

from app.engines.cpu.kernels.error_bound import (
    compute_histograms,
    compute_term_counts,
    tabulate_lower_bounds,
)
from tests.engines.cpu.kernels.running import assert_convolution_within_bound, on_target, schedules
from tests.oracle import assert_within, parse, single

# Each takes a random generator and a shape whose second axis is the channels.
WEIGHTS = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "positive": lambda rng, shape: rng.uniform(0.9, 1.1, shape),
    "equal channels": lambda rng, shape: np.broadcast_to(
        rng.standard_normal((shape[0], 1, *shape[2:])), shape
    ),
    "tiny and zero taps": lambda rng, shape: (
        rng.standard_normal(shape) * rng.choice([0, 1e-7, 1], shape, p=[0.05, 0.15, 0.8])
    ),
    "own channels": lambda rng, shape: (
        rng.standard_normal(shape) * np.where(rng.random((*shape[:2], 1, 1)) < 0.2, 1e-6, 1)
    ),
    "two large channels": lambda rng, shape: (
        rng.standard_normal(shape)
        + (np.eye(*shape[:2]) + np.eye(*shape[:2], 40))[..., None, None]
        * rng.normal(0, 100, (shape[0], 1, *shape[2:]))
    ),
    "heavy tails": lambda rng, shape: rng.standard_normal(shape) * rng.lognormal(0, 1, shape),
}


def generate_inputs(rng, shape):
    """Yield ordinary data, with and without pixels that are up to 1e8 times larger."""
    channels = np.arange(shape[1])[:, None, None]
    pixel_shape = (shape[0], 1, *shape[2:])
    backgrounds = (
        rng.standard_normal(shape),
        np.maximum(rng.standard_normal(shape) - 1, 0),
        np.ones(shape) * rng.uniform(1, 2, pixel_shape),
        rng.standard_normal(shape) * np.logspace(-6, 6, shape[3]),
    )
    outlier_patterns = (
        0,
        rng.standard_normal(shape),
        np.ones(shape),
        channels == 0,
        1.0 * (channels == 0) - (channels == 40),
        np.where(channels < shape[1] // 2, 1, -1),
        np.where(channels % 32 < 16, 1, -1),
    )
    for background, pattern in itertools.product(backgrounds, outlier_patterns):
        sizes = 10 ** (8 * rng.random(pixel_shape) ** 2) * (rng.random(pixel_shape) < 0.06)
        yield (background + pattern * sizes).astype(np.float32)


def build_convolution(shape, weights, padding=1):
    graph = f"g (float[{shape}] x) => (y) {{ y = Conv<pads = {[padding] * 4}>(x, w) }}"
    return parse(graph, w=weights.astype(np.float32))


def test_winograd_with_outliers_in_channels_scaled_against_the_weights():
    rng, scales = np.random.default_rng(0), np.logspace(-3, 3, 64)[:, None, None]
    x = rng.standard_normal((1, 64, 56, 56))
    x[0, rng.integers(32, size=20), rng.integers(56, size=20), rng.integers(56, size=20)] = 1e4
    x = (x * scales).astype(np.float32)
    weights = (rng.standard_normal((64, 64, 3, 3)) / scales).astype(np.float32)
    with on_target(build_convolution("1, 64, 56, 56", weights)) as graph:
        assert_convolution_within_bound(graph.run({"x": x})["y"], x, weights)
        assert "Winograd F(4, 3)" in schedules(graph)


@pytest.mark.parametrize(
    ("weight_kind", "lanes", "padding", "shape", "is_static", "side"),
    [
        ("normal", 4, 2, (2, 37, 13, 18), False, 4),
        ("positive", 8, 1, (1, 64, 28, 28), True, 4),
        ("equal channels", 8, 1, (1, 256, 16, 16), True, 4),
        ("two large channels", 8, 1, (1, 256, 24, 24), True, 4),
        ("tiny and zero taps", 16, 0, (3, 50, 15, 22), False, 4),
        ("own channels", 8, 1, (1, 128, 6, 6), True, 2),
        ("heavy tails", 4, 1, (1, 130, 5, 5), True, 2),
    ],
)
def test_winograd_with_hostile_inputs(weight_kind, lanes, padding, shape, is_static, side):
    rng = np.random.default_rng(0)
    weights = WEIGHTS[weight_kind](rng, (21 if side == 4 else 125, shape[1], 3, 3))
    weights = weights.astype(np.float32)
    weights[3] = 0
    declared_shape = ", ".join(map(str, shape if is_static else ("n", shape[1], "h", "w")))
    with on_target(build_convolution(declared_shape, weights, padding), lanes) as graph:
        for x in generate_inputs(rng, shape):
            assert_convolution_within_bound(graph.run({"x": x})["y"], x, weights, padding)
        assert f"Winograd F({side}, 3)" in schedules(graph)


def test_winograd_with_values_whose_squares_overflow_or_underflow():
    rng = np.random.default_rng(0)
    weights = WEIGHTS["tiny and zero taps"](rng, (16, 32, 3, 3)).astype(np.float32)
    x = rng.standard_normal((1, 32, 12, 12)) * 1e5 ** (rng.random((1, 32, 12, 12)) < 0.002)
    with on_target(build_convolution("n, 32, h, w", weights)) as graph:
        for scale in 10.0 ** np.arange(-30, 31, 2):
            scaled = (x * scale).astype(np.float32)
            assert_convolution_within_bound(graph.run({"x": scaled})["y"], scaled, weights)
        assert "Winograd" in schedules(graph)


@pytest.mark.parametrize(
    ("weight_kind", "lanes"),
    [("normal", 4), ("positive", 8), ("own channels", 16), ("heavy tails", 8)],
)
def test_paired_products_with_hostile_inputs(weight_kind, lanes):
    rng, shape = np.random.default_rng(0), (1, 640, 11, 11)
    weights = WEIGHTS[weight_kind](rng, (256, 640, 1, 1)).astype(np.float32)
    model = build_convolution("1, 640, 11, 11", weights, padding=0)
    with on_target(model, lanes, spare_adders=True) as graph:
        for x in generate_inputs(rng, shape):
            assert_convolution_within_bound(graph.run({"x": x})["y"], x, weights, padding=0)
        assert "paired" in schedules(graph)


@pytest.mark.parametrize("lanes", [8, 16])
def test_paired_products_with_inputs_on_the_smallest_weights_of_a_column(lanes):
    rng = np.random.default_rng(0)
    weights = WEIGHTS["normal"](rng, (320, 256))
    weights[rng.random(weights.shape) < 0.04] *= 1e-7
    thresholds = np.geomspace(1e-4, 1, 256)
    x = np.where(np.abs(weights) < thresholds, rng.uniform(1, 2, weights.shape), 0).T
    x, weights = np.ascontiguousarray(x, np.float32), weights.astype(np.float32)
    model, inputs = single("MatMul", x, weights, constant=(1,))
    with on_target(model, lanes, spare_adders=True) as graph:
        expected, absolute_sums = x @ weights.astype(np.float64), x @ np.abs(weights)
        assert_within(graph.run(inputs)["y0"], expected, 2e-5 * absolute_sums)
        assert "paired" in schedules(graph)


@pytest.mark.parametrize(("depth", "taps", "filters"), [(512, 3, 8), (2001, 1, 16), (30, 7, 5)])
def test_long_direct_sums_keep_small_terms_after_a_large_one(depth, taps, filters):
    weights = np.ones((filters, depth, taps, taps), np.float32)
    x = np.full((2, depth, taps, taps + 7), 0.1, np.float32)
    x[0, 0, 0] = 2.0**21  # half of its last digit is 0.125
    with on_target(build_convolution(f"n, {depth}, h, w", weights, padding=0)) as graph:
        assert_convolution_within_bound(graph.run({"x": x})["y"], x, weights, padding=0)


@pytest.mark.parametrize("taps", [(25, 25), (600,)])
def test_long_depthwise_sums_keep_small_terms_after_a_large_one(taps):
    x, weights = np.full((1, 3, *taps), 0.1, np.float32), np.ones((3, 1, *taps), np.float32)
    x.flat[0] = 2.0**21
    model, inputs = single("Conv", x, weights, constant=(1,), group=3)
    with on_target(model) as graph:
        expected = x.reshape(3, -1).sum(axis=1, dtype=np.float64)
        assert_within(graph.run(inputs)["y0"].ravel(), expected, 2e-5 * expected)
        assert "depthwise" in schedules(graph)


def test_the_tabulated_lower_bound_is_valid_and_nearly_attained():
    weights = np.abs(np.random.default_rng(0).standard_normal(2000))
    lower_bounds = tabulate_lower_bounds(compute_histograms(weights), len(weights))
    for threshold in np.geomspace(0.1, 3, 30):
        x = np.maximum(threshold - weights, 0)  # makes the Cauchy-Schwarz inequality an equality
        level = np.searchsorted(compute_term_counts(len(x)), x.sum() ** 2 / (x @ x)) - 1
        assert 0.6 < lower_bounds[level] * x.sum() / (x @ weights) <= 1
