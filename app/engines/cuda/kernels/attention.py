"""Attention for a tile of queries at a time, with a running softmax: no score reaches memory."""

import math

from app.compiler.dtypes import FLOAT32
from app.compiler.expressions import Expression, counter
from app.compiler.kernel import Kernel, element
from app.compiler.primitives.products import Attention
from app.engines.cuda.emit import scalars
from app.engines.cuda.emit.indices import steps_of
from app.engines.cuda.emit.scope import Scope
from app.engines.cuda.images import Candidate
from app.engines.cuda.kernels.base import LEAST_DOT_SIDE, Job, Method

_WIDEST = 128
"""A wider head is taken in parts."""
_STAGES = 2


def tiled_attention(kernel: Kernel, attention: Attention, job: Job) -> list[Candidate]:
    *heads, query, _ = kernel.loops
    count, tall = steps_of((*heads, query)), job.tile_for(query.extent, 64, LEAST_DOT_SIDE)
    if isinstance(count, int):
        heights = [tall if job.target.is_filled_by(count // tall) else LEAST_DOT_SIDE]
    else:
        heights = [LEAST_DOT_SIDE, tall][: 1 if job.precision == "strict" else 2]
    choices = [(n, method) for method in job.methods(FLOAT32) for n in dict.fromkeys(heights)]
    return [_Writer(kernel, job, *choice).write(attention.zero_nan) for choice in choices]


class _Writer:
    def __init__(self, kernel: Kernel, job: Job, height: int, method: Method) -> None:
        core = kernel.core
        assert core and core.key and core.score
        self._kernel, self._method, self._height = kernel, method, height
        *self._heads, self._query, self._column = kernel.loops
        self._key, self._score, extent = core.key, core.score, core.operands[0].shape[-1]
        self._depth = counter("depth", extent)
        axes = ((self._query, self._depth), (self._depth, self._key), (self._key, self._column))
        self._queries, self._keys, self._values = (
            element(kernel, operand, tuple(loop.index for loop in (*self._heads, *pair)))
            for operand, pair in zip(core.operands, axes, strict=True)
        )
        self._deep, self._wide = (
            job.tile_for(loop.extent, _WIDEST, LEAST_DOT_SIDE)
            for loop in (self._depth, self._column)
        )
        most_keys = 64 if method.dtype != FLOAT32 else 32
        self._step = job.tile_for(self._key.extent, most_keys, LEAST_DOT_SIDE)
        self._scope = Scope(job.frame(kernel))

    def write(self, zero_nan: bool) -> Candidate:
        scope, code, height = self._scope, self._scope.code, self._height
        head, row, column = scope.programs(
            (self._heads, 1), ([self._query], height), ([self._column], self._wide)
        )
        scope = scope.spread(self._heads, head)
        rows = scope.spread([self._query], row, height)
        if scope.tiles([self._depth], self._deep) == "1":  # loaded here, once for all keys
            self._tile(rows.spread([self._depth], "0", self._deep, axis=1), self._queries)
        lowest = scalars.constant(code, -math.inf, FLOAT32)
        peak = code.variable(rows.whole(lowest))
        norm = code.variable(f"tl.zeros(({height}, 1), tl.float32)")
        total = code.variable(f"tl.zeros(({height}, {self._wide}), tl.float32)")
        with code.loop(scope.tiles([self._key], self._step)) as keys:
            pairs = rows.spread([self._key], keys, self._step, axis=1)
            pairs = pairs.supply(self._score, self._products(scope, rows, keys))
            scores = pairs.whole(pairs.inside_or(pairs.value(self._score), lowest))
            higher = code.variable(f"tl.maximum({peak}, tl.max({scores}, 1, keep_dims=True))")
            # While all scores of a row are masked, its weights are 0 and not NaN.
            base = code.variable(f"tl.where({higher} == {lowest}, 0.0, {higher})")
            weights = code.variable(f"tl.exp({scores} - {base})")
            fade = code.variable(f"tl.exp({peak} - {base})")
            code.line(f"{norm} = {norm} * {fade} + tl.sum({weights}, 1, keep_dims=True)")
            code.line(f"{peak} = {higher}")
            columns = scope.spread([self._column], column, self._wide, axis=1)
            values = self._tile(columns.spread([self._key], keys, self._step), self._values)
            weights = self._method.narrowed(code, weights, FLOAT32)
            code.line(f"{total} = {self._method.dot(weights, values, f'{total} * {fade}')}")
        result = code.variable(f"{total} * tl.div_rn({scalars.constant(code, 1, FLOAT32)}, {norm})")
        if zero_nan:
            result = code.variable(f"tl.where({norm} > 0, {result}, 0.0)")
        value = self._kernel.value
        results = rows.spread([self._column], column, self._wide, axis=1).supply(value, result)
        results.store(self._kernel.target, results.value(value))
        description = f"attention, {height} queries x {self._step} keys, {self._method}"
        most = 64 * 64 if self._method.uses_tensor_cores else 32 * 64
        warps = 8 if height * self._wide > most else 4
        return scope.frame.finish(description, warps, _STAGES)

    def _tile(self, scope: Scope, operand: Expression) -> str:
        return self._method.narrowed(scope.code, scope.operand(operand), operand.dtype)

    def _products(self, scope: Scope, rows: Scope, keys: str) -> str:
        code, depth = scope.code, [self._depth]
        total = code.variable(f"tl.zeros(({self._height}, {self._step}), tl.float32)")
        columns = scope.spread([self._key], keys, self._step, axis=1)
        with code.loop(scope.tiles(depth, self._deep)) as part:
            left = self._tile(rows.spread(depth, part, self._deep, axis=1), self._queries)
            right = self._tile(columns.spread(depth, part, self._deep), self._keys)
            code.line(f"{total} = {self._method.dot(left, right, total)}")
        return total
