"""The static memory plan: an offset for each activation, such that no two live ones overlap.

Blocks are packed at the hinted sizes. That fixes which lies above which, and each offset is then
the highest end of the blocks below it: a formula that is right for all sizes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from app.compiler.formulas import FormulaTable, Slot
from app.compiler.sizes import Size, ceil_divide

ALIGNMENT = 64


@dataclass(frozen=True)
class Block:
    bytes: Size
    hint: int
    first: int
    last: int


_ORDERS: tuple[Callable[[Block], tuple[int, int]], ...] = (
    lambda block: (-block.hint, block.first),
    lambda block: (-block.hint, -block.last),
    lambda block: (-block.hint * (block.last - block.first + 1), block.first),
    lambda block: (block.first - block.last, -block.hint),
    lambda block: (block.first, -block.hint),
    lambda block: (-block.last, -block.hint),
)


def aligned(size: Size) -> Size:
    return ceil_divide(size, ALIGNMENT) * ALIGNMENT


def plan_offsets(blocks: Sequence[Block], table: FormulaTable) -> tuple[list[Slot], Slot]:
    """Each block's offset, and the size of the whole."""
    rivals = _rivals(blocks)
    tries = (_first_fit(blocks, rivals, order) for order in _ORDERS)
    packed = min(
        tries, key=lambda at: max((a + b.hint for a, b in zip(at, blocks, strict=True)), default=0)
    )
    starts, ends = [0] * len(blocks), [0] * len(blocks)
    for number in sorted(range(len(blocks)), key=packed.__getitem__):
        starts[number] = table.largest(
            ends[n] for n in rivals[number] if packed[n] < packed[number]
        )
        ends[number] = table.sum(starts[number], table.add(aligned(blocks[number].bytes)))
    return starts, table.largest(ends)


def _rivals(blocks: Sequence[Block]) -> list[list[int]]:
    """For each block, the others that are alive at some time when it is."""
    rivals: list[list[int]] = [[] for _ in blocks]
    live: list[int] = []
    for number in sorted(range(len(blocks)), key=lambda n: blocks[n].first):
        live = [other for other in live if blocks[other].last >= blocks[number].first]
        rivals[number] += live
        for other in live:
            rivals[other].append(number)
        live.append(number)
    return rivals


def _first_fit(
    blocks: Sequence[Block], rivals: list[list[int]], order: Callable[[Block], tuple[int, int]]
) -> list[int]:
    offsets = [-1] * len(blocks)
    for number in sorted(range(len(blocks)), key=lambda n: order(blocks[n])):
        offset = 0
        for start, size in sorted(
            (offsets[n], blocks[n].hint) for n in rivals[number] if offsets[n] >= 0
        ):
            if offset + blocks[number].hint <= start:
                break
            offset = max(offset, start + size)
        offsets[number] = offset
    return offsets
