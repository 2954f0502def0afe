"""Picks the kernel for each matrix product and convolution."""

from app.compiler.builder import Builder
from app.compiler.dtypes import FLOAT32, INT32, Array
from app.compiler.graph import Node
from app.compiler.options import Precision
from app.compiler.primitives.base import known
from app.compiler.primitives.products import MatMul
from app.compiler.primitives.sources import Constant
from app.compiler.primitives.windows import Convolution
from app.engines.cpu.adaptation.integers import dequantized_product, integer_product
from app.engines.cpu.adaptation.primitives import Depthwise, Winograd
from app.engines.cpu.adaptation.tiling import depth_axes, tiled
from app.engines.cpu.kernels.learned import looks_learned
from app.engines.cpu.kernels.winograd import cheapest_patch
from app.engines.cpu.kernels.words import BFLOATS, FLOATS
from app.engines.cpu.target import Target

_LEAST_WINOGRAD_CHANNELS = 16
_LEAST_BFLOAT_DEPTH = 16


class ProductAdapter:
    """A rule. What no kernel takes is left to plain loops."""

    def __init__(self, target: Target, precision: Precision) -> None:
        self._target, self._strict = target, precision == "strict"
        # Without the instruction, rounding to bfloat16 would cost accuracy and gain nothing.
        self._rounds = precision == "bf16" and target.bfloat_products

    def __call__(self, b: Builder, node: Node) -> Node | None:
        operation = node.primitive
        if type(operation) not in (MatMul, Convolution) or node.dtype not in (FLOAT32, INT32):
            return None
        assert isinstance(operation, MatMul | Convolution)
        x, weights = node.inputs
        values = weights.primitive.array if isinstance(weights.primitive, Constant) else None
        if node.dtype == INT32:
            return (
                None if values is None else integer_product(b, operation, x, weights, self._target)
            )
        if isinstance(operation, MatMul) and node.shape[-1] == 1:
            return None  # one dot product for each row
        side = 1
        if isinstance(operation, Convolution) and values is not None:
            if operation.groups == node.shape[1] == x.shape[1] != 1:
                return b.add(Depthwise(operation.groups, operation.geometry), x, weights)
            side = self._patch_side(b, operation, node, values)
        # Bytes beat any patch, and 16-bit words the small ones.
        if (
            values is not None
            and (side < 4 or self._target.byte_products)
            and (product := dequantized_product(b, operation, x, values, self._target))
        ):
            return product
        if isinstance(operation, Convolution) and side > 1:
            return b.add(Winograd(1, operation.geometry, side), x, weights)
        depth = weights.shape[depth_axes(operation, x, weights)[1]]
        if self._rounds and values is not None and known([depth])[0] >= _LEAST_BFLOAT_DEPTH:
            return tiled(b, operation, x, weights, BFLOATS) or tiled(
                b, operation, x, weights, FLOATS
            )
        return tiled(b, operation, x, weights, FLOATS)

    def _patch_side(self, b: Builder, convolution: Convolution, node: Node, weights: Array) -> int:
        geometry, (filters, depth) = convolution.geometry, weights.shape[:2]
        plain = (geometry.taps, geometry.strides, geometry.dilations) == ((3, 3), (1, 1), (1, 1))
        wide = min(filters, depth) >= _LEAST_WINOGRAD_CHANNELS and convolution.groups == 1
        if self._strict or not (plain and wide):
            return 1
        images = node.shape[0] if isinstance(node.shape[0], int) else 1
        height, width = map(b.sizes.hint, geometry.output)
        side = cheapest_patch(images, (height, width), depth, filters, self._target)
        least = 4 if self._rounds else 2  # small patches save no more than bfloat16 does
        gains = side >= least and looks_learned(weights.reshape(filters, -1).T)
        return side if gains else 1
