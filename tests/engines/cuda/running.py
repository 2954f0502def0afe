"""Runs models on the GPU, or in Triton's interpreter, and watches what the kernels touch."""

import contextlib
import functools
import os
import threading
from unittest import mock

import numpy as np

from app.runtime.cuda.discovery import find_gpus
from tests.oracle import assert_close, compiled


@functools.cache
def has_gpu():
    return "TRITON_INTERPRET" not in os.environ and bool(find_gpus()[0])


@contextlib.contextmanager
def gpu_or_interpreter():
    """Triton reads the setting when it is first imported, so one process cannot have both."""
    if has_gpu():
        yield
        return
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"), _within_operands():
        yield


def target(processors=1):
    """Tiles are as large as they may be with one processor, and as small with many."""
    return find_gpus()[0][0].target._replace(processors=processors)


def on_gpu(model, options=None, processors=1):
    return compiled(model, options, target=target(processors))


def assert_rows_close(actual, expected, tolerance):
    """For outputs that end in a dense layer: each element sums terms of the size of its row."""
    magnitudes = {name: np.abs(y).max(-1, keepdims=True) for name, y in expected.items()}
    assert_close(actual, expected, tolerance, magnitude=magnitudes)


@contextlib.contextmanager
def _within_operands():
    """An interpreted kernel fails if it reads outside of its operands, or writes to an input."""
    from app.engines.cuda.interpreter import interpreter
    from app.runtime.cuda.interpreted import InterpretedGpu

    builder, launch, running = interpreter.interpreter_builder, InterpretedGpu.launch, {}

    def launch_watched(gpu, kernel):
        running[threading.get_ident()] = kernel
        launch(gpu, kernel)
        del running[threading.get_ident()]

    def watched(name, mask_at, writes):
        original = getattr(builder, name)

        def access(*arguments):
            if (kernel := running.get(threading.get_ident())) is None:
                return original(*arguments)
            pointers = arguments[name == "create_atomic_rmw"]
            spans = [kernel.pointers[0], kernel.pointers[-1]] if writes else kernel.pointers
            left = pointers.data[np.broadcast_to(arguments[mask_at].data, pointers.data.shape)]
            for span in spans:
                left = left[(left < span.address) | (left >= span.address + len(span))]
            is_libraries = kernel.candidate.library and not writes
            assert is_libraries or not left.size, f"a stray access in\n{kernel.candidate.source}"
            return original(*arguments)

        return mock.patch.object(builder, name, access)

    with (
        mock.patch.object(InterpretedGpu, "launch", launch_watched),
        watched("create_masked_load", 1, writes=False),
        watched("create_masked_store", 2, writes=True),
        watched("create_atomic_rmw", 3, writes=True),
    ):
        yield


def spoil_scratch(device):
    """From now on, new memory of the device is full of NaN."""
    allocate = device.gpu.allocate

    def spoiled(size):
        memory = allocate(size)
        memory.write(np.full(size, 0xFF, np.uint8))
        return memory

    device.release_scratch()
    device.gpu.allocate = spoiled
