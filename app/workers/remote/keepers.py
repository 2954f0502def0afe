"""In the server: the actors that keep held tensors, and what to do when one is lost."""

import asyncio
import contextlib
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import msgspec
from ray.exceptions import RayError

from app.errors import GraphkilnError
from app.workers.channel import tensors_of, with_tensors
from app.workers.held import Extent, Held, Origin, Part, joined, lost_tensor
from app.workers.messages import Message
from app.workers.nodes import Traffic
from app.workers.remote.host import Tickets, extents_in
from app.workers.tensors import Tensor, digest_of_content

_numbers = itertools.count()


class Keeper:
    """Its tensors refer to it, which keeps the actor alive after its worker has ended."""

    def __init__(self, actor: Any, traffic: Traffic) -> None:
        self.number = next(_numbers)
        self._actor, self._traffic = actor, traffic
        self._lost = False
        self._listeners: set[weakref.WeakMethod[Callable[[int], None]]] = set()

    def tell_when_lost(self, method: Callable[[int], None]) -> None:
        if self._lost:
            method(self.number)
        else:
            self._listeners.add(weakref.WeakMethod(method, self._listeners.discard))

    def lose(self) -> None:
        self._lost = True
        while self._listeners:
            if method := self._listeners.pop()():
                method(self.number)

    async def is_gone(self) -> bool:
        if not self._lost:
            try:
                await self._actor.ping.remote()
            except RayError:
                self.lose()
        return self._lost

    def tickets_for(self, extents: list[Extent]) -> Tickets:
        """With which its actor fetches these. It is told to stop waiting for any that are lost."""
        for extent in extents:
            extent.origin.keeper.tell_when_lost(self._give_up_on)
        return {each.key: (each.origin.keeper.number, each.origin.reference) for each in extents}

    def _give_up_on(self, keeper: int) -> None:
        if not self._lost:
            self._actor.give_up_on.remote(keeper)

    async def digest(self, tensor: Tensor) -> int:
        """Any number if it is lost for good: whoever is sent it then reports that."""
        encoded, digest = msgspec.msgpack.encode(tensor), None
        if not self._lost:
            self._traffic.sent += len(encoded)
            tickets = self.tickets_for(extents_in([tensor]))
            with contextlib.suppress(RayError):
                digest = await self._actor.digest.remote(encoded, tickets)
        if digest is None:
            with contextlib.suppress(GraphkilnError):
                if (again := await _restored(tensor)) is not tensor:
                    if isinstance(again.data, Held):
                        return await again.data.digest(again)
                    return digest_of_content(again.data)
        return digest or 0


async def _restored(tensor: Tensor) -> Tensor:
    """The very same if nothing of it can be made anew."""
    if not isinstance(tensor.data, Held):
        return tensor
    origins = {extent.key: extent.origin for extent in tensor.data.extents}
    remade: dict[int, Tensor] = {}

    async def remake(origin: Origin) -> None:
        if origin.remake and await origin.keeper.is_gone():
            remade[origin.key] = await origin.remake()

    def restored(part: Part) -> Part:
        if not isinstance(part, Extent) or part.key not in remade:
            return part
        again = remade[part.key]
        if (again.dtype, again.shape) != part.origin.layout:  # Its maker is not deterministic.
            raise lost_tensor()
        assert isinstance(again.data, memoryview)
        return again.data[part.start : part.stop]

    await asyncio.gather(*map(remake, origins.values()))
    if not remade:
        return tensor
    [key, *_] = remade
    if len(tensor.data.parts) == 1 and (tensor.dtype, tensor.shape) == origins[key].layout:
        return msgspec.structs.replace(remade[key], name=tensor.name)
    return msgspec.structs.replace(tensor, data=joined(map(restored, tensor.data.parts)))


async def restored_message(message: Message) -> Message | None:
    """With each input whose keeper is gone made anew. None if that cannot be, or would not help."""
    before = tensors_of(message)
    try:
        after = await asyncio.gather(*map(_restored, before))
    except GraphkilnError:
        return None
    changed = any(new is not old for new, old in zip(after, before, strict=True))
    return with_tensors(message, after) if changed else None
