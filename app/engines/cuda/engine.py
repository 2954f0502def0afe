"""A GPU's side of a compile: which generator takes which kernel."""

from collections.abc import Mapping
from dataclasses import replace

import msgspec

from app.compiler.builder import Builder
from app.compiler.dtypes import FLOAT32, Array
from app.compiler.engine import CoreLayout, Launch
from app.compiler.graph import Node
from app.compiler.guards import SizeContext
from app.compiler.kernel import Kernel
from app.compiler.options import Precision
from app.compiler.passes.forests import unroll_forest
from app.compiler.passes.reductions import split_normalization, split_reduction
from app.compiler.primitives.products import Attention, MatMul
from app.compiler.primitives.recurrence import Recurrence
from app.compiler.primitives.windows import Convolution
from app.compiler.sizes import Size
from app.engines.cuda.adaptation import TiledProduct, tile_product
from app.engines.cuda.emit.frame import checks_of
from app.engines.cuda.emit.indices import steps_of
from app.engines.cuda.images import Candidate, KernelImage
from app.engines.cuda.kernels.attention import tiled_attention
from app.engines.cuda.kernels.base import HALF_OF, Job
from app.engines.cuda.kernels.contraction import contraction, with_packed_weights
from app.engines.cuda.kernels.library import library_call
from app.engines.cuda.kernels.loops import loop_nest
from app.engines.cuda.kernels.ordered import ordered
from app.engines.cuda.kernels.products import tiled_products
from app.engines.cuda.kernels.recurrence import recurrent_layer
from app.engines.cuda.target import GpuTarget

STREAMS = 4
_MOST_STRIDED_CHANNELS = 4
_VECTOR = 16
"""Triton loads whole vectors only from what it can prove to be a multiple of this."""


class CudaEngine:
    name = "cuda"
    streams = STREAMS
    has_own_memory = True

    def __init__(self, target: GpuTarget, precision: Precision, sizes: SizeContext) -> None:
        self._target, self._precision, self._sizes = target, precision, sizes
        self._launches: dict[str, Launch] = {}
        self.images: list[KernelImage] = []

    def adapt(self, builder: Builder, node: Node) -> Node | None:
        return (
            tile_product(builder, node, HALF_OF.get(self._precision))
            or split_normalization(builder, node)
            or split_reduction(builder, node)
            or unroll_forest(builder, node)
        )

    def core_layout(self, node: Node) -> CoreLayout | None:
        match node.primitive:
            case Attention() if node.dtype == FLOAT32:
                return CoreLayout(node.rank - 1, None)
            case Recurrence() | TiledProduct(MatMul()):
                return CoreLayout(node.rank - 1, None)
            case TiledProduct(Convolution()):
                few = self._sizes.hint(node.inputs[1].shape[1]) <= _MOST_STRIDED_CHANNELS
                return CoreLayout(1, None if few else 1)
        return None

    def start_step(self, kernel: Kernel) -> int | None:
        return None if kernel.core else _VECTOR  # only a core of fixed sizes can be timed

    def schedule(self, kernel: Kernel, constants: Mapping[int, Array]) -> Launch:
        is_measured = not kernel.symbols and self._precision != "strict"
        job = Job(self._target, self._precision, self._sizes.hint, is_measured)
        packed: dict[int, Array] = {}
        if kernel.core and isinstance(kernel.core.primitive, TiledProduct):
            right, exact = kernel.core.operands[1].operand, kernel.core.primitive.dtype != FLOAT32
            plainest, *_ = job.methods(kernel.operands[right], exact)
            kernel, packed = with_packed_weights(
                kernel, kernel.core.primitive, constants, plainest.uses_tensor_cores
            )
        if launch := self._launches.get(kernel.text):
            return replace(launch, packed=packed, source="")
        kernel.check()
        candidates = _candidates(kernel, job)
        launch = self._launches[kernel.text] = Launch(
            len(self.images),
            "; ".join(candidate.description for candidate in candidates),
            units=0,
            flops=_flops(kernel),
            scratch=0,
            packed={},
            source=candidates[0].source,
            extents=tuple(job.extents),
        )
        is_exact = self._precision == "fp32" and kernel.operands[0] == FLOAT32
        tolerance = (1e-4 if is_exact else 2e-2) if is_measured and candidates[1:] else None
        sites = tuple(checks_of(kernel).values())
        self.images.append(KernelImage(tuple(candidates), tolerance, sites))
        return replace(launch, packed=packed)

    def object_code(self) -> bytes:
        images = self.images
        if images and not self._target.interpreted:
            from app.engines.cuda.backend import with_binaries  # Triton is an extra

            images = with_binaries(images, self._target)
        return msgspec.msgpack.encode(images)


def _candidates(kernel: Kernel, job: Job) -> list[Candidate]:
    match kernel.core and kernel.core.primitive:
        case Attention() as attention:
            return tiled_attention(kernel, attention, job)
        case Recurrence() as recurrence:
            return [recurrent_layer(kernel, recurrence, job)]
        case TiledProduct() as product:
            tiles = tiled_products(kernel, contraction(kernel, product), job)
            return tiles + (
                library_call(kernel, product, job)
                if job.is_measured and product.dtype == FLOAT32
                else []
            )
    return [ordered(kernel, job) if kernel.ordered else loop_nest(kernel, job)]


def _flops(kernel: Kernel) -> Size:
    steps, core = steps_of(kernel.loops), kernel.core
    if core is None:
        return steps
    if isinstance(core.primitive, TiledProduct):
        return 2 * steps * steps_of(contraction(kernel, core.primitive).depth)
    if core.key:
        widths = core.operands[0].shape[-1] + kernel.loops[-1].extent
        return 2 * steps_of((*kernel.loops[:-1], core.key)) * widths
    gates, hidden = core.operands[0].shape[3:]
    return 2 * steps_of(kernel.loops[1:]) * gates * hidden
