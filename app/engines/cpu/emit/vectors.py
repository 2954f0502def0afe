"""Loops over vectors, moves between lanes, and the choice of which loop to spread over them."""

import operator
from collections.abc import Callable, Sequence

from app.compiler.expressions import Apply, Expression, Load, Loop, Within, walk
from app.compiler.scalars import SCALARS
from app.compiler.sizes import bounds, stride_of, symbols
from app.engines.cpu.emit.function import Function
from app.engines.cpu.emit.values import Integer, Value
from app.engines.cpu.target import Target

_GATHER_COST = 1.0
"""Cycles for an element that is read or written on its own. A whole vector costs the same."""


def vector_loop(
    function: Function,
    count: Integer,
    widths: tuple[int, int],
    body: Callable[[Integer, int, Value | None], None],
) -> None:
    """Cover `count` elements by calling `body(start, width, mask)`: wide, narrow, then masked."""
    done: Integer = 0
    for width in dict.fromkeys(widths):
        stop = count // width * width
        if isinstance(stop, int) and isinstance(done, int) and stop - done <= width:
            if stop > done:
                body(done, width, None)
        else:
            with function.loop(stop, done, width) as start:
                body(start, width, None)
        done = stop
    rest = count - done
    if not isinstance(rest, int) or rest:
        with function.when(rest > 0):
            body(done, widths[1], function.first_lanes(rest, widths[1]))


def fold_lanes(vector: Value, combine: Callable[[Value, Value], Value], lanes: int = 0) -> Value:
    """Combine halves until `lanes` are left; with 0, down to a scalar."""
    while vector.type.lanes > max(lanes, 1):
        half = vector.type.lanes // 2
        vector = combine(vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
    return vector if lanes else vector.lane(0)


def sum_vector_lanes(vectors: Sequence[Value], count: int) -> Value:
    """Return a vector whose lane n is the sum of the lanes of `vectors[n]`.

    `count`, its number of lanes, is a power of two. Lanes past the last vector repeat its sum.
    """
    lanes = vectors[0].type.lanes
    parts = [*vectors, *[vectors[-1]] * (count - len(vectors))]
    span = 1
    while span < min(count, lanes):
        # Each step merges two vectors: lanes with bit `span` set go on summing the second one.
        kept = [n + lanes * bool(n & span) for n in range(lanes)]
        swapped = [(n ^ span) + lanes * bool(n & span) for n in range(lanes)]
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [a.shuffle(kept, b) + a.shuffle(swapped, b) for a, b in pairs]
        span *= 2
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [a.shuffle(range(2 * a.type.lanes), b) for a, b in pairs]
    return fold_lanes(parts[0], operator.add, count)


def transposed(rows: Sequence[Value]) -> list[Value]:
    """A square of vectors, by shuffles that stay within 128 bits first, as the cheap ones do."""
    count, result = len(rows), list(rows)
    span = 1
    while span < count:
        low = [n if not n & span else count + n - span for n in range(count)]
        high = [n + span if not n & span else count + n for n in range(count)]
        for n in (n for n in range(count) if not n & span):
            first, second = result[n], result[n + span]
            result[n], result[n + span] = first.shuffle(low, second), first.shuffle(high, second)
        span *= 2
    return result


def cost_of(*roots: Expression) -> int:
    """Simple instructions for one evaluation of each step."""
    return sum(SCALARS[s.operation].cost if isinstance(s, Apply) else 1 for s in walk(*roots))


def vector_width(body: Expression, loop: Loop | None, target: Target) -> int:
    """Several registers at once hide latency, as far as the work fits into the registers."""
    cost, long = cost_of(body), loop is not None and bounds(loop.extent)[1] >= 16 * target.lanes
    if cost <= 16:
        return 4 * target.lanes
    return target.lanes * (8 if long and cost > 32 and target.registers > 16 else 2)


def widest_loop(loops: Sequence[Loop], roots: Sequence[Expression], target: Target) -> Loop | None:
    """The loop that is cheapest to run across the lanes; None if scalar code is cheaper."""
    steps = list(walk(*roots))

    def cost(loop: Loop) -> float:
        used = min(bounds(loop.extent)[1], target.lanes)
        scattered = sum(_is_scattered(step, loop.name) for step in steps)
        masks = sum(isinstance(s, Within) and loop.name in symbols(*s.sizes) for s in steps)
        tail = 4 if used < target.lanes else 0
        return (cost_of(*roots) + 4 * masks + tail) / used + scattered * 2 * _GATHER_COST

    best = min(reversed(loops), key=cost, default=None)
    return best if best is not None and cost(best) < cost_of(*roots) else None


def _is_scattered(step: Expression, variable: str) -> bool:
    if not isinstance(step, Load) or variable not in step.free:
        return False
    found = any(variable in argument.free for argument in step.arguments)
    return found or stride_of(step.sizes[0], variable) != 1
