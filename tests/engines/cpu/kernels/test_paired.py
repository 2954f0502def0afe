import itertools
import re

import numpy as np
import pytest

from app.runtime.reports import DebugFlag
from tests.engines.cpu.kernels.running import convolved, on_target, relative_error, schedules
from tests.oracle import normal, single

ROWS, DEPTH, COLUMNS = 103, 300, 284
SIZES = (3.1, 6.3, 10.7, 20.9, 41.3, 99.1, 301.7, 1e4, 1e7)


def product(x, weights, lanes=8, precision="fp32"):
    """The result, and whether it came from the paired kernel."""
    model, inputs = single("MatMul", x, weights, constant=(1,))
    with on_target(model, lanes, precision, spare_adders=True) as graph:
        return graph.run(inputs)["y0"], "paired" in schedules(graph)


def test_a_kernels_listing_has_the_subroutines_that_it_calls():
    model, _ = single("MatMul", normal(ROWS, DEPTH), normal(DEPTH, COLUMNS), constant=(1,))
    with on_target(model, spare_adders=True) as graph:
        (kernel,) = graph.program.debug({DebugFlag.CODE}).kernels
    called = set(re.findall(r"@(subroutine\d+)", kernel.code))
    assert set(re.findall(r"define .*@(subroutine\d+)", kernel.code)) == called != set()


def exact(x, weights):
    return x.astype(np.float64) @ weights


@pytest.mark.parametrize("lanes", [8, 16])
def test_each_row_and_column_is_accurate_at_its_own_scale(lanes):
    scales = np.random.default_rng(0).uniform(-12, 12, ROWS + COLUMNS)
    rows, columns = np.split((10**scales).astype(np.float32), [ROWS])
    x, weights = (
        np.maximum(normal(ROWS, DEPTH), 0) * rows[:, None],
        normal(DEPTH, COLUMNS) * columns,
    )
    y, paired = product(x, weights, lanes)
    assert paired
    unscale = np.outer(1 / rows.astype(np.float64), 1 / columns.astype(np.float64))
    for axis in (0, 1):
        assert relative_error(y * unscale, exact(x, weights) * unscale, axis) < 2e-6


@pytest.mark.parametrize("large", [1, 5, 19, 60, 150])
@pytest.mark.parametrize("factor", [30, 1e3, 1e7])
def test_large_features_do_not_spoil_the_columns_that_ignore_them(large, factor):
    x, weights = normal(ROWS, DEPTH), normal(DEPTH, COLUMNS)
    x[:, :large] *= factor
    weights[:large, 1:] /= factor
    assert relative_error(product(x, weights)[0], exact(x, weights), axis=0) < 1e-5


@pytest.mark.parametrize("lanes", [8, 16])
def test_one_hot_zero_and_non_finite_rows_give_what_plain_sums_give(lanes):
    x, weights = normal(ROWS, DEPTH), normal(DEPTH, COLUMNS)
    x[[3, 20]], x[20, 7], x[41, 5], x[62, 0], weights[:, 9] = 0, 1, np.inf, np.nan, 0
    y, paired = product(x, weights, lanes)
    assert paired
    assert not y[3].any()
    assert np.array_equal(y[20], weights[7])
    assert np.array_equal(np.delete(y[41], 9), np.delete(weights[5], 9) * np.inf)
    assert np.isnan(y[62]).all()
    others = np.delete(np.arange(ROWS), [41, 62])
    assert not y[others, 9].any()
    assert relative_error(y[others], exact(x[others], weights)) < 2e-6


@pytest.mark.parametrize("kind", ["integers", "sparse", "infinite"])
def test_weights_that_were_not_learned_keep_plain_sums(kind):
    weights = normal(DEPTH, COLUMNS)
    changed = {
        "integers": np.rint(weights * 40),
        "sparse": weights * (weights > 1),
        "infinite": np.where(weights > 4, np.inf, weights),
    }
    x = np.rint(normal(ROWS, DEPTH) * 9)
    y, paired = product(x, changed[kind])
    assert not paired
    assert kind != "integers" or np.array_equal(y, exact(x, changed[kind]))


def test_strict_keeps_plain_sums():
    assert not product(normal(ROWS, DEPTH), normal(DEPTH, COLUMNS), precision="strict")[1]


def test_a_convolution_gathers_its_windows_into_rows():
    x, weights = normal(1, 30, 23, 23), normal(256, 30, 3, 3)
    model, inputs = single("Conv", x, weights, constant=(1,), strides=[2, 2], pads=[1, 1, 1, 1])
    with on_target(model, spare_adders=True) as graph:
        y = graph.run(inputs)["y0"]
        assert "paired" in schedules(graph)
    assert relative_error(y, convolved(x, weights)[:, :, ::2, ::2]) < 2e-6


@pytest.mark.parametrize("lanes", [8, 16])
@pytest.mark.parametrize(("depth", "in_pairs"), [(96, False), (1536, False), (1536, True)])
def test_large_features_are_harmless_wherever_they_stand(lanes, depth, in_pairs):
    """Late in the sum, in one pair, and as many as a column can ignore without being refused."""
    firsts = np.flatnonzero(np.arange(depth) % (2 * lanes) < lanes)[::-1]
    places = np.stack([firsts, firsts + lanes], 1).ravel() if in_pairs else firsts
    ignored, weights = places[: depth // 16 - 1], normal(depth, 288)
    weights += np.sign(weights)
    weights[ignored, ::2] *= 1e-7
    model, _ = single("MatMul", normal(ROWS, depth), weights, constant=(1,))
    with on_target(model, lanes, spare_adders=True, registers=32) as graph:
        for count, size in itertools.product((1, 2, 6, len(ignored)), SIZES):
            x, large = normal(ROWS, depth), ignored[:count]
            x[:, large] = size * (1 + x[:, large] / 16)
            y = graph.run({"x0": x})["y0"]
            assert relative_error(y, exact(x, weights), axis=0) < 1e-5, (count, size)
        assert "paired" in schedules(graph)


@pytest.mark.parametrize(("count", "factor"), [(1, 20), (1, 150), (12, 30), (40, 12)])
def test_large_weights_of_small_features_are_harmless_in_one_pair(count, factor):
    x, weights = normal(ROWS, 768), normal(768, 288)
    firsts = np.flatnonzero(np.arange(768) % 32 < 16)[::-1][:count]
    x[:, [*firsts, *firsts + 16]] /= factor
    weights[[*firsts, *firsts + 16]] *= factor / 2
    assert relative_error(product(x, weights, 16)[0], exact(x, weights), axis=0) < 1e-5
