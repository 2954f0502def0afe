"""Blocks of shared memory, which pass from process to process as open files.

The kernel counts a block's holders. It is lent as a new open file with a lock on it, and that lock
lasts while any process or socket has the file. So a block that can be locked is free to be written
again, however its holders ended.
"""

import mmap
import os
import resource
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from app import system

_ALIGNMENT = 64
_POOL_BYTES = 64 << 20
_POOL_BLOCKS = 32


class Block(mmap.mmap):
    """One that was received. A process that only passes it on touches none of its pages."""

    descriptor: int


_held: weakref.WeakValueDictionary[int, Block] = weakref.WeakValueDictionary()


def map_blocks(descriptors: Sequence[int]) -> list[memoryview]:
    """Take ownership of `descriptors`: each closes with its last view, or now if one fails."""
    views: list[memoryview] = []
    try:
        for descriptor in descriptors:
            block = Block(descriptor, 0, mmap.MAP_SHARED, mmap.PROT_READ)
            block.descriptor = descriptor
            weakref.finalize(block, os.close, descriptor).atexit = False
            _held[id(block)] = block
            views.append(memoryview(block))
    except OSError:
        for descriptor in descriptors[len(views) :]:
            os.close(descriptor)
        views.clear()
        raise
    return views


def is_crowded() -> bool:
    """Whether this process should take no more: a block costs two descriptors and a mapping."""
    return len(_held) > min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8, 8192)


def locate(data: memoryview) -> tuple[Block, int] | None:
    """The block that these bytes lie in, and their offset."""
    owner: object = data
    while isinstance(owner, memoryview | np.ndarray):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    if not isinstance(owner, Block):
        return None
    return owner, _address(data) - _address(memoryview(owner))


def _address(data: memoryview) -> int:
    return np.frombuffer(data, np.uint8).ctypes.data


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class Pool:
    """A sender's recent blocks. Fresh pages cost several times as much as the copy into them."""

    def __init__(self) -> None:
        self._sizes: dict[int, int] = {}
        """By descriptor, least recently used first."""
        self._lock = threading.Lock()

    def close(self) -> None:
        """What has been lent stays valid."""
        with self._lock:
            for own in list(self._sizes):
                self._drop(own)

    def lend(self, parts: Sequence[memoryview]) -> int:
        """The descriptor of a block with these parts, each aligned. The caller closes it."""
        with self._lock:
            lent = self._take(sum(aligned(len(part)) for part in parts))
        try:
            offset = 0
            for part in parts:
                done = 0
                while done < len(part):
                    done += os.pwrite(lent, part[done:], offset + done)
                offset += aligned(done)
        except BaseException:
            os.close(lent)
            raise
        return lent

    def _take(self, size: int) -> int:
        sizes = self._sizes
        for own, room in sizes.items():
            if size <= room <= 2 * size and (lent := _lock(own)) is not None:
                sizes[own] = sizes.pop(own)
                return lent
        room = size + size // 2  # Pages that are never written take no memory.
        own = system.anonymous_file(room)
        sizes[own] = room
        try:
            lent = _lock(own)
        finally:
            if room > _POOL_BYTES:
                self._drop(own)
            while len(sizes) > _POOL_BLOCKS or sum(sizes.values()) > _POOL_BYTES:
                self._drop(next(iter(sizes)))
        assert lent is not None
        return lent

    def _drop(self, own: int) -> None:
        del self._sizes[own]
        os.close(own)


def _lock(own: int) -> int | None:
    return system.try_lock(Path(system.descriptor_path(own)))
