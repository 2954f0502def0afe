"""Each slice's activations, as the memory plan's chart needs them."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate

from app.runtime.reports import BufferReport, DebugDump


@dataclass(frozen=True)
class Plot:
    slice: int
    buffers: list[BufferReport]
    first_task: int
    alive: list[int]
    """Bytes, during each task."""

    @property
    def planned(self) -> int:
        return max(buffer.offset + buffer.bytes for buffer in self.buffers)

    @property
    def lower_bound(self) -> int:
        return max(self.alive)


def plots_of(dump: DebugDump) -> list[Plot]:
    by_slice: defaultdict[int, list[BufferReport]] = defaultdict(list)
    for buffer in dump.plan or ():
        if buffer.memory == "refreshable" and buffer.bytes:
            by_slice[buffer.slice].append(buffer)
    return [_plot(index, buffers) for index, buffers in by_slice.items()]


def _plot(index: int, buffers: list[BufferReport]) -> Plot:
    first = min(buffer.first_task for buffer in buffers)
    changes = [0] * (max(buffer.last_task for buffer in buffers) - first + 2)
    starts = {(buffer.first_task, buffer.offset) for buffer in buffers}
    for buffer in buffers:
        lasts = buffer.last_task > buffer.first_task
        overwritten_in_place = lasts and (buffer.last_task, buffer.offset) in starts
        changes[buffer.first_task - first] += buffer.bytes
        changes[buffer.last_task - first + (not overwritten_in_place)] -= buffer.bytes
    return Plot(index, buffers, first, list(accumulate(changes[:-1])))
