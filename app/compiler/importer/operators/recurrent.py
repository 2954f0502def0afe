"""RNN, GRU and LSTM. All time steps' inputs are multiplied at once; only the state is stepped."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from app.compiler.builder import Builder, UnsupportedError, static_shape
from app.compiler.dtypes import FLOAT32
from app.compiler.expressions import Expression, Placeholder, apply
from app.compiler.folding import constant_of
from app.compiler.graph import Node
from app.compiler.guards import equal
from app.compiler.importer.registry import Call, operator
from app.compiler.primitives.base import known
from app.compiler.primitives.recurrence import Recurrence
from app.compiler.sizes import Size

Activation = Callable[[Expression], Expression]
Terms = Sequence[Expression]

_ACTIVATIONS: dict[str, Activation] = {
    "sigmoid": partial(apply, "sigmoid"),
    "tanh": partial(apply, "tanh"),
    "relu": lambda x: apply("max", x, 0),
}
_USUAL = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_BACKWARD = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}

_add, _mul = partial(apply, "add"), partial(apply, "mul")


def _rnn(act: Sequence[Activation], driven: Terms, products: Terms, *_: Terms) -> Terms:
    return [act[0](_add(driven[0], products[0]))]


def _gru(
    act: Sequence[Activation], driven: Terms, products: Terms, states: Terms, bias: Terms
) -> Terms:
    keep, reset = (act[0](_add(driven[gate], products[gate])) for gate in (0, 1))
    new = act[1](_add(driven[2], _mul(reset, _add(products[2], bias[0]))))
    return [_add(_mul(apply("sub", 1, keep), new), _mul(keep, states[0]))]


def _lstm(
    act: Sequence[Activation], driven: Terms, products: Terms, states: Terms, peepholes: Terms
) -> Terms:
    def gate(number: int, seen: Expression) -> Expression:
        total = _add(driven[number], products[number])
        return act[0](_add(total, _mul(peepholes[number], seen)) if len(peepholes) > 1 else total)

    new = act[1](_add(driven[3], products[3]))
    memory = _add(_mul(gate(2, states[1]), states[1]), _mul(gate(0, states[1]), new))
    return [_mul(gate(1, memory), act[2](memory)), memory]


_CELLS: dict[str, Callable[..., Terms]] = {"RNN": _rnn, "GRU": _gru, "LSTM": _lstm}


def _activations(call: Call, directions: int) -> list[Activation]:
    usual = _USUAL[call.op_type]
    names = [name.lower() for name in call.get("activations") or usual * directions]
    first = names[: len(usual)]
    if names[: len(usual) * directions] != first * directions or not _ACTIVATIONS.keys() >= set(
        first
    ):
        raise UnsupportedError("its activations are unusual")
    return [_ACTIVATIONS[name] for name in first]


def _refuse_unusual(call: Call) -> None:
    if call[0].dtype != FLOAT32 or 0 in call[0].shape or constant_of(call[2]) is None:
        raise UnsupportedError("it is not float32, is empty, or has weights that are not constant")
    if call.optional(4) or "clip" in call.attributes or call.get("input_forget"):
        raise UnsupportedError("it has sequence lengths, clipping or coupled gates")
    if call.op_type == "GRU" and not call.get("linear_before_reset"):
        raise UnsupportedError("it resets before the product")


@operator("RNN", "GRU", "LSTM", since=7)
def recurrent(b: Builder, call: Call) -> Sequence[Node]:
    batch_first, backward = call.get("layout"), _BACKWARD[call.get("direction")]
    x = b.move_axis(call[0], 0, 1) if batch_first else call[0]
    (time, batch, _), sides, gates = x.shape, len(backward), _GATES[call.op_type]
    if 0 in (time, batch):  # ONNX Runtime would abort the process
        return _make_empty_outputs(b, call, time, batch, sides)
    _refuse_unusual(call)
    hidden, depth = static_shape(call[2])[2], static_shape(call[1])[2]

    def shaped(position: int, *shape: Size) -> Node:
        """An input, or zeros in its absence."""
        node = call.optional(position)
        if node is None:
            return b.full(shape, 0, FLOAT32)
        node = b.move_axis(node, 0, 1) if batch_first and position in (5, 6) else node
        for given, needed in zip(node.shape, shape, strict=True):
            b.sizes.require(
                f"input {position} has size {{}} where {{}} is needed", equal(given, needed)
            )
        return node

    biases = b.reshape(shaped(3, sides, 2 * gates * hidden), (sides, 2, gates, hidden))
    bias, late = (b.squeeze(b.slice(biases, 1, half, 1), [1]) for half in (0, 1))
    if call.op_type == "GRU":  # the last gate's second bias is inside the reset
        vectors = b.slice(late, 1, 2, 1)
        late = b.concat([b.slice(late, 1, 0, 2), b.full((sides, 1, hidden), 0, FLOAT32)], 1)
    elif call.optional(7):
        vectors = b.reshape(shaped(7, sides, 3 * hidden), (sides, 3, hidden))
    else:
        vectors = b.full((sides, 1, hidden), 0, FLOAT32)
    entry = b.transpose(
        b.reshape(shaped(1, sides, gates * hidden, depth), (sides * gates * hidden, depth)), (1, 0)
    )
    driven = b.map(
        "add", b.matmul(x, entry), b.reshape(b.map("add", bias, late), (sides * gates * hidden,))
    )
    weights = b.reshape(shaped(2, sides, gates * hidden, hidden), (sides, gates, hidden, hidden))
    starts = [shaped(n, sides, batch, hidden) for n in ((5, 6) if call.op_type == "LSTM" else (5,))]
    numbers = itertools.count()
    terms = [
        [Placeholder(FLOAT32, (), (), next(numbers)) for _ in range(count)]
        for count in (gates, gates, len(starts), static_shape(vectors)[1])
    ]
    states = b.add(
        Recurrence(tuple(_CELLS[call.op_type](_activations(call, sides), *terms)), backward),
        b.move_axis(b.reshape(driven, (time, batch, sides, gates, hidden)), 2, 1),
        b.constant(np.ascontiguousarray(call.ports.constant(b.move_axis(weights, 2, 3)))),
        b.concat([b.reshape(start, (1, *start.shape)) for start in starts], 0),
        b.move_axis(vectors, 1, 0),
    )
    return _outputs(b, states, backward, bool(batch_first))


def _make_empty_outputs(
    b: Builder, call: Call, time: Size, batch: Size, direction_count: int
) -> list[Node]:
    """With no step to take, the history is empty and the final states are the initial ones."""
    hidden, dtype = call[2].shape[2], call[0].dtype
    state = (batch, direction_count) if call.get("layout") else (direction_count, batch)
    history = (batch, time, direction_count) if call.get("layout") else (time, *state)
    zeros = b.full((*state, hidden), 0, dtype)
    return [b.full((*history, hidden), 0, dtype), *(call.optional(n) or zeros for n in (5, 6))]


def _outputs(b: Builder, states: Node, backward: Sequence[bool], batch_first: bool) -> list[Node]:
    """The first state at all times, then each state at each direction's last step."""
    histories = [
        b.squeeze(b.slice(states, 0, n, 1), [0]) for n in range(known(states.shape[:1])[0])
    ]
    ends = [0 if back else states.shape[1] - 1 for back in backward]
    finals = [
        b.squeeze(
            b.concat([b.slice(b.slice(h, 0, end, 1), 1, d, 1) for d, end in enumerate(ends)], 1),
            [0],
        )
        for h in histories
    ]
    if batch_first:
        return [b.move_axis(histories[0], 2, 0), *(b.move_axis(final, 1, 0) for final in finals)]
    return [histories[0], *finals]
