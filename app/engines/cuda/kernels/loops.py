"""Element-wise work, gathers and reductions: any kernel without a core or an order."""

from collections.abc import Sequence

from app.compiler.expressions import Expression, Load, Loop, Reduction, walk
from app.compiler.kernel import Kernel
from app.compiler.sizes import stride_of
from app.engines.cuda.emit.indices import steps_of
from app.engines.cuda.emit.scope import Scope
from app.engines.cuda.images import Candidate
from app.engines.cuda.kernels.base import Job, warps_for

_TILE = 1024
_LONGEST_WHOLE_ROW = 4096
"""Up to this, a row stays in registers from its first reduction to its store."""
_CACHE_LINE = 32
"""Elements."""


def loop_nest(kernel: Kernel, job: Job) -> Candidate:
    reductions = [step for step in walk(kernel.value) if isinstance(step, Reduction)]
    return _reducing(kernel, reductions, job) if reductions else elementwise(kernel, job)


def _walks(loop: Loop, root: Expression) -> int:
    """How many loads read adjacent elements along the loop."""
    loads = (step for step in walk(root) if isinstance(step, Load))
    return sum(stride_of(load.sizes[0], loop.name) in (1, -1) for load in loads)


def rows_per_program(job: Job, loops: Sequence[Loop], most: int, least: int = 1) -> int:
    """Fewer than `most` while processors would be left idle."""
    steps = steps_of(loops)
    tile = job.tile_for(steps, most)
    while isinstance(steps, int) and tile > least and steps < tile * job.target.processors:
        tile //= 2
    return tile


def elementwise(kernel: Kernel, job: Job, adds: bool = False) -> Candidate:
    """A tile is square where reads and writes are adjacent along different loops."""
    scope, loops = Scope(job.frame(kernel)), kernel.loops
    read = max(reversed(loops), key=lambda loop: _walks(loop, kernel.value), default=None)
    if read is None or read is loops[-1]:
        tile = rows_per_program(job, loops, _TILE, _TILE // 4)
        scope = scope.divided(loops, tile)
    else:
        rows, columns = [*(loop for loop in loops[:-1] if loop is not read), read], loops[-1:]
        width = job.tile_for(columns[0].extent, _CACHE_LINE)
        height = job.tile_for(steps_of(rows), _TILE // width)
        row, column = scope.programs((rows, height), (columns, width))
        scope = scope.spread(rows, row, height).spread(columns, column, width, axis=1)
    scope.store(kernel.target, scope.value(kernel.value), adds)
    height, width = scope.shape
    return scope.frame.finish(f"loops, {height} x {width}", warps_for(height * width, 4))


def _reducing(kernel: Kernel, reductions: Sequence[Reduction], job: Job) -> Candidate:
    """A program has some steps of the outer loops, and walks all the rest across its lanes."""
    outer, inner = kernel.loops[: kernel.independent], kernel.loops[kernel.independent :]
    spans = [inner, *(step.loops for step in reductions)]
    longest = max((steps_of(loops) for loops in spans), key=lambda n: job.tile_for(n, 2**31))
    along = any(_walks(step.loops[-1], step) for step in reductions)
    across = bool(outer) and any(_walks(outer[-1], step) for step in reductions)
    is_short = isinstance(longest, int) and longest <= 2 * _CACHE_LINE
    if is_short and (across or not along):  # a window: each thread has results of its own
        lanes, rows = 1, rows_per_program(job, outer, _TILE // 2, _TILE // 16)
    elif across and not along:
        rows = rows_per_program(job, outer, 2 * _CACHE_LINE, _CACHE_LINE // 4)
        lanes = job.tile_for(longest, 2 * _TILE // rows)
    else:
        fits = isinstance(longest, int) and longest <= _LONGEST_WHOLE_ROW
        lanes = job.tile_for(longest, _LONGEST_WHOLE_ROW if fits else 2 * _TILE)
        rows = rows_per_program(job, outer, max(_TILE // lanes, 1))
    scope = Scope(job.frame(kernel), lanes)
    scope = scope.divided(outer, rows)
    scope.hoist(kernel.value)
    width = lanes if inner else 1
    with scope.code.loop(scope.tiles(inner, width)) as number:
        here = scope.spread(inner, number, width, axis=1)
        here.store(kernel.target, here.value(kernel.value))
    return scope.frame.finish(f"reductions, {rows} x {lanes}", warps_for(rows * lanes, 4))
