"""float64 and `layout=1` give what ONNX Runtime gives for float32 and `layout=0`."""

import numpy as np
import pytest

from app.errors import RunError
from tests.engines.host.running import run_single_node
from tests.oracle import normal, oracle, single

GATE_COUNTS = {"RNN": 1, "GRU": 3, "LSTM": 4}
STEPS, BATCH, HIDDEN = 4, 3, 5


def make_inputs(op_type, direction_count, lengths):
    rows = GATE_COUNTS[op_type] * HIDDEN
    inputs = [
        normal(STEPS, BATCH, 2),
        normal(direction_count, rows, 2),
        normal(direction_count, rows, HIDDEN) / 2,
        normal(direction_count, 2 * rows),
        np.int32(lengths),
        normal(direction_count, BATCH, HIDDEN),
    ]
    cell = [normal(direction_count, BATCH, HIDDEN, seed=1), normal(direction_count, 3 * HIDDEN)]
    return inputs + cell if op_type == "LSTM" else inputs


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("RNN", {}),
        ("RNN", {"activations": ["Relu"], "clip": 0.8}),
        ("GRU", {"clip": 0.8}),
        ("GRU", {"linear_before_reset": 1, "activations": ["Sigmoid", "Softsign"]}),
        ("LSTM", {"clip": 0.8}),
        ("LSTM", {"input_forget": 1}),
        (
            "LSTM",
            {
                "activations": ["HardSigmoid", "LeakyRelu", "ScaledTanh"],
                "activation_alpha": [0.3, 0.1, 0.9],
                "activation_beta": [0.4, 0.7],
            },
        ),
    ],
)
def test_every_input_and_attribute_takes_effect(op_type, attributes, direction):
    count = 2 if direction == "bidirectional" else 1
    inputs = make_inputs(op_type, count, [4, 0, 2])
    options = {name: v * count if isinstance(v, list) else v for name, v in attributes.items()}
    options |= {"direction": direction, "hidden_size": HIDDEN, "outputs": 2 + (op_type == "LSTM")}
    model, request = single(op_type, *inputs, **options)
    y, *states = oracle(model)(request).values()

    doubles = [x.astype("d") if x.dtype == np.float32 else x for x in inputs]
    for actual, expected in zip(
        run_single_node(op_type, *doubles, **options), (y, *states), strict=True
    ):
        assert actual.dtype == np.float64
        np.testing.assert_allclose(actual, expected, atol=1e-5)

    batch_first = [x.swapaxes(0, 1).copy() if i in (0, 5, 6) else x for i, x in enumerate(inputs)]
    actual_y, *actual_states = run_single_node(op_type, *batch_first, layout=1, **options)
    np.testing.assert_allclose(actual_y, y.transpose(2, 0, 1, 3), atol=1e-5)
    np.testing.assert_allclose(actual_states, np.swapaxes(states, 1, 2), atol=1e-5)


def test_a_length_beyond_the_sequence_is_refused():
    inputs = make_inputs("RNN", 1, [1, 2, 3, 9])[:5]
    with pytest.raises(RunError, match="sequence_lens must have 4 values from 0 to 3"):
        run_single_node("RNN", *inputs, hidden_size=HIDDEN, layout=1)
