import numpy as np
import pytest

from tests.engines.cpu.kernels.running import (
    assert_convolution_within_bound,
    convolved,
    on_target,
    schedules,
)
from tests.oracle import assert_close, normal, oracle, parse


def build_model(weights, stride=1):
    graph = f"""g (float[n, {weights.shape[1]}, h, w] x) => (y) {{
        rectified = Relu(x)
        y = Conv<strides = [{stride}, {stride}]>(rectified, w)
    }}"""
    return parse(graph, w=weights)


def generate_sparse_input(shape, active_share):
    """Neighbouring pixels are zero in mostly the same channels, as in a trained network."""
    is_active = np.random.default_rng(0).random((*shape[:3], 1)) < active_share
    return normal(*shape) * is_active


@pytest.mark.parametrize(
    ("lanes", "depth", "stride"), [(8, 256, 1), (8, 840, 2), (4, 2048, 1), (16, 2048, 1)]
)
def test_any_share_of_zeros_gives_the_right_sums(lanes, depth, stride):
    weights = normal(70, depth, 1, 1)
    with on_target(build_model(weights, stride), lanes) as graph:
        for batch, height, width, share in [
            (1, 1, 1, 0.5),
            (1, 7, 7, 0),
            (2, 5, 3, 0.02),
            (1, 27, 19, 0.5),
            (3, 4, 4, 1),
        ]:
            x = generate_sparse_input((batch, depth, height, width), share)
            rectified = np.maximum(x, 0)[..., ::stride, ::stride]
            assert_convolution_within_bound(graph.run({"x": x})["y"], rectified, weights, 0)
        assert "skipping zeros" in schedules(graph)


def test_strict_gives_an_image_the_same_bits_in_any_batch():
    x = generate_sparse_input((3, 512, 5, 5), 0.6)
    with on_target(build_model(normal(64, 512, 1, 1)), precision="strict") as graph:
        assert np.array_equal(graph.run({"x": x})["y"][1:2], graph.run({"x": x[1:2]})["y"])
        assert "skipping zeros" in schedules(graph)


@pytest.mark.parametrize("operand", ["x", "weights"])
def test_non_finite_values_are_not_skipped(operand):
    x, weights = generate_sparse_input((1, 256, 4, 6), 0.3), normal(64, 256, 1, 1)
    x[0, 9] = 0
    if operand == "x":
        x[0, 9, 1, 2], x[0, 9, 3, 4] = np.nan, np.inf
    else:
        weights[5, 9] = np.inf
    with on_target(build_model(weights)) as graph:
        y = graph.run({"x": x})["y"]
    assert np.array_equal(np.isnan(y), np.isnan(convolved(np.maximum(x, 0), weights, 0)))
    assert np.isnan(y).any()


@pytest.mark.parametrize(("side", "groups"), [(1, 1), (5, 2)])
def test_a_single_pixel_and_groups(side, groups):
    x, weights = generate_sparse_input((1, 512, side, side), 0.5), normal(128, 512 // groups, 1, 1)
    graph = f"""g (float[1, 512, {side}, {side}] x) => (y) {{
        rectified = Relu(x)
        y = Conv<group = {groups}>(rectified, w)
    }}"""
    with on_target(parse(graph, w=weights)) as graph:
        y = graph.run({"x": x})["y"]
        assert "skipping zeros" in schedules(graph)
    for operands in zip(
        np.split(y, groups, axis=1),
        np.split(np.maximum(x, 0), groups, axis=1),
        np.split(weights, groups),
        strict=True,
    ):
        assert_convolution_within_bound(*operands, padding=0)


@pytest.mark.parametrize(
    ("channel_count", "taps", "attributes"),
    [
        (64, (3, 3), "strides = [2, 2], pads = [1, 1, 1, 1]"),
        (128, (3, 2), "dilations = [2, 3], pads = [2, 0, 1, 3]"),
        (264, (3,), "pads = [1, 1]"),
        (128, (2, 2, 3), "strides = [1, 2, 2]"),
    ],
)
def test_windows_of_several_taps_skip_zeros(channel_count, taps, attributes):
    axes = ", ".join("dhw"[: len(taps)])
    graph = f"""g (float[n, {channel_count}, {axes}] x) => (y) {{
        rectified = Relu(x)
        y = Conv<{attributes}>(rectified, weights)
    }}"""
    weights = normal(70, channel_count, *taps)
    model = parse(graph, weights=weights)
    with on_target(model) as compiled:
        for share in (0.05, 0.6, 1):
            is_active = np.random.default_rng(0).random((channel_count, *[1] * len(taps))) < share
            inputs = {"x": normal(2, channel_count, *(7, 9, 4)[: len(taps)]) * is_active}
            absolute_sums = oracle(parse(graph, weights=np.abs(weights)))(inputs)
            assert_close(compiled.run(inputs), oracle(model)(inputs), 2e-6, magnitude=absolute_sums)
            compiled.settle()
        assert "skipping zeros" in schedules(compiled)
