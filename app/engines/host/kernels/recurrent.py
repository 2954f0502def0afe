"""RNN, GRU and LSTM, of which ONNX Runtime runs neither float64 nor `layout=1`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from app.compiler.dtypes import Array

type _Activation = Callable[..., Array]
type _Cell = Callable[[Array, Sequence[Array], _Direction], Sequence[Array]]
"""From one step's projected input and the states to the next states. The hidden state is first."""

_ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "relu": (lambda x: np.maximum(x, 0), ()),
    "tanh": (np.tanh, ()),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), ()),
    "affine": (lambda alpha, beta, x: alpha * x + beta, (1, 0)),
    "leakyrelu": (lambda alpha, x: np.where(x >= 0, x, alpha * x), (0.01,)),
    "thresholdedrelu": (lambda alpha, x: np.where(x > alpha, x, 0), (1,)),
    "scaledtanh": (lambda alpha, beta, x: alpha * np.tanh(beta * x), (1, 1)),
    "hardsigmoid": (lambda alpha, beta, x: np.clip(alpha * x + beta, 0, 1), (0.2, 0.5)),
    "elu": (lambda alpha, x: np.where(x >= 0, x, alpha * np.expm1(x)), (1,)),
    "softsign": (lambda x: x / (1 + np.abs(x)), ()),
    "softplus": (lambda x: np.logaddexp(0, x), ()),
}
"""Each function, with the defaults of the alpha and beta that it consumes."""


@dataclass(frozen=True)
class _Direction:
    index: int
    recurrence: Array
    """R, transposed."""
    recurrence_bias: Array
    activations: Sequence[_Activation]
    clip: float

    def activate(self, index: int, x: Array) -> Array:
        return self.activations[index](np.clip(x, -self.clip, self.clip))

    def project(self, hidden: Array, gates: slice = slice(None)) -> Array:
        result: Array = hidden @ self.recurrence[:, gates] + self.recurrence_bias[gates]
        return result


def run_rnn(*inputs: Array | None, **attributes: Any) -> tuple[Array, ...]:
    def run_cell(x: Array, states: Sequence[Array], direction: _Direction) -> Sequence[Array]:
        return [direction.activate(0, x + direction.project(states[0]))]

    return _run_layer(run_cell, ["Tanh"], 1, inputs, **attributes)


def run_gru(
    *inputs: Array | None, linear_before_reset: int, **attributes: Any
) -> tuple[Array, ...]:
    def run_cell(x: Array, states: Sequence[Array], direction: _Direction) -> Sequence[Array]:
        (hidden,) = states
        gates, rest = slice(2 * hidden.shape[1]), slice(2 * hidden.shape[1], None)
        opened = direction.activate(0, x[:, gates] + direction.project(hidden, gates))
        update, reset = np.split(opened, 2, axis=1)
        if linear_before_reset:
            recurrent = reset * direction.project(hidden, rest)
        else:
            recurrent = direction.project(reset * hidden, rest)
        return [(1 - update) * direction.activate(1, x[:, rest] + recurrent) + update * hidden]

    return _run_layer(run_cell, ["Sigmoid", "Tanh"], 1, inputs, **attributes)


def run_lstm(*inputs: Array | None, input_forget: int, **attributes: Any) -> tuple[Array, ...]:
    peepholes = inputs[7] if len(inputs) > 7 else None

    def run_cell(x: Array, states: Sequence[Array], direction: _Direction) -> Sequence[Array]:
        hidden, cell = states
        i, o, f, c = np.split(x + direction.project(hidden), 4, axis=1)
        pi, po, pf = (0, 0, 0) if peepholes is None else np.split(peepholes[direction.index], 3)
        input_gate = direction.activate(0, i + pi * cell)
        forget_gate = 1 - input_gate if input_forget else direction.activate(0, f + pf * cell)
        cell = forget_gate * cell + input_gate * direction.activate(1, c)
        # As in ONNX Runtime, `clip` does not apply to the cell state.
        return [direction.activate(0, o + po * cell) * direction.activations[2](cell), cell]

    return _run_layer(run_cell, ["Sigmoid", "Tanh", "Tanh"], 2, inputs, **attributes)


def _run_layer(
    run_cell: _Cell,
    default_activations: list[str],
    state_count: int,
    inputs: Sequence[Any],
    *,
    direction: str,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float = np.inf,
    hidden_size: int | None = None,
    layout: int = 0,
) -> tuple[Array, ...]:
    """Return Y and the final states."""
    padded: list[Any] = [*inputs, None, None, None, None]
    x, w, r, bias, lengths, *initial = padded[: 5 + state_count]
    reversals = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    if len(w) != len(reversals) or hidden_size not in (None, r.shape[2]):
        raise ValueError(
            f"R has shape {list(r.shape)}, but direction={direction!r} and {hidden_size=}"
        )
    x = x.swapaxes(0, layout)
    step_count, batch_size = x.shape[:2]
    lengths = np.full(batch_size, step_count) if lengths is None else lengths
    if lengths.shape != (batch_size,) or ((lengths < 0) | (lengths > step_count)).any():
        raise ValueError(f"sequence_lens must have {batch_size} values from 0 to {step_count}")
    bias = np.zeros((len(w), 2 * w.shape[1]), x.dtype) if bias is None else bias
    finals = np.zeros((state_count, len(w), batch_size, r.shape[2]), x.dtype)
    for final, state in zip(finals, initial, strict=True):
        final[...] = 0 if state is None else state.swapaxes(0, layout)
    y = np.zeros((step_count, *finals.shape[1:]), x.dtype)
    functions = _bind_activations(
        activations or default_activations * len(w), activation_alpha, activation_beta
    )
    for index, is_reversed in enumerate(reversals):
        input_bias, recurrence_bias = np.split(bias[index], 2)
        own_functions = [next(functions) for _ in default_activations]
        weights = _Direction(index, r[index].T, recurrence_bias, own_functions, clip)
        projected, states = x @ w[index].T + input_bias, finals[:, index]
        for step in range(step_count)[:: -1 if is_reversed else 1]:
            is_active = (step < lengths)[:, None]
            np.copyto(states, run_cell(projected[step], list(states), weights), where=is_active)
            np.copyto(y[step, index], states[0], where=is_active)
    finals[:, :, lengths == 0] = 0
    return np.moveaxis(y, 2, 0) if layout else y, *finals.swapaxes(1, 1 + layout)


def _bind_activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> Iterator[_Activation]:
    parameters = iter(alphas), iter(betas)
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise ValueError(f"the activation {name!r} is unknown")
        function, defaults = _ACTIVATIONS[name.lower()]
        yield partial(function, *map(next, parameters, defaults))
    raise ValueError(f"activations={list(names)} has too few entries")
