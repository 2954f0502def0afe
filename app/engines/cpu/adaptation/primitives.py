"""Forms of the shared primitives that say which CPU kernel computes them."""

from dataclasses import dataclass

from app.compiler.dtypes import Array
from app.compiler.primitives.base import Primitive, TensorType
from app.compiler.primitives.products import MatMul
from app.compiler.primitives.windows import Convolution
from app.engines.cpu.kernels.words import Words


class Depthwise(Convolution):
    """One constant filter for each channel. Its kernel pads by itself."""


@dataclass(frozen=True)
class Winograd(Convolution):
    """Constant 3 x 3 filters. Its kernel pads by itself."""

    side: int

    def __str__(self) -> str:
        return "convolution(3x3, Winograd)"


@dataclass(frozen=True)
class Tiled(Primitive):
    """A matrix product, or a convolution whose windows stay inside its input, on tiles of words."""

    operation: MatMul | Convolution
    words: Words
    is_rectified: bool = False
    """Whether it is a float32 convolution of a ReLU's output, much of which is zero."""
    rereads_inputs = True

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(self.words.result, self.operation.infer(*inputs).shape)

    def evaluate(self, *inputs: Array) -> Array:
        return self.operation.evaluate(*(array.astype(self.words.result) for array in inputs))

    def __str__(self) -> str:
        return str(self.operation)
