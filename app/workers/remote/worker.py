"""The server's handle on a worker that is an actor."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import msgspec
import ray
from ray.exceptions import ActorUnavailableError, RayError

from app.workers.channel import tensors_of
from app.workers.errors import explained
from app.workers.held import TENSOR_LOST, Extent, Held, Origin
from app.workers.messages import Call, CallFailed, Message, Reply
from app.workers.nodes import Traffic
from app.workers.remote.host import Collected, Tickets, extents_in
from app.workers.remote.keepers import Keeper, restored_message
from app.workers.undeliverable import make_failure_message

Preparation = Callable[[Message], Awaitable[Message] | None]
"""For a message that names files: brings them to the node, and gives it the node's paths."""


class RemoteWorker[Incoming]:
    def __init__(
        self,
        actor: Any,
        incoming: Any,
        on_messages: Callable[[list[Incoming]], None],
        prepare: Preparation,
        traffic: Traffic,
    ) -> None:
        self._actor = actor
        self._keeper: Keeper | None = Keeper(actor, traffic)
        self._decode = msgspec.msgpack.Decoder(list[incoming]).decode
        self._incoming, self._on_messages = incoming, on_messages
        self._prepare, self._traffic = prepare, traffic
        self._outbox: list[Message] = []
        self._sendable = asyncio.Event()
        self._resident = (0, 0)
        self.pid = 0
        self.lost = False
        self.ended: asyncio.Future[str] = asyncio.Future()
        self._fetching: dict[int, Call] = {}
        """The open calls that have held inputs."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._run(self._keep(self._send))
        self._run(self._keep(self._read))

    @property
    def alive(self) -> bool:
        return not self.ended.done()

    def send(self, message: Message) -> None:
        if self.alive:
            self._outbox.append(message)
            self._sendable.set()

    def resident_bytes(self, *, mapped_files: bool = True) -> int:
        return self._resident[mapped_files] if self.alive else 0

    def kill(self) -> None:
        if self.alive:
            self._actor.stop.remote()
            self._end("killed by the server")

    def lose(self, cause: str) -> None:
        if self._keeper:
            self.lost = True
            self._keeper.lose()
            ray.kill(self._actor)
            self._end(cause)

    def _end(self, ending: str) -> None:
        self.ended.set_result(ending)
        self._actor = self._keeper = None
        self._outbox.clear()
        self._fetching.clear()
        for task in self._tasks:
            task.cancel()

    def _run(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _keep(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            while self.alive:
                await work()
        except RayError as error:
            self.lose(cause_of(error))
        except Exception as error:
            self.lose(explained(error).detail)

    async def _send(self) -> None:
        await self._sendable.wait()
        self._sendable.clear()
        queued, self._outbox = self._outbox, []
        outgoing: list[Message] = []
        for message in queued:
            try:
                preparing = self._prepare(message)
                outgoing.append(await preparing if preparing else message)
            except RayError:
                raise
            except Exception as error:
                outgoing += self._fail_message(message, error)
        while (stuck := await self._deliver(outgoing)) is not None:
            first, outgoing = outgoing[stuck], outgoing[stuck + 1 :]
            if restored := await restored_message(first):
                outgoing.insert(0, restored)
            else:  # The function answers it with the error, in its turn.
                await self._actor.deliver.remote(msgspec.msgpack.encode([first]), {})

    def _fail_message(self, message: Message, error: Exception) -> list[Message]:
        """Fail the request of `message`, and return what to send to the worker instead."""
        failure: Any = make_failure_message(message, error)
        if not isinstance(failure, self._incoming):
            return [failure]
        self._on_messages([failure])
        return []

    def _encode_packet(self, outgoing: list[Message]) -> bytes:
        """Messages that cannot be encoded are failed, and replaced in `outgoing`."""
        with contextlib.suppress(Exception):
            return msgspec.msgpack.encode(outgoing)
        encodable: list[Message] = []
        for message in outgoing:
            try:
                msgspec.msgpack.encode(message)
                encodable.append(message)
            except Exception as error:
                encodable += self._fail_message(message, error)
        outgoing[:] = encodable
        return msgspec.msgpack.encode(outgoing)

    async def _deliver(self, outgoing: list[Message]) -> int | None:
        assert self._keeper is not None
        packet = self._encode_packet(outgoing)
        tickets: Tickets = {}
        for message in outgoing:
            if extents := extents_in(tensors_of(message)):
                tickets |= self._keeper.tickets_for(extents)
                if isinstance(message, Call):
                    self._fetching[message.id] = message
        self._traffic.sent += len(packet)
        stuck: int | None = await self._actor.deliver.remote(packet, tickets)
        return stuck

    def _is_answer(self, message: Any) -> bool:
        """Not if it says that a call's inputs are lost. The call is then made again."""
        call = self._fetching.pop(message.id, None) if isinstance(message, Reply) else None
        if not (call and isinstance(message, CallFailed) and message.fault.code == TENSOR_LOST):
            return True

        async def call_again(failure: Any) -> None:
            if restored := await restored_message(call):
                self.send(restored)
            else:
                self._on_messages([failure])

        self._run(call_again(message))
        return False

    async def _read(self) -> None:
        collected: Collected = await self._actor.collect.remote()
        self.pid, self._resident = collected.pid, collected.resident_bytes
        self._traffic.received += len(collected.packet)
        received = self._decode(collected.packet)
        for message in received if collected.references else ():
            tensors = tensors_of(message)
            for index, tensor in enumerate(tensors):
                if isinstance(tensor.data, Held):
                    reference = collected.references[tensor.data.extents[0].key]
                    origin = Origin(reference, self._keeper, (tensor.dtype, tensor.shape))
                    held = Held([Extent.of(origin, 0, len(tensor.data))])
                    tensors[index] = msgspec.structs.replace(tensor, data=held)
        if self._fetching:
            received = list(filter(self._is_answer, received))
        if received:
            self._on_messages(received)
        if collected.ending and self.alive:
            self._end(collected.ending)


def cause_of(error: RayError) -> str:
    """Ray's own text runs over many lines, of which the last says the most."""
    if isinstance(error, ActorUnavailableError):
        return "Ray has lost its connection to the node"
    last = "".join(str(error).strip().splitlines()[-1:]).strip()
    return f"Ray reports {type(error).__name__} ({last:.300})"


class LostWorker:
    """What starting a worker gives on a node that is gone."""

    pid, lost, alive = 0, True, False

    def __init__(self, cause: str) -> None:
        self.ended: asyncio.Future[str] = asyncio.Future()
        self.ended.set_result(cause)

    def send(self, message: Message) -> None:
        pass

    def kill(self) -> None:
        pass

    def resident_bytes(self, *, mapped_files: bool = True) -> int:
        return 0
