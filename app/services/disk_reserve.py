"""Disk space that is kept for the database, which must write in order to delete."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from app.system import PRIVATE_FILE_MODE

_STEP_BYTES = 128 << 10
_MIN_BYTES = 512 << 10
_MAX_BYTES = 256 << 20


class DiskReserve:
    """A preallocated file without content. Not thread-safe."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._size = path.stat().st_size if path.exists() else 0

    def fit(self, database_bytes: int) -> None:
        """Grow to what a deletion can need: every page once in the WAL and once in a checkpoint."""
        step_count = (_MIN_BYTES + 2 * database_bytes) // _STEP_BYTES
        self._grow(min(step_count * _STEP_BYTES, _MAX_BYTES))

    @contextmanager
    def release(self) -> Iterator[None]:
        """Free the space for the block, and then take back as much of it as is left."""
        previous_size, self._size = self._size, 0
        with suppress(FileNotFoundError):
            os.truncate(self._path, 0)
        try:
            yield
        finally:
            self._grow(previous_size)

    def _grow(self, size: int) -> None:
        """Allocate up to `size`, or as much as the disk has free."""
        if self._size >= size:
            return
        with suppress(OSError):
            descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, PRIVATE_FILE_MODE)
            try:
                step = size - self._size
                while step:
                    try:
                        os.posix_fallocate(descriptor, self._size, step)
                        self._size += step
                    except OSError:
                        step //= 2
                    step = min(step, size - self._size)
            finally:
                os.close(descriptor)
