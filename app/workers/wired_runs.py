"""In the executor: a run that uses variables, a sequence, or ranges of regions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from app.compiler.dtypes import Array
from app.runtime.placement import RunMemory
from app.runtime.program import Program
from app.workers.ranges import Claim
from app.workers.slots import Slot
from app.workers.state import State, lost
from app.workers.tensors import Tensor, value_of
from app.workers.wiring import Wiring


def run_wired(
    slot: Slot,
    program: Program,
    inputs: dict[str, Any],
    wiring: Wiring,
    state: State | None,
    batched: bool,
) -> dict[str, Any]:
    """No result that this returns or keeps lies in a region, except those asked to."""
    if wiring.sequence and state is None:
        raise lost()
    for value, array in zip(wiring.variables, slot.stored(wiring.variables), strict=True):
        written_array = state[value.variable].array if state and value.variable in state else None
        inputs[value.tensor] = array if written_array is None else written_array
    if wiring.refreshable or wiring.inputs or wiring.outputs:
        results = _run_in_regions(slot, program, inputs, wiring, batched)
    else:
        results = program.run(inputs, batched)
    if wiring.sequence and state is not None:
        written = {variable: results[name] for name, variable in wiring.sequence.writes.items()}
        # An output that is an input would keep the whole packet that it came in alive.
        own = {name: a if a.flags.writeable else a.copy() for name, a in written.items()}
        slot.residency.states.advance(state, own)
    return results


def _run_in_regions(
    slot: Slot, program: Program, inputs: dict[str, Any], wiring: Wiring, batched: bool
) -> dict[str, Any]:
    ranges = slot.residency.ranges
    written = filter(None, (wiring.refreshable, *wiring.outputs.values()))
    claims = [Claim(span, writes=True) for span in written]
    claims += [Claim(placed.span, writes=False) for placed in wiring.inputs.values()]
    with ranges.holding(claims):
        for name, placed in wiring.inputs.items():
            content = ranges.content(placed.span).data
            inputs[name] = value_of(Tensor(name, placed.dtype, placed.shape, content))
        rooms = {name: ranges.view(span) for name, span in wiring.outputs.items()}
        scratch = ranges.view(wiring.refreshable) if wiring.refreshable else None
        results = program.run(inputs, batched, RunMemory(scratch, rooms))
        views = (ranges.view(claim.span) for claim in claims)
        borrowed = [view for view in views if isinstance(view, np.ndarray)]
        for name, result in results.items():
            if name not in rooms:
                results[name] = copy_if_borrowed(result, borrowed)
    return results


def copy_if_borrowed(value: Any, borrowed: Sequence[Array]) -> Any:
    """Copy a tensor, or each tensor of a sequence, that is a view of a buffer in `borrowed`."""
    if isinstance(value, list):
        return [copy_if_borrowed(item, borrowed) for item in value]
    is_tensor = isinstance(value, np.ndarray)
    if is_tensor and any(np.may_share_memory(value, buffer) for buffer in borrowed):
        return value.copy()
    return value
