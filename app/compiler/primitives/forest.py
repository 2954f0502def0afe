"""The primitive behind tree ensembles."""

from dataclasses import dataclass

import numpy as np

from app.compiler.dtypes import Array
from app.compiler.primitives.base import Primitive, TensorType


@dataclass(frozen=True)
class Forest(Primitive):
    """For each row, the sum of the values of the leaves that it reaches, in the trees' order.

    Inputs, of which all but the first are constant:
      x           [row, feature]
      features    [node]
      thresholds  [node]
      children    [node]
      values      [node, column]

    A row moves from a node to its child, or to the node after that if its feature is above the
    threshold. A leaf is its own child and has an infinite threshold. The roots come first, and
    children after their parents.
    """

    trees: int
    depth: int
    rereads_inputs = True

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(inputs[4].dtype, (inputs[0].shape[0], inputs[4].shape[1]))

    def evaluate(self, *inputs: Array) -> Array:
        x, features, thresholds, children, values = inputs
        at = np.tile(np.arange(self.trees), (len(x), 1))
        for _ in range(self.depth):
            at = children[at] + (np.take_along_axis(x, features[at], 1) > thresholds[at])
        return np.asarray(values[at].cumsum(axis=1)[:, -1])

    def __str__(self) -> str:
        return f"forest({self.trees} trees)"
