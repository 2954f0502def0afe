import os

import numpy as np
import pytest

from app.workers import blocks
from app.workers.channel import Channel, socket_pair
from app.workers.messages import Cancel, Run, ToExecutor
from app.workers.tensors import tensor_of, value_of


@pytest.fixture
def ends():
    first, second = socket_pair()
    with first, second:
        yield Channel(first, ToExecutor), Channel(second, ToExecutor)


@pytest.mark.parametrize("length", [0, 3, 5_000_000])
def test_a_tensor_of_any_size_crosses_without_a_reader_having_to_keep_up(ends, length):
    array = np.arange(length, dtype=np.int32)
    ends[0].send([Run(1, 2, [tensor_of("x", array)], None, 5), Cancel(1)])
    run, cancel = ends[1].receive()
    np.testing.assert_array_equal(value_of(run.inputs[0]), array)
    assert cancel == Cancel(1)


def cross(ends, *arrays):
    ends[0].send([Run(1, 2, [tensor_of("x", array) for array in arrays], None, 5)])
    return [value_of(tensor) for tensor in ends[1].receive()[0].inputs]


def place(array):
    block, offset = blocks.locate(array.data)
    return os.fstat(block.descriptor).st_ino, offset


def test_part_of_a_received_tensor_is_passed_on_in_the_same_memory(ends):
    (first,) = cross(ends, np.arange(100_000, dtype=np.int32))
    (second,) = cross(ends[::-1], first[50_000:])
    assert place(second) == (place(first)[0], 200_000)
    np.testing.assert_array_equal(second, np.arange(50_000, 100_000))
    assert not second.flags.writeable


def test_a_block_is_written_again_only_when_nobody_holds_it(ends):
    (first,) = cross(ends, np.full(100_000, 1))
    home = place(first)
    ends[1].send([Run(1, 2, [tensor_of("x", first)], None, 5)])
    del first
    (second,) = cross(ends, np.full(100_000, 2))
    returned = value_of(ends[0].receive()[0].inputs[0])
    assert (set(returned), set(second)) == ({1}, {2})
    del returned
    assert place(cross(ends, np.full(100_000, 3))[0]) == home


def test_a_packet_may_have_more_blocks_and_small_tensors_than_a_socket_takes(ends):
    large = [cross(ends, np.full(13_000, number))[0] for number in range(300)]
    small = [np.full(1_000, number) for number in range(300)]
    for got, sent in zip(cross(ends[::-1], *large, *small), large + small, strict=True):
        np.testing.assert_array_equal(got, sent)


def test_a_receiver_with_too_many_blocks_takes_copies(ends, monkeypatch):
    monkeypatch.setattr(blocks, "is_crowded", lambda: True)
    got = cross(ends, np.full(13_000, 7), *[np.full(1_000, 7)] * 20)
    assert [(blocks.locate(each.data), set(each)) for each in got] == [(None, {7})] * 21


def test_the_last_words_of_a_peer_that_left_packets_unread_still_arrive(ends):
    ends[1].send([Cancel(1)])
    ends[0].send([Cancel(2)])
    ends[0].socket.close()
    assert ends[1].receive() == [Cancel(2)]
    with pytest.raises(EOFError):
        ends[1].receive()
