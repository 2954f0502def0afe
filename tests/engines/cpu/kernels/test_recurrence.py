import numpy as np
import pytest
from onnx import helper

from tests.oracle import build, check, normal

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
DEPTH, HIDDEN = 7, 21


def layer(kind, direction, full, **attributes):
    """With `full`, it has every optional input that native code takes."""
    sides, size = 1 + (direction == "bidirectional"), GATES[kind] * HIDDEN
    weights = {"w": normal(sides, size, DEPTH) / 3, "r": normal(sides, size, HIDDEN) / 5}
    states = ["h", "c"][: 1 + (kind == "LSTM")]
    inputs = {"x": (np.float32, ("time", "batch", DEPTH))}
    names = ["x", "w", "r"]
    if full:
        weights |= {"b": normal(sides, 2 * size), "p": normal(sides, 3 * HIDDEN)}
        inputs |= dict.fromkeys(states, (np.float32, (sides, "batch", HIDDEN)))
        names += ["b", "", *states, *["p"][: kind == "LSTM"]]
    outputs = ["y", *(f"last_{name}" for name in states)]
    node = helper.make_node(
        kind, names, outputs, hidden_size=HIDDEN, direction=direction, **attributes
    )

    def request(time, batch):
        given = {name: normal(sides, batch, HIDDEN, seed=ord(name)) for name in states if full}
        return {"x": normal(time, batch, DEPTH), **given}

    return build([node], inputs, outputs, weights), *map(request, (1, 6, 3), (1, 2, 45))


@pytest.mark.parametrize(
    ("kind", "direction", "full", "lanes", "attributes"),
    [
        ("LSTM", "forward", False, 8, {}),
        ("LSTM", "bidirectional", True, 16, {}),
        ("GRU", "reverse", True, 8, {"linear_before_reset": 1}),
        ("GRU", "bidirectional", False, 4, {"linear_before_reset": 1}),
        ("RNN", "forward", True, 8, {"activations": ["Relu"]}),
    ],
)
def test_recurrent_layers_run_natively_and_match(kind, direction, full, lanes, attributes):
    check(*layer(kind, direction, full, **attributes), lanes=lanes, specialized=False, cancels=True)


def test_a_layer_that_native_code_lacks_goes_to_the_host():
    summary = check(*layer("LSTM", "forward", False, clip=0.5), native=False)
    assert "clipping" in summary.host_nodes[0].reason
