"""Random layers large enough for every shortcut, between guard pages."""

import os

import numpy as np
import pytest

from tests.compiler.differential.guarded import guard, share_all_work
from tests.engines.cpu.kernels.running import on_target, relative_error
from tests.oracle import oracle, parse

SEEDS = int(os.environ.get("GRAPHKILN_TEST_LAYERS", "6"))

EPILOGUES = (
    "y = Identity(p)",
    "s = Add(p, other) y = Gelu(s)",
    "high = Greater(other, p) y = Where(high, p, other)",
    "c = Cast<to = 11>(p) y = Sin(c)",
    "high = Less(other, zero) at = Cast<to = 7>(high) g = Gather(table, at) y = Mul(p, g)",
    "s = Tanh(p) y = Transpose(s)",
)


def activations(rng, shape):
    """Dense or sparse, with a few large values."""
    x = np.maximum(rng.standard_normal(shape), rng.choice([-9, 0, 1.5]))
    x -= x.min() if rng.random() < 0.5 else 0
    large = rng.random(shape) < rng.choice([0, 0.002, 0.02])
    return (np.where(large, 10 ** rng.uniform(1, 4) * x, x)).astype(np.float32)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_layer_matches_at_any_number_of_rows(seed):
    rng = np.random.default_rng(seed)
    depth, columns = int(rng.choice([64, 96, 250, 384, 1000])), int(rng.integers(6, 26) * 16)
    columns -= int(rng.choice([0, 0, 3]))
    if seed % 2:
        layer, shape, weights = "MatMul", (depth,), (depth, columns)
    else:
        side, stride, channels = int(rng.choice([1, 3])), int(rng.integers(1, 3)), depth // 2
        layer = f"Conv<strides = [{stride}, {stride}], pads = [1, 0, 0, 1]>"
        shape, weights = (channels, 7, 6), (columns, channels, side, side)
    constants = {
        "w": rng.standard_normal(weights, np.float32) / 4096,
        "zero": np.float32(0),
        "table": np.float32([2, 3]),
    }
    x_type = f"float[n, {', '.join(map(str, shape))}] x"
    product = oracle(parse(f"g ({x_type}) => (p) {{ p = {layer}(x, w) }}", w=constants["w"]))
    result = product({"x": np.zeros((1, *shape), np.float32)})["p"].shape[1:]
    other_type = f"float[n, {', '.join(map(str, result))}] other"
    body = f"p = {layer}(x, w) {rng.choice(EPILOGUES)}"
    model = parse(f"g ({x_type}, {other_type}) => (y) {{ {body} }}", **constants)
    lanes, cache = int(rng.choice([4, 8, 16, 16])), int(rng.choice([32, 1024])) << 10
    traits = {"spare_adders": True, "registers": 32, "cache_bytes": cache}
    with on_target(model, lanes, threads=1 + seed % 3, **traits) as graph:
        guard(graph.device)
        share_all_work(graph.device)
        for rows in (1, *rng.integers(2, 200 if seed % 2 else 9, 2)):
            inputs = {
                "x": activations(rng, (rows, *shape)),
                "other": activations(rng, (rows, *result)),
            }
            expected = oracle(model)(inputs)["y"]
            assert relative_error(graph.run(inputs)["y"], expected) < 2e-5
        graph.settle()
        assert relative_error(graph.run(inputs)["y"], expected) < 2e-5
