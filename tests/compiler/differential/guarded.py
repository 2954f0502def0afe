"""Makes a device hostile to stray accesses: guard pages around all memory, and NaN in scratch."""

import ctypes
import itertools
import mmap

import numpy as np

from app.engines.cpu.scheduler import WORKSPACE_HEADER

_libc = ctypes.CDLL(None, use_errno=True)
_GUARD = 16 * mmap.PAGESIZE


def _between_guards(region, at_end):
    """A copy that touches an unreadable page at one end. It is read-only if the original is."""
    room = -(-region.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, room + 2 * _GUARD), np.uint8)
    offset = _GUARD + (room - region.nbytes if at_end else 0)
    copy = np.ndarray(region.shape, region.dtype, pages, offset)
    copy[...] = region
    closed = [(0, _GUARD, 0), (_GUARD + room, _GUARD, 0)]
    if not region.flags.writeable:
        closed.append((_GUARD, room, mmap.PROT_READ))
    for start, size, access in closed:
        address = ctypes.c_void_p(pages.ctypes.data + start)
        assert _libc.mprotect(address, ctypes.c_size_t(size), access) == 0
    return copy


def share_all_work(device):
    """From now on, even the smallest task is divided among the threads."""
    task = device.pool.task
    device.pool.task = lambda kernel, units, _, arguments: task(kernel, units, 10**12, arguments)


def guard(device):
    """From now on, a kernel that steps outside of its memory kills the process."""
    run, borrow, ends = device.pool.run, device.scratch.borrow, itertools.cycle([True, True, False])

    def guarded_run(regions):
        at_end = next(ends)
        copies = tuple(_between_guards(region, at_end) for region in regions)
        failed = run(copies)
        for region, copy in zip(regions, copies, strict=True):
            if region.flags.writeable:
                region[...] = copy
        return failed

    def borrow_spoiled(*sizes):
        device.release_scratch()
        scratch = borrow(*sizes)
        scratch.features[:] = 0xFF
        scratch.workspace[WORKSPACE_HEADER:] = 0xFF
        return scratch

    device.pool.run, device.scratch.borrow = guarded_run, borrow_spoiled
