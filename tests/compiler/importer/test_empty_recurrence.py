"""RNN, GRU and LSTM with no rows or no steps."""

import pytest

from tests.oracle import assert_close, normal, run, single


@pytest.mark.parametrize(("op_type", "gate_count"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
@pytest.mark.parametrize(
    ("layout", "input_shape", "expected"),
    [(0, (3, 0, 2), [(3, 1, 0, 5), (1, 0, 5)]), (1, (0, 3, 2), [(0, 3, 1, 5), (0, 1, 5)])],
)
def test_recurrence_over_an_empty_batch(op_type, gate_count, layout, input_shape, expected):
    inputs = [normal(*input_shape), normal(1, 5 * gate_count, 2), normal(1, 5 * gate_count, 5)]
    model, request = single(op_type, *inputs, outputs=2, hidden_size=5, layout=layout)
    assert [y.shape for y in run(model, request).values()] == expected


def test_recurrence_of_no_steps_returns_its_initial_state():
    state = normal(1, 3, 5)
    inputs = [normal(0, 3, 2), normal(1, 15, 2), normal(1, 15, 5), None, None, state]
    outputs = run(*single("GRU", *inputs, outputs=2, hidden_size=5))
    assert outputs["y0"].shape == (0, 1, 3, 5)
    assert_close(outputs["y1"], state, 0)
