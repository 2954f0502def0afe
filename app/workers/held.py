"""Bytes that stay on the nodes that made them, until a worker that is sent them fetches them."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import msgspec

from app.workers.errors import StateLostError

if TYPE_CHECKING:
    from app.workers.tensors import Tensor

TENSOR_LOST = "tensor_lost"

_keys = itertools.count()


@dataclass
class Origin:
    """What the server knows of a tensor that a node keeps. That is freed when this is dropped."""

    reference: Any
    keeper: Any
    """Stands for the actor that has it."""
    layout: tuple[str, tuple[int, ...]]
    remake: Callable[[], Awaitable["Tensor"]] | None = None
    key: int = field(default_factory=_keys.__next__)


class Extent(msgspec.Struct, array_like=True, dict=True):
    """A range of the bytes of a kept tensor."""

    key: int
    start: int
    stop: int

    @staticmethod
    def of(origin: Origin, start: int, stop: int) -> "Extent":
        extent = Extent(origin.key, start, stop)
        vars(extent)["_origin"] = origin  # Not a field, so it is not sent.
        return extent

    @property
    def origin(self) -> Origin:
        found: Origin = vars(self)["_origin"]
        return found


Part = Extent | memoryview | int
"""A number stands for so many zero bytes."""


class Held(msgspec.Struct, dict=True):
    """The bytes of its parts in a row. A node makes one with a single extent."""

    parts: list[Part]

    def __len__(self) -> int:
        return sum(map(_size, self.parts))

    def __getitem__(self, wanted: slice) -> "memoryview | Held":
        parts, offset = list[Part](), 0
        for part in self.parts:
            start, stop = max(wanted.start - offset, 0), min(wanted.stop - offset, _size(part))
            offset += _size(part)
            if start >= stop:
                continue
            if isinstance(part, Extent):
                parts.append(Extent.of(part.origin, part.start + start, part.start + stop))
            else:
                parts.append(stop - start if isinstance(part, int) else part[start:stop])
        return joined(parts)

    @property
    def extents(self) -> list[Extent]:
        return [part for part in self.parts if isinstance(part, Extent)]

    def digest(self, tensor: "Tensor") -> asyncio.Future[int]:
        """That of the same bytes inline. A node is asked for it, once. `tensor` has this data."""
        if "_digest" not in vars(self):
            keeper = self.extents[0].origin.keeper
            vars(self)["_digest"] = asyncio.ensure_future(keeper.digest(tensor))
        found: asyncio.Future[int] = vars(self)["_digest"]
        return found


def _size(part: Part) -> int:
    if isinstance(part, Extent):
        return part.stop - part.start
    return part if isinstance(part, int) else len(part)


def joined(blocks: Iterable[Part | Held]) -> memoryview | Held:
    """Inline, unless any of it is on a node."""
    parts = [p for block in blocks for p in (block.parts if isinstance(block, Held) else [block])]
    here = [part for part in parts if not isinstance(part, Extent)]
    if len(here) < len(parts):
        return Held(parts)
    if len(here) == 1 and isinstance(here[0], memoryview):
        return here[0]
    return memoryview(b"".join(bytes(p) if isinstance(p, int) else p for p in here))


def lost_tensor() -> StateLostError:
    return StateLostError(
        "An input was lost with the node that had made it, and cannot be made again.", TENSOR_LOST
    )
