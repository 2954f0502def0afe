"""Imitates NVIDIA's driver and torch's streams, for the code that calls them.

Work is done only when a stream is waited for, in a random order that the events allow. So a missing
event, or memory that is reused too early, gives a wrong answer. It shows nothing about a real GPU.
"""

import contextlib
import ctypes
import itertools
import random
from collections import defaultdict, deque
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import msgspec
import torch

from app.engines.cuda import driver
from app.engines.cuda.images import Binary, Candidate
from app.engines.cuda.interpreter import Interpreted

ILLEGAL_ADDRESS = 700
_streams = itertools.count(1)


class Simulator:
    def __init__(self):
        self.random, self.numbers = random.Random(0), itertools.count(1)
        self.pending, self.modules, self.graphs = defaultdict(deque), {}, {}
        self.captured, self.crashed, self.full = None, False, False
        self.replays = 0

    # Streams: each holds callables, and lists that stand for events and are true once recorded.

    def put(self, stream, item):
        (self.pending if self.captured is None else self.captured)[stream].append(item)

    def drain(self, queues, until):
        while queues[until]:
            ready = [q for q in queues.values() if q and (callable(q[0]) or q[0])]
            item = self.random.choice(ready).popleft()
            if callable(item):
                item()

    def stream(self, handle, device):
        def record_event():
            event = []
            self.put(handle, partial(event.append, True))
            if self.captured is not None:
                self.events.append(event)
            return event

        wait_event = partial(self.put, handle)
        return SimpleNamespace(cuda_stream=handle, record_event=record_event, wait_event=wait_event)

    def graph(self):
        handle = next(self.numbers)

        def capture_begin(capture_error_mode):
            self.captured, self.events = defaultdict(deque), []

        def capture_end():
            self.graphs[handle], self.captured = (self.captured, self.events), None

        return SimpleNamespace(
            capture_begin=capture_begin, capture_end=capture_end, raw_cuda_graph_exec=lambda: handle
        )

    # The driver

    def calls(self):
        def write(value):
            return lambda result, *_: result.__setitem__(0, value)

        def load(result, cubin):
            result[0] = handle = next(self.numbers)
            candidate = msgspec.json.decode(cubin, type=Candidate)
            self.modules[handle] = candidate, Interpreted(candidate)

        def launch(handle, programs, *rest):
            *_, stream, table, _ = rest
            candidate, function = self.modules[handle]
            count = len(candidate.pointers) + candidate.sizes
            places = (ctypes.POINTER(ctypes.c_int64) * (count + 2)).from_address(table)
            *arguments, scratch, profile = (place[0] for place in places)
            assert scratch == profile == 0
            if candidate.library:  # torch has multiplied already, and will drop the result
                return function(programs, arguments)
            return self.put(stream, partial(function, programs, arguments))

        def replay(handle, stream):
            captured, events = self.graphs[handle]
            queues = defaultdict(deque, {key: deque(items) for key, items in captured.items()})
            for event in events:
                event.clear()
            self.replays += 1
            self.put(stream, partial(self.drain, queues, stream))

        def copy(to, source, size, stream):
            self.put(stream, partial(ctypes.memmove, to, source, size))

        facts = dict(zip(driver.Attribute, (2, 9, 0, 227 << 10), strict=False))
        return {
            "cuDeviceGetCount": write(1),
            "cuDeviceGet": write(0),
            "cuDeviceGetAttribute": lambda result, fact, _: result.__setitem__(0, facts[fact]),
            "cuDeviceTotalMem_v2": write(1 << 30),
            "cuDevicePrimaryCtxRetain": write(1),
            "cuStreamCreate": lambda result, _: result.__setitem__(0, next(_streams)),
            "cuModuleLoadData": load,
            "cuModuleUnload": self.modules.pop,
            "cuModuleGetFunction": lambda result, module, _: result.__setitem__(0, module),
            "cuLaunchKernel": launch,
            "cuMemcpyHtoDAsync_v2": copy,
            "cuMemcpyDtoHAsync_v2": copy,
            "cuGraphLaunch": replay,
            "cuStreamSynchronize": partial(self.drain, self.pending),
        }

    def library(self):
        """Its functions are C functions, so arguments are converted as they would be."""
        calls, functions = self.calls(), {}

        def answer(name, *arguments):
            if self.crashed and name != "cuGetErrorString":
                return ILLEGAL_ADDRESS
            calls.get(name, lambda *_: None)(*arguments)
            return 0

        for name, parameters in driver.SIGNATURES.items():
            functions[name] = ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(partial(answer, name))
            functions[name].__name__ = name
        return SimpleNamespace(**functions)

    def tensor(self, make, size, dtype, **_):
        if self.full:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return make(size, dtype=dtype)


def _as_binaries(images, _target):
    def binary(candidate):
        count = len(candidate.pointers) + candidate.sizes + 2
        return replace(candidate, binary=Binary(msgspec.json.encode(candidate), 0, 128, count))

    return [replace(image, candidates=tuple(map(binary, image.candidates))) for image in images]


@contextlib.contextmanager
def simulated():
    """Inside the interpreter's setting, which discovery no longer sees."""
    simulator = Simulator()
    streams = SimpleNamespace(
        ExternalStream=simulator.stream,
        CUDAGraph=simulator.graph,
        stream=lambda _: contextlib.nullcontext(),
        current_stream=lambda _: SimpleNamespace(synchronize=lambda: None),
        empty_cache=lambda: None,
    )
    imitation = SimpleNamespace(
        **{name: getattr(torch, name) for name in ("device", "uint8", "OutOfMemoryError")},
        **{name: partial(simulator.tensor, getattr(torch, name)) for name in ("zeros", "empty")},
        cuda=streams,
        _C=SimpleNamespace(_cuda_clearCublasWorkspaces=lambda: None),
    )
    with (
        mock.patch.object(driver.ctypes, "CDLL", lambda _: simulator.library()),
        contextlib.ExitStack() as stack,
    ):
        driver.cuda.cache_clear()
        stack.callback(driver.cuda.cache_clear)
        driver.cuda()
        for name, stand_in in {
            "app.runtime.cuda.nvidia.torch": imitation,
            "app.runtime.cuda.discovery.os": SimpleNamespace(environ={}),
            "app.runtime.cuda.discovery._unfit_torch": lambda: None,
            "app.engines.cuda.backend.with_binaries": _as_binaries,
        }.items():
            stack.enter_context(mock.patch(name, stand_in))
        yield simulator
