"""Builds a plan: tasks go to the current frame, and whatever is acquired gets its release."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from app.compiler.formulas import FormulaTable, Slot
from app.compiler.guards import SizeContext
from app.compiler.memory import Block, aligned, plan_offsets
from app.compiler.plan import (
    RELEASES,
    Action,
    Buffer,
    KernelCall,
    Memory,
    Output,
    Plan,
    Stage,
    Task,
)
from app.compiler.primitives.base import TensorType
from app.compiler.streams import take_turns


@dataclass
class _Draft:
    name: str
    type: TensorType
    memory: Memory
    block: int
    offset: int
    first: int = -1
    last: int = -1
    may_overwrite: Sequence[int] = ()


class PlanBuilder:
    def __init__(self, sizes: SizeContext, table: FormulaTable, streams: int, copies: bool) -> None:
        self._sizes, self._table, self._streams, self._copies = sizes, table, streams, copies
        self._drafts: list[_Draft] = []
        self._init: list[Task] = []
        self._deinit: list[Task] = []
        self._main: list[Task] = []
        self._frame = self._main
        self._acquired: set[tuple[Action, int]] = set()

    @contextmanager
    def on_init(self) -> Iterator[None]:
        """Tasks run once at load, and new temporaries keep their content until unload."""
        outer, self._frame = self._frame, self._init
        try:
            yield
        finally:
            self._frame = outer

    def acquire(self, action: Action, block: int = 0) -> None:
        """Hold a resource from load to unload. Asking twice acquires it once."""
        if (action, block) not in self._acquired:
            self._acquired.add((action, block))
            self._init.append(Task(action, "body", action, block))
            self._deinit.insert(0, Task(RELEASES[action], "body", RELEASES[action], block))

    def buffer(
        self, name: str, tensor: TensorType, memory: Memory, block: int, offset: int = 0
    ) -> int:
        if memory == Memory.CONST:
            self.acquire(Action.MAP_WEIGHTS, block)
        self._drafts.append(_Draft(name, tensor, memory, block, offset))
        return len(self._drafts) - 1

    def temporary(self, name: str, tensor: TensorType, may_overwrite: Sequence[int]) -> int:
        """A kernel's result. It takes over one of `may_overwrite` if that is not needed later."""
        if self._frame is self._init:
            self.acquire(Action.ALLOCATE_FIXED)
            return self.buffer(name, tensor, Memory.FIXED, 0)
        number = self.buffer(name, tensor, Memory.REFRESHABLE, 0)
        self._drafts[number].may_overwrite = may_overwrite
        return number

    def memory_of(self, buffer: int) -> Memory:
        return self._drafts[buffer].memory

    def call(self, label: str, call: KernelCall) -> None:
        self.acquire(Action.LINK_CODE)
        self._frame.append(Task(Action.KERNEL, "body", label, call=call))

    def finish(self, outputs: Sequence[Output]) -> Plan:
        self._main = self._staged(self._main)
        for draft in self._drafts:
            if draft.memory == Memory.FIXED:
                draft.first, draft.last = 0, len(self._main) - 1
        offsets: dict[int, Slot] = {}
        fixed, refreshable = (
            self._place(kind, offsets) for kind in (Memory.FIXED, Memory.REFRESHABLE)
        )
        buffers = tuple(
            Buffer(
                draft.name,
                draft.type.dtype.name,
                self._table.add_all(draft.type.shape),
                self._table.add(draft.type.bytes),
                draft.memory,
                draft.block,
                offsets[number] if number in offsets else self._table.add(draft.offset),
                draft.first,
                draft.last,
            )
            for number, draft in enumerate(self._drafts)
        )
        tasks = (tuple(self._init), tuple(self._main), tuple(self._deinit))
        return Plan(
            tuple(self._table.formulas), buffers, tuple(outputs), *tasks, fixed, refreshable
        )

    def _staged(self, kernels: Sequence[Task]) -> list[Task]:
        """Main, with each kernel on its stream. It settles how long each buffer lives."""
        main = [Task(Action.BORROW_SCRATCH, "first", Action.BORROW_SCRATCH)]
        copies = self._copies and kernels
        if copies:
            main.append(self._copy(Action.COPY_IN, "first", Memory.INPUT))
        uses = [task.call.buffers for task in kernels if task.call]
        first, tails = len(main), {}
        for task, buffers, turn in zip(kernels, uses, take_turns(uses, self._streams), strict=True):
            now = tails[turn.stream] = len(main)
            busy = {buffer for earlier in turn.beside for buffer in uses[earlier]}
            for draft in (self._drafts[number] for number in (*buffers, *busy)):
                draft.first, draft.last = now if draft.first < 0 else draft.first, now
            result = self._drafts[buffers[0]]
            result.may_overwrite = [other for other in result.may_overwrite if other not in busy]
            after = tuple(first + earlier for earlier in turn.after)
            main.append(replace(task, stream=turn.stream, after=after))
        if branches := tuple(tail for stream, tail in tails.items() if stream):
            main.append(Task(Action.JOIN, "last", Action.JOIN, after=branches))
        if copies:
            main.append(self._copy(Action.COPY_OUT, "last", Memory.OUTPUT))
        return [*main, Task(Action.RETURN_SCRATCH, "last", Action.RETURN_SCRATCH)]

    def _copy(self, action: Action, stage: Stage, memory: Memory) -> Task:
        names = ", ".join(draft.name for draft in self._drafts if draft.memory == memory)
        return Task(action, stage, f"{action}: {names}".removesuffix(": "))

    def _place(self, memory: Memory, offsets: dict[int, Slot]) -> Slot:
        """Add the offsets of the buffers in one kind of memory. Returns its size."""
        blocks: list[Block] = []
        block_of: dict[int, int] = {}
        for number, draft in enumerate(self._drafts):
            if draft.memory != memory:
                continue
            size, first = draft.type.bytes, draft.first
            dying = (
                n for n in draft.may_overwrite if n in block_of and self._drafts[n].last == first
            )
            reused = next((block_of[n] for n in dying if self._drafts[n].type.bytes == size), None)
            hint = self._sizes.hint(aligned(size))
            if reused is None:
                block_of[number] = len(blocks)
                blocks.append(Block(size, max(hint, 1), first, draft.last))
            else:
                block_of[number] = reused
                blocks[reused] = Block(size, max(hint, 1), blocks[reused].first, draft.last)
        starts, total = plan_offsets(blocks, self._table)
        offsets.update((number, starts[block]) for number, block in block_of.items())
        return total
