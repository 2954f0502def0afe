"""Recurrent layers. A program takes one sequence, in one direction, through all time steps."""

from app.compiler.dtypes import FLOAT32
from app.compiler.expressions import (
    Expression,
    Load,
    Placeholder,
    apply,
    counter,
    reduce,
    reindex,
    rewrite,
    within,
)
from app.compiler.kernel import Kernel, element
from app.compiler.primitives.base import known
from app.compiler.primitives.recurrence import Recurrence
from app.compiler.sizes import Size, symbol
from app.engines.cuda.emit.scope import Scope
from app.engines.cuda.images import Candidate
from app.engines.cuda.kernels.base import Job, warps_for

_TILE = 4096
_EARLIER = symbol("_earlier", -1)
"""The time of the step before."""
_STEP = symbol("_step", 0)


def recurrent_layer(kernel: Kernel, recurrence: Recurrence, job: Job) -> Candidate:
    """Each step reads the states that the one before stored as its result."""
    state, time, direction, row, column = kernel.loops
    cells = _cells(kernel, recurrence)
    height = job.tile_for(column.extent, 128)
    lanes = job.tile_for(column.extent, _TILE // height)
    scope = Scope(job.frame(kernel), lanes)
    code = scope.code
    scope = scope.divided([direction, row], 1)
    bits = sum(backward << number for number, backward in enumerate(recurrence.backward))
    backward = code.let(f"({code.let(str(bits))} >> {scope.variables[direction.name]}) & 1")
    steps = scope.tiles([time], 1)
    with code.loop(steps) as step:
        now, step = scope.nested(), code.let(step)
        at = code.let(f"tl.where({backward} != 0, {steps} - 1 - {step}, {step})")
        earlier = code.let(f"{at} - 1 + 2 * {backward}")
        now.variables |= {time.name: at, str(_EARLIER): earlier, str(_STEP): step}
        with code.loop(now.tiles([column], height)) as part:
            here = now.spread([column], part, height)
            for number, cell in enumerate(cells):
                target = reindex(kernel.target, {state.name: number})
                assert isinstance(target, Load)
                here.store(target, here.value(cell))
        code.line("tl.debug_barrier()")
    return scope.frame.finish(f"recurrence, {height} x {lanes}", warps_for(height * lanes, 8))


def _cells(kernel: Kernel, recurrence: Recurrence) -> tuple[Expression, ...]:
    assert kernel.core is not None
    driven, weights, initial, vectors = kernel.core.operands
    state, time, direction, row, column = kernel.loops
    gates, hidden, extras = known((*driven.shape[3:], vectors.shape[0]))
    inner = counter("inner", hidden)

    def old(number: int, at: Size) -> Expression:
        stored = reindex(kernel.target, {state.name: number, time.name: _EARLIER, column.name: at})
        first = element(kernel, initial, (number, direction.index, row.index, at))
        return within([(_STEP - 1, time.extent)], stored, first)

    def product(gate: int) -> Expression:
        weight = element(kernel, weights, (direction.index, gate, inner.index, column.index))
        return reduce("add", (inner,), apply("mul", old(0, inner.index), weight))

    here = (time.index, direction.index, row.index)
    given = [
        *(element(kernel, driven, (*here, gate, column.index)) for gate in range(gates)),
        *map(product, range(gates)),
        *(old(number, column.index) for number in range(len(recurrence.cell))),
        *(element(kernel, vectors, (n, direction.index, column.index)) for n in range(extras)),
    ]
    return rewrite(
        Expression(FLOAT32, recurrence.cell, ()),
        lambda step: given[step.number] if isinstance(step, Placeholder) else step,
    ).arguments
