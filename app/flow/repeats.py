"""Values that stay on the node that made them, and how they are made again if it is lost."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import numpy as np

from app.errors import GraphkilnError
from app.flow.plan import Plan, Stage, value_name
from app.flow.transactions import Transaction, Values
from app.flow.work import Message, Work
from app.workers.function_messages import Holding
from app.workers.held import Held, lost_tensor
from app.workers.tensors import Tensor, element_type, value_of


def held_values(plan: Plan, *, invoked: bool) -> set[str]:
    """All but those that the server answers a client with."""
    values = {value for stage in plan.stages for value in stage.values}
    return values if invoked else values - set(plan.outputs.values())


def holding_of(stage: Stage, held: set[str]) -> Holding:
    outputs = tuple(port for port in stage.outputs if value_name(stage.name, port) in held)
    return Holding(outputs, bool(stage.invokes))


def stand_in(tensor: Tensor) -> Any:
    """Its value or, if that is held, an array of the same type and shape."""
    if isinstance(tensor.data, Held):
        return np.broadcast_to(np.zeros((), element_type(tensor.dtype)), tensor.shape)
    return value_of(tensor)


def remade_by(values: Values, repeat: Callable[[], Awaitable[Values]]) -> None:
    """Have `repeat` called, once, if any of these is lost. It must not refer to them, or to the
    work that they came from: the collector does not see tensors, so a cycle would never be freed.
    """
    repeats: list[asyncio.Future[Values]] = []

    async def remake(name: str) -> Tensor:
        if not repeats:
            repeats.append(asyncio.ensure_future(repeat()))
        again = await asyncio.shield(repeats[0])
        if name not in again:
            raise lost_tensor()
        return again[name]

    for name, tensor in values.items():
        if isinstance(tensor.data, Held):
            tensor.data.extents[0].origin.remake = partial(remake, name)


class Repeat(Work):
    """A function's work once more, for one of the messages that it gave. Nothing is sent on."""

    __slots__ = ("_skipped", "answer")

    def __init__(self, transaction: Transaction, parts: list[Values], index: int) -> None:
        self.members, self.parts = [Message(transaction, parts, True)], parts
        self._skipped = index
        self.answer: asyncio.Future[Values] = asyncio.Future()

    @property
    def wanted(self) -> bool:
        """Even if its transaction has failed, since others may have shared its batch."""
        return True

    def emit(self, values: Values) -> None:
        if not self._skipped:
            self.finish(values)
        self._skipped -= 1

    def finish(self, values: Values | None) -> None:
        if not self.answer.done():
            self.answer.set_result(values or {})

    def blame(self, error: GraphkilnError) -> None:
        if not self.answer.done():
            self.answer.set_exception(error)
