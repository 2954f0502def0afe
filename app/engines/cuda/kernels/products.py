"""Matrix products and convolutions, as tiles of a product whose rows are gathered in place."""

from typing import NamedTuple

from app.compiler.kernel import Kernel
from app.compiler.sizes import exact_quotient, static
from app.engines.cuda.emit.indices import steps_of
from app.engines.cuda.emit.scope import Scope
from app.engines.cuda.images import Candidate
from app.engines.cuda.kernels.base import LEAST_DOT_SIDE, Job, Method
from app.engines.cuda.kernels.contraction import Contraction

_TILES = ((16, 16), (16, 32), (32, 32), (32, 64), (64, 64), (128, 64), (128, 128))
_STAGES = 3
_STEP_BYTES = 16 << 10
"""Of both operands in one step of the sum. Each stage holds as much in shared memory."""


class _Tile(NamedTuple):
    rows: int
    columns: int


def tiled_products(kernel: Kernel, problem: Contraction, job: Job) -> list[Candidate]:
    plain, *others = job.methods(problem.right.dtype, exact=problem.is_integer)
    choices = [(tile, plain) for tile in _choose(problem, job, plain, around=not others)]
    choices += [(tile, other) for other in others for tile in _choose(problem, job, other, True)]
    return [_write(kernel, problem, job, *choice) for choice in choices]


def _choose(problem: Contraction, job: Job, method: Method, around: bool) -> list[_Tile]:
    """The largest tile that leaves no processor idle, and its neighbours if they will be timed."""
    counts = tuple(map(steps_of, (problem.batch, problem.rows, problem.columns)))
    tiles = list(
        dict.fromkeys(
            _Tile(
                *(
                    job.tile_for(n, side, LEAST_DOT_SIDE)
                    for n, side in zip(counts[1:], tile, strict=True)
                )
            )
            for tile in _TILES[: None if method.uses_tensor_cores else -1]
        )
    )
    if (known := static(counts)) is None:  # one for small requests and one for large ones
        small = tiles[min(1, len(tiles) - 1)]
        return [small] if job.precision == "strict" else list(dict.fromkeys((small, tiles[-1])))
    batch, rows, columns = known
    programs = [batch * -(-rows // tile.rows) * -(-columns // tile.columns) for tile in tiles]
    best = max((n for n, count in enumerate(programs) if job.target.is_filled_by(count)), default=0)
    near = tiles[max(best - 1, 0) : best + 2] if around and job.is_measured else []
    return list(dict.fromkeys((tiles[best], *near)))


def _depth_step(problem: Contraction, job: Job, tile: _Tile, method: Method) -> int:
    """It divides the innermost loop where it can, so that a step has one tap and no edge."""
    row_bytes = (
        tile.rows * problem.left.dtype.itemsize + tile.columns * problem.right.dtype.itemsize
    )
    fitting = 1 << (_STEP_BYTES // row_bytes).bit_length() - 1
    line = 128 // method.dtype.itemsize
    spills = method.of_float32 == "bf16x6" and tile.rows * tile.columns >= 32 * 32
    most = 2 * line if fitting > line and not spills else line
    step = job.tile_for(steps_of(problem.depth), most, LEAST_DOT_SIDE)
    innermost = steps_of(problem.depth[-1:])
    dividing = (n for n in (128, 64, 32, 16) if n <= step and exact_quotient(innermost, n))
    return next(dividing, min(step, 32)) if len(problem.depth) > 1 else step


def _write(
    kernel: Kernel, problem: Contraction, job: Job, tile: _Tile, method: Method
) -> Candidate:
    scope, step = Scope(job.frame(kernel)), _depth_step(problem, job, tile, method)
    code = scope.code
    batch, row, column = scope.programs(
        (problem.batch, 1), (problem.rows, tile.rows), (problem.columns, tile.columns)
    )
    scope = scope.spread(problem.batch, batch)
    rows = scope.spread(problem.rows, row, tile.rows)
    columns = scope.spread(problem.columns, column, tile.columns, axis=1)
    zeros = f"tl.zeros({tuple(tile)}, tl.float32)"
    total = code.variable(f"{zeros}.to(tl.int32)" if problem.is_integer else zeros)
    with code.loop(scope.tiles(problem.depth, step)) as number:
        left = rows.spread(problem.depth, number, step, axis=1).operand(problem.left)
        right = columns.spread(problem.depth, number, step, axis=0).operand(problem.right)
        left = method.narrowed(code, left, problem.left.dtype)
        right = method.narrowed(code, right, problem.right.dtype)
        if problem.is_integer:  # one step's sum is exact in float32, and a longer one is not
            code.line(f"{total} = {total} + {method.dot(left, right, zeros)}.to(tl.int32)")
        else:
            code.line(f"{total} = {method.dot(left, right, total)}")
    results = rows.spread(problem.columns, column, tile.columns, axis=1).supply(
        problem.value, total
    )
    results.store(problem.target, results.value(problem.value))
    area = tile.rows * tile.columns
    warps = 8 if area > 64 * 64 else 4 if area > 16 * 16 else 2
    description = f"tiles of {tile.rows} x {tile.columns} x {step}, {method}"
    return scope.frame.finish(description, warps, _STAGES)
