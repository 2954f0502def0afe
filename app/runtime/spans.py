"""A run of bytes in a device's memory. On the CPU it is a NumPy array."""

from typing import Protocol, Self

import numpy as np

from app.compiler.dtypes import Array


class DeviceBytes(Protocol):
    """Bytes that the processor cannot address. A slice keeps the whole alive."""

    @property
    def address(self) -> int: ...

    def __len__(self) -> int: ...

    def __getitem__(self, part: slice) -> Self: ...

    def read(self) -> Array: ...

    def write(self, content: Array) -> None: ...


type Bytes = Array | DeviceBytes


def address_of(span: Bytes) -> int:
    return span.ctypes.data if isinstance(span, np.ndarray) else span.address


def read_bytes(span: Bytes) -> Array:
    """The content: a view of host memory, and a copy of any other."""
    return span if isinstance(span, np.ndarray) else span.read()


def write_bytes(span: Bytes, content: Array) -> None:
    """`content` has one byte for each of the span's."""
    if isinstance(span, np.ndarray):
        span[:] = content
    else:
        span.write(content)
