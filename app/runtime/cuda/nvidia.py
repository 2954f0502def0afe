"""A real GPU: torch keeps its memory, events and graphs, and the driver launches and copies.

This and `engines/cuda/driver.py` are the only modules that cannot run without one.
"""

import contextlib
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch

from app.compiler.dtypes import Array
from app.engines.cuda import driver
from app.engines.cuda.driver import cuda
from app.engines.cuda.engine import STREAMS
from app.engines.cuda.images import ENTRY, Candidate
from app.errors import LimitError, RunError
from app.runtime.cuda.gpu import Copy, Gpu, KernelRun, Queue, Replay, Step
from app.runtime.cuda.libraries import arguments_of, one_call_at_a_time
from app.runtime.device import DeviceLostError

_MOST_PARAMETERS = 512
"""Of 8 bytes: all that a launch may have."""
_REPEATS, _TRIALS = 8, 4

_capturing = threading.Lock()
"""Loading or unloading code and freeing memory wait for all streams, which would end a capture."""
_chores: deque[Callable[[], object]] = deque()
_spare_streams: defaultdict[int, list[list[int]]] = defaultdict(list)
"""By context. torch's own 32 streams go round, and a capture must have its streams alone."""


def _between_captures(chore: Callable[[], object] | None = None) -> None:
    """It never waits, so a finalizer may call it."""
    _chores.extend([chore] if chore else [])
    if _capturing.acquire(blocking=False):
        try:
            while _chores:
                with contextlib.suppress(RuntimeError):  # the next run will meet a lost device
                    _chores.popleft()()
        finally:
            _capturing.release()


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    with _capturing:
        yield
    _between_captures()


class _Function:
    def __init__(self, handle: int) -> None:
        self.handle = handle


class NvidiaGpu(Gpu):
    def __init__(self, number: int) -> None:
        self.device = torch.device("cuda", number)
        self.context = driver.primary_context(number)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        try:
            cuda().cuCtxSetCurrent(self.context)
            yield
        except RuntimeError as error:
            raise self.explain(error) from error

    def explain(self, error: RuntimeError) -> Exception:
        try:
            cuda().cuStreamSynchronize(None)  # after a crash, every call fails
        except driver.CudaError as lasting:
            return DeviceLostError(f"{self.device} can run nothing more: {lasting}")
        code = error.code if isinstance(error, driver.CudaError) else None
        if isinstance(error, torch.OutOfMemoryError) or code == driver.OUT_OF_MEMORY:
            advice = "Send smaller inputs, or unload a graph."
            return LimitError(f"{self.device} is out of memory. {advice}", "out_of_memory")
        return RunError(f"{self.device} failed: {error}")

    def _zeros(self, size: int) -> torch.Tensor:
        with self.in_use():
            tensor = torch.zeros(size, dtype=torch.uint8, device=self.device)
            torch.cuda.current_stream(self.device).synchronize()
            return tensor

    def pinned(self, size: int) -> Array:
        with self.in_use():
            return torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy()

    def copy(self, copy: Copy) -> None:
        with self.in_use():
            _start_copy(copy, None)
            cuda().cuStreamSynchronize(None)

    def load(self, candidate: Candidate) -> _Function:
        binary = candidate.binary
        assert binary
        with self.in_use(), _alone():
            module, handle = driver.load_function(binary.cubin, ENTRY, binary.shared_bytes)
        function = _Function(handle)
        weakref.finalize(function, _between_captures, partial(self._unload, module)).atexit = False
        return function

    def _unload(self, module: int) -> None:
        cuda().cuCtxSetCurrent(self.context)
        cuda().cuModuleUnload(module)

    def queue(self) -> Queue:
        with self.in_use():
            return _Streams(self)

    def return_memory(self) -> None:
        _between_captures(torch.cuda.empty_cache)


