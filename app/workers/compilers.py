"""A node's pool of compile workers, each task held to limits on time and memory."""

import asyncio
import time
from collections.abc import Callable
from enum import Enum, auto

from app.compiler.source import ModelFiles
from app.errors import LimitError
from app.runtime.hardware import Inventory
from app.workers import messages
from app.workers.errors import DeviceDownError, WorkerError
from app.workers.messages import CompileLimits, FromCompiler, Inspected, ToCompiler
from app.workers.process import StartWorker

ProgressHandler = Callable[[float, str], None]

_WATCH_SECONDS = 0.1
_SPARE_SECONDS = 30
_REUSE_BELOW_BYTES = 512 << 20
_UNLIMITED = CompileLimits(1, 3600, 1 << 60)


class Lane(Enum):
    """Each lane has its own places, so a long compile holds up no upload and no waiting run."""

    UPLOAD = auto()
    GRAPH = auto()
    MISS = auto()
    HOT = auto()
    VERIFY = auto()


class _Worker:
    def __init__(self, start: StartWorker) -> None:
        self.process = start("app.workers.compiler_main", FromCompiler, self._receive)
        self._on_progress: ProgressHandler | None = None
        self._outcome: asyncio.Future[FromCompiler] = asyncio.Future()
        self.idle_since = time.monotonic()

    @property
    def memory(self) -> int:
        return self.process.resident_bytes(mapped_files=False)

    async def perform(
        self, task: ToCompiler, limits: CompileLimits, on_progress: ProgressHandler | None
    ) -> FromCompiler:
        self._on_progress, self._outcome = on_progress, asyncio.Future()
        self.process.send(task)
        deadline = time.monotonic() + limits.seconds
        while not self._outcome.done():
            self._check(limits, deadline)
            await asyncio.wait(
                (self._outcome, self.process.ended),
                timeout=_WATCH_SECONDS,
                return_when=asyncio.FIRST_COMPLETED,
            )
        return self._outcome.result()

    def _check(self, limits: CompileLimits, deadline: float) -> None:
        if self.process.ended.done():
            ending = self.process.ended.result()
            if self.process.lost:
                raise DeviceDownError(f"The compile worker ended: {ending}.")
            raise WorkerError(f"The compile worker died ({ending}).", "compiler_crashed")
        if time.monotonic() > deadline:
            raise LimitError(
                f"The compile took over {limits.seconds:g} s (GRAPHKILN_MAX_COMPILE_SECONDS).",
                "compile_timeout",
            )
        if self.memory > limits.bytes:
            raise LimitError(
                f"The compile took over {limits.bytes:,} bytes (GRAPHKILN_MAX_COMPILE_BYTES).",
                "compile_memory",
            )

    def _receive(self, received: list[FromCompiler]) -> None:
        for message in received:
            if not isinstance(message, messages.Progress):
                self._outcome.set_result(message)
            elif self._on_progress:
                self._on_progress(message.fraction, message.stage)


class Compilers:
    """Starts workers as they are needed, and keeps one warm."""

    def __init__(self, start: StartWorker, limits: CompileLimits) -> None:
        self._start_worker = start
        self.limits = limits
        self._lanes = {
            lane: asyncio.Semaphore(1 if lane is Lane.HOT else limits.workers) for lane in Lane
        }
        self._workers: set[_Worker] = set()
        self._idle: list[_Worker] = []
        self._closed = False

    async def inspect(self, files: ModelFiles) -> Inspected:
        outcome = await self.perform(messages.Inspect(files), Lane.UPLOAD, None)
        assert isinstance(outcome, Inspected)
        return outcome

    async def find_hardware(self) -> Inventory:
        outcome = await self.perform(messages.FindHardware(), Lane.UPLOAD, None, _UNLIMITED)
        assert isinstance(outcome, messages.Found)
        return outcome.inventory

    async def close(self) -> None:
        self._closed = True
        for worker in self._workers:
            worker.process.kill()
        await asyncio.gather(*(worker.process.ended for worker in self._workers))

    async def perform(
        self,
        task: ToCompiler,
        lane: Lane,
        on_progress: ProgressHandler | None,
        limits: CompileLimits | None = None,
    ) -> FromCompiler:
        async with self._lanes[lane]:
            self._idle = [worker for worker in self._idle if worker.process.alive]
            worker = self._idle.pop() if self._idle else self._start()
            try:
                if on_progress:
                    on_progress(0, "starting")
                outcome = await worker.perform(task, limits or self.limits, on_progress)
            except BaseException:
                worker.process.kill()
                raise
            finally:
                self._release(worker)
        if isinstance(outcome, messages.TaskFailed):
            raise outcome.fault.error()
        return outcome

    def _start(self) -> _Worker:
        worker = _Worker(self._start_worker)
        self._workers.add(worker)
        worker.process.ended.add_done_callback(lambda _: self._workers.discard(worker))
        return worker

    def _release(self, worker: _Worker) -> None:
        if worker.memory > _REUSE_BELOW_BYTES:
            worker.process.kill()
        if worker.process.alive:
            worker.idle_since = time.monotonic()
            self._idle.append(worker)
            asyncio.get_running_loop().call_later(_SPARE_SECONDS + 1, self._retire_spares)
        elif not (self._idle or self._closed or worker.process.lost):
            self._idle.append(self._start())

    def _retire_spares(self) -> None:
        while len(self._idle) > 1 and time.monotonic() > self._idle[0].idle_since + _SPARE_SECONDS:
            self._idle.pop(0).process.kill()
