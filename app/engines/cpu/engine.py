"""The CPU's side of a compile: which generator takes which kernel."""

from collections.abc import Mapping

from app.compiler.builder import Builder
from app.compiler.dtypes import FLOAT32, Array
from app.compiler.engine import CoreLayout, Launch
from app.compiler.graph import Node
from app.compiler.guards import SizeContext
from app.compiler.kernel import Kernel
from app.compiler.options import Precision
from app.compiler.passes.reductions import split_normalization, split_reduction
from app.compiler.primitives.base import known
from app.compiler.primitives.forest import Forest
from app.compiler.primitives.products import Attention, MatMul
from app.compiler.primitives.recurrence import Recurrence
from app.compiler.primitives.windows import Convolution
from app.engines.cpu.adaptation.integers import fold_requantization
from app.engines.cpu.adaptation.primitives import Depthwise, Tiled, Winograd
from app.engines.cpu.adaptation.products import ProductAdapter
from app.engines.cpu.backend import compile_module, kernel_name
from app.engines.cpu.emit.frame import Frame
from app.engines.cpu.emit.function import Module
from app.engines.cpu.kernels.attention import TiledAttention
from app.engines.cpu.kernels.base import Generator
from app.engines.cpu.kernels.contraction import Contraction, from_convolution, from_matmul
from app.engines.cpu.kernels.depthwise import DepthwiseConvolution
from app.engines.cpu.kernels.forest import ForestWalk
from app.engines.cpu.kernels.loops import LoopNest
from app.engines.cpu.kernels.matmul import MatrixProduct, tile_for
from app.engines.cpu.kernels.paired import PairedProduct, paired_panels, paired_tile, pays_to_pair
from app.engines.cpu.kernels.recurrence import RecurrentLayer
from app.engines.cpu.kernels.transposing import Transposing, crossed_loops
from app.engines.cpu.kernels.winograd import WinogradConvolution
from app.engines.cpu.kernels.words import FLOATS
from app.engines.cpu.kernels.zero_skipping import ZeroSkippingProduct, can_skip_zeros
from app.engines.cpu.target import Target

_MOST_STRIDED_CHANNELS = 4
"""With more, a convolution would touch a cache line for each value that it reads."""
_MIN_SPARSE_CHANNELS = 2048
"""With so many channels, a trained network's activations are too sparse for paired products."""


class CpuEngine:
    name = "cpu"
    streams = 1
    has_own_memory = False

    def __init__(self, target: Target, precision: Precision, sizes: SizeContext) -> None:
        self._target, self._precision, self._sizes = target, precision, sizes
        self._module = Module()
        self._codes: dict[tuple[str, str], int] = {}
        self._adapter = ProductAdapter(target, precision)

    def adapt(self, builder: Builder, node: Node) -> Node | None:
        rules = (self._adapter, fold_requantization, split_normalization, split_reduction)
        return next(filter(None, (rule(builder, node) for rule in rules)), None)

    def core_layout(self, node: Node) -> CoreLayout | None:
        last = node.rank - 1
        match node.primitive:
            case Attention() if node.dtype == FLOAT32:
                return CoreLayout(last, None)
            case Recurrence():
                return CoreLayout(last, last)
            case Depthwise() | Winograd() | Forest():
                return CoreLayout(1, 1)
            case Tiled(MatMul(), words):
                return CoreLayout(last, None if words == FLOATS else node.inputs[0].rank - 1)
            case Tiled(Convolution(), words):
                few = self._sizes.hint(node.inputs[1].shape[1]) <= _MOST_STRIDED_CHANNELS
                return CoreLayout(1, None if few and words == FLOATS else 1)
        return None

    def start_step(self, kernel: Kernel) -> int:
        return 1

    def schedule(self, kernel: Kernel, constants: Mapping[int, Array]) -> Launch:
        generator = self._generator(kernel, constants)
        key, source = (kernel.text, generator.description), ""
        if key not in self._codes:
            kernel.check()
            code = self._codes[key] = len(self._codes)
            frame = Frame(self._module, kernel_name(code), kernel, self._target)
            generator.emit(frame)
            source = "\n\n".join(frame.function.listing())
        sizes = (generator.units, generator.flops, generator.scratch)
        return Launch(
            self._codes[key], generator.description, *sizes, generator.pack(constants), source
        )

    def _generator(self, kernel: Kernel, constants: Mapping[int, Array]) -> Generator:
        match kernel.core and kernel.core.primitive:
            case Attention():
                return TiledAttention(kernel, self._target)
            case Recurrence() as recurrence:
                return RecurrentLayer(kernel, recurrence, self._target)
            case Forest() as forest:
                return ForestWalk(kernel, forest)
            case Depthwise():
                return DepthwiseConvolution(kernel, self._target)
            case Winograd(side=side):
                return WinogradConvolution(kernel, side, self._target)
            case Tiled(operation, words, is_rectified):
                problem = (
                    from_matmul(kernel)
                    if isinstance(operation, MatMul)
                    else from_convolution(kernel, operation)
                )
                prepacked = problem.has_constant_right(constants)
                if prepacked and words == FLOATS:
                    return self._select_float_product(kernel, problem, constants, is_rectified)
                return MatrixProduct(problem, tile_for(problem, self._target, words), prepacked)
        if crossed := crossed_loops(kernel, self._target):
            return Transposing(kernel, *crossed)
        return LoopNest(kernel, self._target)

    def _select_float_product(
        self,
        kernel: Kernel,
        problem: Contraction,
        constants: Mapping[int, Array],
        is_rectified: bool,
    ) -> Generator:
        """Return the generator for a product with constant float32 weights."""
        tile = tile_for(problem, self._target, FLOATS)
        if is_rectified and can_skip_zeros(problem, constants):
            (channel_count,) = known([problem.sums[-1].count])
            # Skipping saves about 15% of a trained layer. Pairing saves less with AVX2 (5 to 10%)
            # and more with AVX-512 (about 20%).
            if tile.lanes == 8 or channel_count >= _MIN_SPARSE_CHANNELS:
                return ZeroSkippingProduct(problem, tile, len(kernel.operands))
        return self._paired(problem, constants) or MatrixProduct(problem, tile, prepacked=True)

    def _paired(self, problem: Contraction, constants: Mapping[int, Array]) -> Generator | None:
        if self._precision == "strict" or not pays_to_pair(problem, self._target):
            return None
        tile = paired_tile(self._target)
        panels = paired_panels(problem.constant_right(constants), tile)
        return None if panels is None else PairedProduct(problem, tile, panels)

    def object_code(self) -> bytes:
        return compile_module(self._module, self._target) if self._codes else b""
