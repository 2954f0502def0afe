"""Joins tensors along their first axis, and cuts them again. Misfits raise ValueError."""

import itertools
from collections.abc import Iterator, Sequence

from app.workers.held import Held, joined
from app.workers.tensors import Tensor, is_container, row_size


def with_first_axis(tensor: Tensor) -> Tensor:
    return Tensor(tensor.name, tensor.dtype, (1, *tensor.shape), tensor.data)


def without_first_axis(tensor: Tensor) -> Tensor:
    return Tensor(tensor.name, tensor.dtype, tensor.shape[1:], tensor.data)


def create_zero_rows(tensor: Tensor, row_count: int) -> Tensor:
    """Return padding to concatenate with `tensor`."""
    size = row_count * row_size(tensor)
    data = [""] * size if isinstance(tensor.data, list) else Held([size])
    return Tensor(tensor.name, tensor.dtype, (row_count, *tensor.shape[1:]), data)


def concatenated(name: str, tensors: Sequence[Tensor]) -> Tensor:
    """A scalar counts as one row."""
    first = tensors[0]
    if is_container(first.dtype):
        raise ValueError(f"are of {first.dtype}, which cannot be concatenated")
    for other in tensors:
        if (other.dtype, other.shape[1:]) != (first.dtype, first.shape[1:]):
            both = (f"{each.dtype} {list(each.shape)}" for each in (first, other))
            raise ValueError(f"cannot be concatenated: {' and '.join(both)}")
    shape = (sum(each.shape[0] if each.shape else 1 for each in tensors), *first.shape[1:])
    if isinstance(first.data, list):
        return Tensor(name, first.dtype, shape, [text for each in tensors for text in each.content])
    blocks = [each.data for each in tensors if not isinstance(each.data, list)]
    return Tensor(name, first.dtype, shape, joined(blocks))


def pieces(tensor: Tensor, rows: Sequence[int]) -> Iterator[Tensor]:
    if tensor.shape[:1] != (sum(rows),):
        raise ValueError(f"has the shape {list(tensor.shape)}, but its batch had {sum(rows)} rows")
    step = row_size(tensor)
    for count, end in zip(rows, itertools.accumulate(rows), strict=True):
        data = tensor.data[(end - count) * step : end * step]
        yield Tensor(tensor.name, tensor.dtype, (count, *tensor.shape[1:]), data)
