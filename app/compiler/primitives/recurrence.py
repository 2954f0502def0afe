"""The primitive behind recurrent layers."""

from dataclasses import dataclass

import numpy as np

from app.compiler.dtypes import Array
from app.compiler.expressions import Expression
from app.compiler.primitives.base import Primitive, TensorType
from app.compiler.primitives.templates import evaluate_template


@dataclass(frozen=True)
class Recurrence(Primitive):
    """Steps through time: multiplies the first state by weights, then applies `cell`.

    Inputs:
      driven    [time, direction, batch, gate, hidden], each gate's share from the layer's input
      weights   [direction, gate, hidden, hidden], constant
      initial   [state, direction, batch, hidden]
      vectors   [vector, direction, hidden], such as peepholes

    `cell` gives each new state. Its placeholders count through the driven gates, the gates'
    products, the old states and the vectors. The result is [state, time, direction, batch, hidden].
    """

    cell: tuple[Expression, ...]
    backward: tuple[bool, ...]
    rereads_inputs = True

    def infer(self, *inputs: TensorType) -> TensorType:
        time, directions, batch, _, hidden = inputs[0].shape
        return TensorType(inputs[0].dtype, (len(self.cell), time, directions, batch, hidden))

    def evaluate(self, *inputs: Array) -> Array:
        driven, weights, initial, vectors = inputs
        result = np.empty((len(initial), len(driven), *initial.shape[1:]), driven.dtype)
        for direction, backward in enumerate(self.backward):
            states = list(initial[:, direction])
            for time in range(len(driven))[:: -1 if backward else 1]:
                gates = driven[time, direction].swapaxes(0, 1)
                given = [*gates, *(states[0] @ weights[direction]), *states, *vectors[:, direction]]
                states = [evaluate_template(state, given) for state in self.cell]
                result[:, time, direction] = states
        return result

    def __str__(self) -> str:
        return "recurrence"
