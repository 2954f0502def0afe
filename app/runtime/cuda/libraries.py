"""Calls cuBLAS and cuDNN through torch, on the current stream."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch

from app.engines.cuda.images import LibraryCall, LibraryOperand
from app.runtime.cuda.gpu import GpuBytes, KernelRun

one_call_at_a_time = threading.Lock()
"""torch has one float32 precision for all threads, and for convolutions it defaults to TF32."""


def arguments_of(kernel: KernelRun) -> tuple[list[int], torch.Tensor | None]:
    """Makes the kernel's library call, if it has one. Keep the result until the launch."""
    arguments = [*(pointer.address for pointer in kernel.pointers), *kernel.sizes]
    if (call := kernel.candidate.library) is None:
        return arguments, None
    left, right = (
        _view(kernel.pointers[x.operand], x, bool(call.window)) for x in (call.left, call.right)
    )
    result = _product(call, left.to(right.dtype), right).contiguous()
    arguments[call.left.operand] = result.data_ptr()
    return arguments, result


def _view(memory: GpuBytes, operand: LibraryOperand, is_image: bool) -> torch.Tensor:
    elements = memory.tensor().view(getattr(torch, operand.dtype))[operand.offset :]
    strides = list(operand.strides)
    # torch tells channels-last from the strides of all axes, also of those with one element.
    order = (1, *range(len(strides) - 1, 1, -1), 0) if is_image else range(len(strides))[::-1]
    dense = 1
    for axis in order:
        strides[axis] = dense if operand.shape[axis] == 1 else strides[axis]
        dense = strides[axis] * operand.shape[axis]
    return elements.as_strided(operand.shape, strides)


def _product(call: LibraryCall, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    window = call.window
    with float32_precision("conv" if window else "matmul", call.tf32):
        if window is None:
            return torch.matmul(left, right)
        geometry = window.strides, window.padding, window.dilations
        unused = (0,) * len(window.strides)
        images = torch.convolution(left, right, None, *geometry, False, unused, window.groups)
        return images.movedim(1, -1)


@contextmanager
def float32_precision(operation: Literal["conv", "matmul"], tf32: bool) -> Iterator[None]:
    setting = getattr(
        torch.backends.cudnn if operation == "conv" else torch.backends.cuda, operation
    )
    with one_call_at_a_time:
        before, setting.fp32_precision = setting.fp32_precision, "tf32" if tf32 else "ieee"
        try:
            yield
        finally:
            setting.fp32_precision = before
