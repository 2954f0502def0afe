"""Batches of held tensors, joined, cut and restored. Arrays stand in for the nodes."""

import asyncio

import numpy as np
import pytest

from app.flow import arrays
from app.workers.function_messages import Apply
from app.workers.held import Extent, Held, Origin
from app.workers.nodes import Traffic
from app.workers.remote.keepers import Keeper, restored_message
from app.workers.tensors import Tensor, digest_of_content, tensor_of, value_of


def lost(array, remade):
    """A tensor whose node has died. Its stage would now give `remade`."""

    async def remake():
        return tensor_of("y", remade)

    keeper = Keeper(None, Traffic())
    keeper.lose()
    origin = Origin(None, keeper, (array.dtype.name, array.shape), remake)
    return Tensor("x", *origin.layout, Held([Extent.of(origin, 0, array.nbytes)]))


def restored(tensor):
    message = asyncio.run(restored_message(Apply("t", 0, [tensor])))
    return message and value_of(message.inputs[0])


@pytest.mark.parametrize("seed", range(20))
def test_any_cut_of_any_batch_is_restored_to_its_own_rows(seed):
    random = np.random.default_rng(seed)
    given = [random.integers(1, 999, (rows, 3), np.int16) for rows in random.integers(0, 4, 6)]
    tensors = [lost(x, x) if random.integers(2) else tensor_of("x", x) for x in given]
    batch = arrays.concatenated(
        "x", [*tensors, arrays.create_zero_rows(tensors[0], tensors[0].shape[0])]
    )
    whole = np.concatenate([*given, 0 * given[0]])
    cuts = np.sort(random.integers(0, len(whole) + 1, 3))
    expected = np.split(whole, cuts)
    for piece, rows in zip(arrays.pieces(batch, list(map(len, expected))), expected, strict=True):
        found = restored(piece) if isinstance(piece.data, Held) else value_of(piece)
        np.testing.assert_array_equal(found, rows, strict=True)


def test_a_tensor_that_comes_back_with_another_shape_serves_only_as_a_whole():
    tensor = lost(np.zeros((2, 3)), np.ones((3, 2)))
    assert restored(tensor).tolist() == [[1, 1]] * 3
    assert restored(next(arrays.pieces(tensor, [1, 1]))) is None
    assert restored(arrays.concatenated("x", [tensor, tensor])) is None


def test_the_key_of_a_lost_tensor_is_that_of_its_bytes():
    array = np.arange(6.0).reshape(2, 3)
    _, second = arrays.pieces(lost(array, array), [1, 1])

    async def digest():
        return await second.data.digest(second)

    assert asyncio.run(digest()) == digest_of_content(tensor_of("x", array[1]).data)
