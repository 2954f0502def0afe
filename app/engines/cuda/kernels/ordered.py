"""Kernels whose steps read what earlier ones stored: running sums and products, and scatters."""

from dataclasses import replace

from app.compiler.expressions import Apply
from app.compiler.kernel import Kernel
from app.compiler.scalars import identity
from app.engines.cuda.emit import scalars
from app.engines.cuda.emit.scope import Scope
from app.engines.cuda.images import Candidate
from app.engines.cuda.kernels.base import Job, warps_for
from app.engines.cuda.kernels.loops import elementwise, rows_per_program

_TILE = 1024
_SCANS = {"add": "tl.cumsum", "mul": "tl.cumprod"}
_ATOMIC_TYPES = ("float32", "float64", "int32", "int64")


def ordered(kernel: Kernel, job: Job) -> Candidate:
    return _scatter(kernel, job) if kernel.target.arguments else _scan(kernel, job)


def _scan(kernel: Kernel, job: Job) -> Candidate:
    assert isinstance(kernel.value, Apply)
    operation, dtype, term = kernel.value.operation, kernel.value.dtype, kernel.value.arguments[1]
    outer, inner = kernel.loops[:-1], kernel.loops[-1:]
    lanes = job.tile_for(inner[0].extent, _TILE, least=2)
    rows = rows_per_program(job, outer, _TILE // lanes)
    scope = Scope(job.frame(kernel))
    scope, code = scope.divided(outer, rows), scope.code
    start, name = (
        scalars.constant(code, identity(operation, dtype), dtype),
        scalars.type_name(dtype),
    )
    carried = code.variable(scope.whole(start))
    with code.loop(scope.tiles(inner, lanes)) as number:
        here = scope.spread(inner, number, lanes, axis=1)
        terms = here.whole(here.inside_or(here.value(term), start))
        running = code.let(f"{_SCANS[operation]}({terms}, 1).to({name})")
        result = scalars.compute(code, operation, dtype, carried, running)
        here.store(kernel.target, result)
        is_last = f"tl.arange(0, {lanes})[None, :] == {lanes - 1}"
        last = scalars.fold(code, "add", dtype, code.let(f"tl.where({is_last}, {result}, 0)"))
        code.line(f"{carried} = {last}")
    return scope.frame.finish(f"scan, {rows} x {lanes}", warps_for(rows * lanes, 4))


def _scatter(kernel: Kernel, job: Job) -> Candidate:
    """ONNX forbids equal indices unless updates are combined, and then gives them no order."""
    value = kernel.value
    old = value.arguments[0] if isinstance(value, Apply) else None
    combines = getattr(old, "operand", None) == kernel.target.operand
    if job.precision != "strict":
        if not combines:
            return elementwise(kernel, job)
        if (
            isinstance(value, Apply)
            and value.operation == "add"
            and value.dtype.name in _ATOMIC_TYPES
        ):
            return elementwise(replace(kernel, value=value.arguments[1]), job, adds=True)
    # Steps that differ in a loop which the address follows by itself cannot collide.
    followed = replace(kernel.target, arguments=(), sizes=kernel.target.sizes[:1]).free
    apart = [loop for loop in kernel.loops if loop.name in followed]
    in_turn = [loop for loop in kernel.loops if loop.name not in followed]
    tile = rows_per_program(job, apart, _TILE // 8, 32)
    scope = Scope(job.frame(kernel))
    scope = scope.divided(apart, tile)
    with scope.code.loop(scope.tiles(in_turn, 1)) as number:
        here = scope.spread(in_turn, number)
        here.store(kernel.target, here.value(value))
        here.code.line("tl.debug_barrier()")
    return scope.frame.finish(f"scatter in order, {tile} at once", warps_for(tile, 1))
