"""The route of a request: one variant of each slice, at one set of sizes, as tasks and buffers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from app.compiler.engine import THREADS
from app.compiler.formulas import evaluate
from app.compiler.plan import Memory, Plan, Task
from app.compiler.slices import SliceStart
from app.compiler.variant import HostStep, LoopStep, Variant
from app.runtime.records import NodeRecord
from app.runtime.reports import BufferReport, TaskReport
from app.runtime.slices import Context, Entry, Slice

Frame = Literal["init", "main", "deinit"]
Step = Task | HostStep | LoopStep


@dataclass(frozen=True)
class Leg:
    """One slice of a route. Ids count on from the legs before it."""

    index: int
    piece: Slice
    entry: Entry
    symbols: dict[str, int]
    sizes: Sequence[int]
    first_task: int
    first_buffer: int
    first_kernel: int
    _buffers: dict[int, BufferReport] = field(default_factory=dict, init=False, compare=False)
    engine: str
    """The name of the device's native engine."""

    @property
    def variant(self) -> Variant:
        return self.entry.record.variant

    @property
    def plan(self) -> Plan:
        return self.variant.plan

    def tasks(self) -> Iterator[tuple[int, Frame, Step]]:
        """Each with its id."""
        frames: dict[Frame, Sequence[Step]] = {
            "init": self.plan.init,
            "main": [*self.plan.main, *filter(None, [self.variant.host]), *self.variant.loops],
            "deinit": self.plan.deinit,
        }
        flat = ((frame, task) for frame, tasks in frames.items() for task in tasks)
        return ((number, *pair) for number, pair in enumerate(flat, self.first_task))

    def buffer(self, number: int) -> BufferReport:
        if number not in self._buffers:
            self._buffers[number] = self._buffer_report(number)
        return self._buffers[number]

    def _buffer_report(self, number: int) -> BufferReport:
        buffer, main = self.plan.buffers[number], self.first_task + len(self.plan.init)
        ports = self.piece.start.ports
        return BufferReport(
            self.first_buffer + number,
            ports[buffer.block].name if buffer.memory is Memory.INPUT else buffer.name,
            buffer.dtype,
            tuple(self.plan.formulas[slot].text for slot in buffer.shape),
            buffer.memory.value,
            self.sizes[buffer.offset],
            self.sizes[buffer.bytes],
            main + max(buffer.first, 0),
            main + max(buffer.last, 0),
            self.index,
        )

    def task_report(
        self, number: int, frame: Frame, step: Step, nodes: Sequence[NodeRecord]
    ) -> TaskReport:
        own = [nodes[node] for node in node_ids(step)]
        task = step if isinstance(step, Task) else None
        call = task.call if task else None
        buffers = tuple(map(self.buffer, call.buffers if call else ()))
        engine = "host" if isinstance(step, HostStep) else self.engine
        takes, gives = _crossing(step)
        return TaskReport(
            id=number,
            slice=self.index,
            frame=frame,
            stage=task.stage if task else "last",
            kind=task.action.value if task else "host" if engine == "host" else "loop",
            engine=engine,
            stream=task.stream if task else 0,
            label=label_of(step, nodes),
            kernel=self.first_kernel + call.code if call else None,
            nodes=tuple(node.name for node in own),
            reads=buffers[1:],
            writes=buffers[:1],
            not_fused=call.not_fused if call else None,
            takes=takes,
            gives=gives,
        )

    @property
    def kernel_count(self) -> int:
        return len({task.call.code for task in (*self.plan.init, *self.plan.main) if task.call})


def label_of(step: Step, nodes: Sequence[NodeRecord]) -> str:
    if isinstance(step, Task):
        return step.label
    return ", ".join(dict.fromkeys(nodes[node].op_type for node in node_ids(step)))


def _crossing(step: Step) -> tuple[tuple[str, ...], tuple[str, ...]]:
    if isinstance(step, Task):
        return (), ()
    if isinstance(step, HostStep):
        return step.inputs, step.outputs
    takes = (*step.captured, *(c.initial for c in step.carried), *(s.whole for s in step.scanned))
    return takes, (*(c.final for c in step.carried), *(s.whole for s in step.stacked))


def node_ids(step: Step) -> Sequence[int]:
    if isinstance(step, Task):
        return step.call.nodes if step.call else ()
    return list(step.reasons) if isinstance(step, HostStep) else [step.node]


def route(context: Context, start: SliceStart, first: Entry | None) -> tuple[list[Leg], bool]:
    """The variants that answered last, or else the generic ones, and whether none is missing.

    With `first`, the route starts with that variant, and earlier runs play no part.
    """
    legs: list[Leg] = []
    pending, complete, device = [start], True, context.placement.device
    tasks = buffers = kernels = 0
    while pending:
        piece = context.slice_at(pending.pop())
        last = None if first else piece.last
        entry = (None if legs else first) or (last.entry if last else usual_entry(piece))
        if entry is None:
            complete = False
            continue
        variant = entry.record.variant
        symbols = last.match.symbols if last else {**variant.hints, str(THREADS): device.threads}
        sizes = evaluate(variant.plan.formulas, symbols)
        leg = Leg(len(legs), piece, entry, symbols, sizes, tasks, buffers, kernels, device.engine)
        legs.append(leg)
        tasks += sum(1 for _ in leg.tasks())
        buffers, kernels = buffers + len(leg.plan.buffers), kernels + leg.kernel_count
        pending += filter(None, [entry.following, *(loop.body for loop in variant.loops[::-1])])
    return legs, complete


def usual_entry(piece: Slice) -> Entry | None:
    generics = (entry for entry in piece.entries if entry.record.kind == "generic")
    return next(generics, piece.entries[0] if piece.entries else None)
