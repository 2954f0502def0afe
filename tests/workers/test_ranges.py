import os
import threading

import pytest

from app import system
from app.errors import NotFoundError
from app.workers.messages import OpenRegion
from app.workers.ranges import Claim, RangeHeldError, Ranges
from app.workers.wiring import Span


def claim(start, end, writes=True, region=1, unload=None):
    return Claim(Span(region, start, end), writes, unload)


def test_only_claims_that_share_bytes_and_write_them_exclude_each_other():
    held = claim(64, 128, writes=False)
    assert [held.excludes(claim(*span)) for span in ((0, 64), (0, 65), (127, 200), (70, 70))] == [
        False,
        True,
        True,
        False,
    ]
    assert not held.excludes(claim(64, 128, writes=False))
    assert not held.excludes(claim(64, 128, region=2))


def test_a_writer_waits_until_the_bytes_are_free():
    ranges, order = Ranges(bytearray), []

    def second():
        with ranges.holding([claim(32, 96)]):
            order.append("second")

    with ranges.holding([claim(0, 64)]):
        thread = threading.Thread(target=second)
        thread.start()
        thread.join(0.05)
        order.append("first")
    thread.join()
    assert order == ["first", "second"]


def test_a_loaded_programs_range_may_be_read_but_a_writer_must_unload_it():
    ranges, unload = Ranges(bytearray), object()
    ranges.take([claim(0, 64, unload=unload)])
    ranges.take([claim(0, 8, writes=False)])
    with pytest.raises(RangeHeldError) as refusal:
        ranges.take([claim(8, 16)])
    assert refusal.value.unload is unload


def test_a_descriptor_that_has_come_to_mean_another_file_is_not_mapped():
    ranges, descriptor = Ranges(bytearray), system.anonymous_file(64)
    path, inode = system.descriptor_path(descriptor), os.fstat(descriptor).st_ino
    ranges.open(OpenRegion(1, "a", 64, (path, inode)))
    ranges.open(OpenRegion(2, "b", 64, (path, inode + 1)))
    os.close(descriptor)
    assert ranges.read(Span(1, 0, 4)) == bytes(4)
    with pytest.raises(NotFoundError):
        ranges.read(Span(2, 0, 4))
