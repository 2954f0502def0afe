"""A program in one device's executor, with the code that it turns out to need there."""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import msgspec

from app.errors import LimitError
from app.runtime.jit import VariantRequest
from app.services.tasks import Background
from app.workers import messages
from app.workers.cluster import Device
from app.workers.compilers import Lane
from app.workers.executors import CRASH_CODE
from app.workers.messages import Answer, Call, CallFailed, Missed, Open, Ran

_MISSES_OF_ONE_VARIANT = 10


class Instance:
    """Once retired it finishes its calls, and then frees its program."""

    def __init__(self, device: Device, opened: Open, background: Background) -> None:
        self.device = device
        self.executor = device.executor
        self.program = opened.program
        self.crashes = 0
        self._opened = opened
        self._background = background
        self._calls = 0
        self._on_closed: Callable[[], None] | None = None
        self._compiling: dict[str | None, asyncio.Task[None]] = {}
        self._one_miss = asyncio.Lock()
        self._warming: asyncio.Task[Any] | None = None
        self._warmed_in = -1
        self.executor.open(opened, self._on_hot)

    @property
    def loaded(self) -> bool:
        return self.program in self.executor.loaded

    def limit(self, runs: int | None) -> None:
        """Set the most runs in flight."""
        if runs != self._opened.instances:
            self._opened = msgspec.structs.replace(self._opened, instances=runs)
            self.executor.limit(self._opened)

    def warm(self, *, again: bool) -> None:
        """Load it in the background: once for each executor, or `again` if it was evicted."""
        last, process = self._warming, self.executor.restarts
        worked = last is not None and last.done() and not (last.cancelled() or last.exception())
        if self._warmed_in != process or (again and worked):
            self._warmed_in = process
            self._warming = self._background.start(self.call(messages.Load))

    async def unload(self) -> None:
        if self._warming:
            await asyncio.wait([self._warming])
        self._warmed_in = -1
        if self.device.healthy:
            await self.call(messages.Unload)

    async def call(self, kind: type[Call], *arguments: Any) -> Ran | Answer:
        """Make a call, compiling whatever it misses."""
        executor, misses = self.executor, None
        self._calls += 1
        try:
            while True:
                call = kind(executor.next_id(), self.program, *arguments)
                try:
                    reply = await executor.call(call)
                except asyncio.CancelledError:
                    executor.cancel(call.id)
                    raise
                if isinstance(reply, CallFailed):
                    self.crashes += reply.fault.code == CRASH_CODE
                    raise reply.fault.error()
                if not isinstance(reply, Missed):
                    assert not isinstance(reply, messages.Relayed)
                    return reply
                misses = _counted(misses or Counter(), reply.request)
                await asyncio.shield(self._supply(reply.request, Lane.MISS))
        finally:
            self._calls -= 1
            if self._on_closed:
                self._close_if_idle()

    def retire(self, on_closed: Callable[[], None]) -> None:
        self._on_closed = on_closed
        if self._warming:
            self._warming.cancel()
        self._close_if_idle()

    def _close_if_idle(self) -> None:
        if self._on_closed and not self._calls:
            for task in self._compiling.values():
                task.cancel()
            self.executor.close(self.program)
            self._on_closed()

    def _on_hot(self, request: VariantRequest) -> None:
        if not self._on_closed:
            self._supply(request, Lane.HOT)

    def _supply(self, request: VariantRequest | None, lane: Lane) -> asyncio.Task[None]:
        """Compile and adopt. Misses take turns, since one's variant often answers the next."""
        key, device = request.key if request else None, self.device

        async def supply() -> None:
            task = messages.Compile(self._opened.source, request, device.hardware.target)
            try:
                async with self._one_miss if lane is Lane.MISS else nullcontext():
                    await device.node.compile(task, lane)
                await self.call(messages.Adopt, request)
            finally:
                del self._compiling[key]

        if key not in self._compiling:
            self._compiling[key] = self._background.start(supply())
        return self._compiling[key]


def _counted(misses: Counter[str | None], request: VariantRequest | None) -> Counter[str | None]:
    key = request.key if request else None
    misses[key] += 1
    if misses[key] > _MISSES_OF_ONE_VARIANT:
        raise LimitError(
            "The executor does not find the code that was just compiled. If Graphkiln's own files "
            "changed since the server started, restart it. Otherwise raise GRAPHKILN_CACHE_BYTES "
            "or the option max_variants.",
            "code_not_found",
        )
    return misses
