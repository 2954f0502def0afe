import contextlib

import numpy as np
import pytest

from tests.engines.cpu.kernels.running import (
    assert_convolution_within_bound,
    convolved,
    on_target,
    relative_error,
    schedules,
)
from tests.oracle import normal, parse

DEPTH, FILTERS = 37, 45


@contextlib.contextmanager
def convolution(weights, shape="n, 37, h, w", padding=1, **how):
    pads = [padding] * 4
    model = parse(f"g (float[{shape}] x) => (y) {{ y = Conv<pads = {pads}>(x, w) }}", w=weights)
    with on_target(model, **how) as graph:
        yield graph


@pytest.fixture(scope="module")
def weights():
    return normal(FILTERS, DEPTH, 3, 3)


@pytest.fixture(scope="module")
def layer(weights):
    with convolution(weights) as graph:
        assert "Winograd F(4, 3)" in schedules(graph)
        yield lambda x: graph.run({"x": x})["y"]


@pytest.mark.parametrize(("lanes", "padding"), [(4, 0), (8, 2), (16, 1)])
def test_images_of_any_size_are_accurate(weights, lanes, padding):
    with convolution(weights, padding=padding, lanes=lanes) as graph:
        for batch, height, width in [(1, 3, 3), (2, 4, 9), (1, 14, 14), (3, 29, 18)]:
            x = np.maximum(normal(batch, DEPTH, height, width), 0)
            expected = convolved(x, weights, padding)
            assert relative_error(graph.run({"x": x})["y"], expected) < 2e-6


def test_small_images_with_many_weights_get_small_patches():
    x, weights = normal(1, 128, 6, 6), normal(128, 128, 3, 3)
    with convolution(weights, "1, 128, 6, 6") as graph:
        assert relative_error(graph.run({"x": x})["y"], convolved(x, weights)) < 1e-6
        assert "Winograd F(2, 3)" in schedules(graph)


def test_an_impulse_gives_exactly_the_filters(layer, weights):
    x = np.zeros((1, DEPTH, 12, 12), np.float32)
    x[0, 3, 5, 6] = 1
    assert np.array_equal(layer(x), convolved(x, weights))


def test_a_huge_pixel_does_not_spoil_the_outputs_that_do_not_see_it(layer, weights):
    x = normal(1, DEPTH, 12, 12)
    x[0, 3, 5, 6] = 1e7
    assert relative_error(layer(x), convolved(x, weights), axis=1) < 1e-5


@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_a_non_finite_pixel_reaches_only_its_own_windows(layer, weights, value):
    x = normal(1, DEPTH, 12, 12)
    x[0, 3, 5, 6] = value
    assert_convolution_within_bound(layer(x), x, weights)


def test_badly_scaled_channels_leave_each_filter_accurate(weights):
    scales = (10 ** np.linspace(-6, 6, DEPTH)).astype(np.float32)[:, None, None]
    x = normal(1, DEPTH, 12, 12) * scales
    with convolution(weights / scales) as graph:
        y = graph.run({"x": x})["y"]
    assert relative_error(y, convolved(x, weights / scales), axis=(0, 2, 3)) < 1e-5


def test_integer_filters_stay_exact(weights):
    x, whole = np.rint(normal(1, DEPTH, 12, 12) * 9), np.rint(weights * 20)
    with convolution(whole) as graph:
        assert np.array_equal(graph.run({"x": x})["y"], convolved(x, whole))


def test_strict_keeps_plain_sums(weights):
    with convolution(weights, precision="strict") as graph:
        assert "Winograd" not in schedules(graph)