def _drop_workspaces() -> None:
    """Around a capture, so that the graph gets a cuBLAS workspace in memory of its own.

    Otherwise all graphs of a stream share one, which torch frees when the first of them goes.
    """
    with one_call_at_a_time:
        torch._C._cuda_clearCublasWorkspaces()


def _start_copy(copy: Copy, stream: int | None) -> None:
    if copy.bytes and copy.to_device:
        cuda().cuMemcpyHtoDAsync_v2(copy.device, copy.host, copy.bytes, stream)
    elif copy.bytes:
        cuda().cuMemcpyDtoHAsync_v2(copy.host, copy.device, copy.bytes, stream)


class _Streams(Queue):
    def __init__(self, gpu: NvidiaGpu) -> None:
        self._gpu = gpu
        try:
            self._handles = _spare_streams[gpu.context].pop()
        except IndexError:
            self._handles = [driver.new_stream() for _ in range(STREAMS)]
        weakref.finalize(self, _spare_streams[gpu.context].append, self._handles)
        wrap = partial(torch.cuda.ExternalStream, device=gpu.device)
        self._streams = list(map(wrap, self._handles))
        # The driver takes a launch's arguments by their addresses, and copies them at once.
        self._values = np.zeros(_MOST_PARAMETERS, np.int64)
        self._places = self._values.ctypes.data + 8 * np.arange(_MOST_PARAMETERS, dtype=np.int64)
        self._table = self._places.ctypes.data

    def play(self, steps: Sequence[Step]) -> None:
        with self._gpu.in_use():
            try:
                self._enqueue(steps)
            finally:
                for handle in self._handles:
                    cuda().cuStreamSynchronize(handle)

    def _enqueue(self, steps: Sequence[Step]) -> None:
        awaited = {number for step in steps for number in step.after}
        events: dict[int, torch.cuda.Event] = {}
        for number, step in enumerate(steps):
            stream, work = self._streams[step.stream], step.work
            for earlier in step.after:
                stream.wait_event(events[earlier])
            if isinstance(work, Copy):
                _start_copy(work, self._handles[step.stream])
            elif work:
                with (
                    torch.cuda.stream(stream)
                    if work.candidate.library
                    else contextlib.nullcontext()
                ):
                    self._launch(work, self._handles[step.stream])
            if number in awaited:
                events[number] = stream.record_event()

    def _launch(self, kernel: KernelRun, stream: int) -> None:
        binary = kernel.candidate.binary
        assert binary
        arguments, _product = arguments_of(kernel)
        self._values[: binary.parameters] = arguments + [0] * (binary.parameters - len(arguments))
        grid, block = (kernel.programs, 1, 1), (binary.threads, 1, 1)
        cuda().cuLaunchKernel(
            kernel.function.handle, *grid, *block, binary.shared_bytes, stream, self._table, None
        )

    def capture(self, steps: Sequence[Step]) -> Replay:
        graph = torch.cuda.CUDAGraph()
        with self._gpu.in_use(), _alone(), torch.cuda.stream(self._streams[0]):
            _drop_workspaces()
            graph.capture_begin(capture_error_mode="relaxed")  # other threads go on running
            try:
                self._enqueue(steps)
            finally:
                graph.capture_end()
                _drop_workspaces()
        return partial(self._replay, graph.raw_cuda_graph_exec(), graph)

    def _replay(self, handle: int, _owner: torch.cuda.CUDAGraph) -> None:
        library, stream = cuda(), self._handles[0]
        try:
            library.cuCtxSetCurrent(self._gpu.context)
            library.cuGraphLaunch(handle, stream)
            library.cuStreamSynchronize(stream)
        except driver.CudaError as error:
            raise self._gpu.explain(error) from error

    def time(self, kernel: KernelRun) -> float:
        self.play([Step(kernel)])
        replay, times = self.capture([Step(kernel)] * _REPEATS), []
        for _ in range(_TRIALS):
            started = time.perf_counter()
            replay()
            times.append(time.perf_counter() - started)
        return min(times) / _REPEATS
