"""Picks the products and convolutions that run as tiles, and the type of their operands."""

from dataclasses import dataclass

import numpy as np

from app.compiler.builder import Builder
from app.compiler.dtypes import FLOAT16, FLOAT32, HALVES, INT32, Array, DType
from app.compiler.folding import constant_of
from app.compiler.graph import Node
from app.compiler.passes.integer_bounds import span_of
from app.compiler.primitives.base import Primitive, TensorType
from app.compiler.primitives.maps import Map
from app.compiler.primitives.products import MatMul
from app.compiler.primitives.windows import Convolution
from app.compiler.sizes import Shape

_LARGEST_FACTOR = 255
"""Such integers are exact in float16, and so is a sum of 256 of their products in float32."""
_LEAST_FILTERS = 4
"""In a group. With fewer, as in a depthwise convolution, a tile would be nearly all padding."""


@dataclass(frozen=True)
class TiledProduct(Primitive):
    """Sums in float32 or int32, whatever its operands are."""

    operation: MatMul | Convolution
    dtype: DType
    rereads_inputs = True

    @property
    def sizes(self) -> Shape:
        return self.operation.sizes

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(self.dtype, self.operation.infer(*inputs).shape)

    def evaluate(self, *inputs: Array) -> Array:
        return self.operation.evaluate(*(array.astype(self.dtype) for array in inputs))

    def __str__(self) -> str:
        return str(self.operation)


def tile_product(b: Builder, node: Node, half: DType | None) -> Node | None:
    """With `half`, operands may be rounded to it. What is not tiled is left to plain loops."""
    operation = node.primitive
    if not isinstance(operation, MatMul | Convolution) or node.dtype not in (FLOAT32, INT32):
        return None
    x, weights = node.inputs
    if isinstance(operation, MatMul):
        if node.shape[-1] == 1:
            return None
    elif operation.groups > 1 and b.sizes.hint(node.shape[1]) < _LEAST_FILTERS * operation.groups:
        return None
    if node.dtype == INT32:
        if any(abs(end) > _LARGEST_FACTOR for given in node.inputs for end in span_of(given)):
            return None
        return b.add(
            TiledProduct(operation, INT32), *(b.cast(given, FLOAT16) for given in node.inputs)
        )
    values, narrow = constant_of(weights), _before_widening(x)
    if half is None and narrow and values is not None and _fits(values, narrow.dtype):
        half = narrow.dtype  # the model's own halves: their products are exact in float32
    if half is not None and values is not None:
        weights = b.cast(weights, half)
        if narrow and narrow.dtype == half:
            x = narrow
        elif x.has_one_user and isinstance(x.primitive, Map):  # else each tile is rounded
            x = b.cast(x, half)
    return b.add(TiledProduct(operation, FLOAT32), x, weights)


def _before_widening(x: Node) -> Node | None:
    widened = x.primitive == Map("cast", FLOAT32) and x.inputs[0].dtype in HALVES
    return x.inputs[0] if widened else None


def _fits(values: Array, dtype: DType) -> bool:
    with np.errstate(all="ignore"):
        return bool((values.astype(dtype) == values).all())
