"""Element-wise work and reductions: any kernel without a core."""

from app.compiler.expressions import Reduction, walk
from app.compiler.kernel import Kernel
from app.compiler.sizes import Size, ceil_divide, product, total
from app.engines.cpu.emit.frame import Frame
from app.engines.cpu.emit.scope import Scope
from app.engines.cpu.emit.vectors import cost_of, vector_width, widest_loop
from app.engines.cpu.kernels.base import Generator, digits_of
from app.engines.cpu.target import Target

_ELEMENTS_PER_UNIT = 2048
_FLOPS_PER_ELEMENT = 4
"""What a product gets done while an element moves. Each instruction on it counts as one more."""


def work_of(kernel: Kernel) -> Size:
    """The floating-point operations that a product would do in the same time."""

    def repeats(step: Reduction) -> Size:
        return product(
            (*(loop.extent for loop in kernel.loops if loop.name in step.free), *step.sizes)
        )

    reductions = (step for step in walk(kernel.value) if isinstance(step, Reduction))
    inner = total(
        repeats(step) * (cost_of(*step.arguments) + _FLOPS_PER_ELEMENT) for step in reductions
    )
    steps = product(loop.extent for loop in kernel.loops)
    return inner + steps * (cost_of(kernel.value) + _FLOPS_PER_ELEMENT)


class LoopNest(Generator):
    """Units run over the outer loops, and over blocks of the vector loop if that is one of them."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        self._kernel = kernel
        outer, inner = kernel.loops[: kernel.independent], kernel.loops[kernel.independent :]
        roots = (kernel.target, kernel.value)
        reductions = [step for step in walk(kernel.value) if isinstance(step, Reduction)]
        self._across = None if kernel.ordered else widest_loop(kernel.loops, roots, target)
        if self._across in outer and any(self._does_better_alone(r, target) for r in reductions):
            self._across = widest_loop(inner, roots, target)
        if self._across is None and outer and not (inner or reductions):
            self._across = outer[-1]  # even scattered lanes beat a unit for each element
        self._width = vector_width(kernel.value, self._across, target)
        self._outer = [loop for loop in outer if loop != self._across]
        self._inner = [loop for loop in inner if loop != self._across]
        self._block = 0
        if self._across in outer:
            assert self._across is not None
            # Short loops inside the vector loop stay there, to touch each cache line only once.
            later = outer[outer.index(self._across) + 1 :]
            if not kernel.independent < len(kernel.loops) and not reductions:
                self._outer, self._inner = list(outer[: -len(later) - 1]), list(later)
            heavy = reductions or self._inner
            self._block = self._width * (4 if not inner else 1) if heavy else _ELEMENTS_PER_UNIT
        self.units = product(loop.extent for loop in self._outer) * self._blocks()
        self.flops = work_of(kernel)
        across = f"{self._across.name} across {self._width} lanes" if self._across else "scalar"
        self.description = f"loops, {across}"

    def _does_better_alone(self, reduction: Reduction, target: Target) -> bool:
        """Whether the reduction has adjacent elements along its own loops, and not along ours."""
        assert self._across is not None
        if self._across.name not in reduction.free:
            return False
        return (
            widest_loop((*reduction.loops, self._across), reduction.arguments, target)
            != self._across
        )

    def _blocks(self) -> Size:
        return ceil_divide(self._across.extent, self._block) if self._across and self._block else 1

    def emit(self, frame: Frame) -> None:
        kernel, function, scope = self._kernel, frame.function, Scope(frame)
        scope.hoist(kernel.value)
        blocks = scope.size(self._blocks())
        with function.loop(frame.end, frame.begin) as unit:
            row = scope.nested(digits_of(unit // blocks, self._outer, scope))
            if self._across is None:
                self._nest(row)
            elif not self._block:
                across = self._across
                row.nest(
                    self._inner, kernel.value, lambda s: s.sweep(across, self._width, self._store)
                )
            else:
                row.hoist(kernel.value)
                extent, start = scope.size(self._across.extent), unit % blocks * self._block
                span = None if blocks == 1 else (start, (extent - start).at_most(self._block))
                row.sweep(self._across, self._width, self._nest, span)

    def _nest(self, scope: Scope) -> None:
        scope.nest(self._inner, self._kernel.value, self._store)

    def _store(self, scope: Scope) -> None:
        scope.store(self._kernel.target, scope.value(self._kernel.value))
