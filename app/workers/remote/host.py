"""On a node: the actor that is one worker. It holds the same process as a local worker is."""

import asyncio
import contextlib
import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Coroutine, Iterable
from typing import Any, NamedTuple

import msgspec
import numpy as np
import ray
from ray.exceptions import RayError

from app.workers import messages
from app.workers.channel import tensors_of
from app.workers.errors import Fault
from app.workers.function_messages import Applied, Emitted, Holding, Invoke, Start
from app.workers.held import Extent, Held, Part, joined, lost_tensor
from app.workers.messages import Message, WorkerConfig
from app.workers.process import WorkerProcess
from app.workers.remote.lifetime import end_with_raylet
from app.workers.tensors import Tensor, digest_of_content

_HELD_FROM_BYTES = 4096
"""A smaller tensor stays in its message, which a reference would make no smaller."""
_WATCH_SECONDS = 0.2
_OUTLIVE_SECONDS = 0.5
_NEWS_BYTES = 1 << 20

References = dict[int, Any]
"""Ray's reference for each `Extent.key` of a packet."""
Tickets = dict[int, tuple[int, Any]]
"""The same, each with the number of its keeper."""


class Collected(NamedTuple):
    packet: bytes
    references: References
    pid: int
    resident_bytes: tuple[int, int]
    """Without and with mapped files."""
    ending: str | None


class Host:
    """The server has one `deliver` and one `collect` open at most, which keeps messages in order
    and makes packets grow with the load."""

    def __init__(self, module: str, config: WorkerConfig, to_worker: Any, from_worker: Any) -> None:
        threading.Thread(target=end_with_raylet, daemon=True).start()
        self._arguments = module, config, from_worker
        self._decode = msgspec.msgpack.Decoder(list[to_worker]).decode
        self._started: WorkerProcess[Any] | None = None
        self._outbox: list[Message] = []
        self._news = asyncio.Event()
        self._resident, self._measured = (0, 0), 0.0
        self._held_of_call: dict[int, tuple[int, ...]] = {}
        self._holding = Holding()
        self._keys = itertools.count()
        self._gone: defaultdict[int, asyncio.Future[None]] = defaultdict(asyncio.Future)
        self._tasks: set[asyncio.Task[None]] = set()
        self._ending: str | None = None

    @property
    def _process(self) -> WorkerProcess[Any]:
        """Ray makes an actor outside its event loop, so the process starts with the first call."""
        if self._started is None:
            self._started = WorkerProcess(*self._arguments, self._receive)
            self._run(self._await_ending(self._started))
        return self._started

    def _run(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _await_ending(self, process: WorkerProcess[Any]) -> None:
        """A dying node may end the process first, which must not count as a crash of its work."""
        ending = await process.ended
        await asyncio.sleep(_OUTLIVE_SECONDS)
        self._ending = ending
        self._news.set()

    async def deliver(self, packet: bytes, tickets: Tickets) -> int | None:
        """Stops at a function's message whose tensors cannot be fetched, and gives its index."""
        for index, message in enumerate(self._decode(packet)):
            if isinstance(message, messages.Run | messages.Chain) and message.held:
                self._held_of_call[message.id] = message.held
            elif isinstance(message, Start):
                self._holding = message.holding
            if not tickets or not extents_in(tensors_of(message)):
                self._process.send(message)
            elif isinstance(message, messages.Call):  # Calls need not wait for each other.
                self._run(self._call_when_fetched(message, tickets))
            elif await self._fetch(tensors_of(message), tickets):
                self._process.send(message)
            else:
                return index
        return None

    async def _call_when_fetched(self, call: messages.Call, tickets: Tickets) -> None:
        if await self._fetch(tensors_of(call), tickets):
            self._process.send(call)
        else:
            self._receive([messages.CallFailed(call.id, Fault.of(lost_tensor()))])

    async def _fetch(self, tensors: list[Tensor], tickets: Tickets) -> bool:
        """Replace held tensors by their content, if all can be had."""

        fetched: dict[int, memoryview] = {}

        async def fetch(key: int, keeper: int, reference: Any) -> bool:
            gone, fetching = self._gone[keeper], asyncio.ensure_future(reference)
            await asyncio.wait([gone, fetching], return_when=asyncio.FIRST_COMPLETED)
            if fetching.cancel() or fetching.exception():
                return False
            fetched[key] = fetching.result().data
            return True

        def content(part: Part) -> Part:
            return fetched[part.key][part.start : part.stop] if isinstance(part, Extent) else part

        keys = {extent.key for extent in extents_in(tensors)}
        if not all(await asyncio.gather(*(fetch(key, *tickets[key]) for key in keys))):
            return False
        for index, tensor in enumerate(tensors):
            if isinstance(tensor.data, Held):
                data = joined(map(content, tensor.data.parts))
                tensors[index] = msgspec.structs.replace(tensor, data=data)
        return True

    async def digest(self, encoded: bytes, tickets: Tickets) -> int | None:
        """Of a tensor. None if it cannot be fetched."""
        tensors = [msgspec.msgpack.decode(encoded, type=Tensor)]
        fetched = await self._fetch(tensors, tickets)
        return digest_of_content(tensors[0].content) if fetched else None

    async def give_up_on(self, keeper: int) -> None:
        """The server learns of a lost node some seconds before Ray's own fetches fail."""
        if not self._gone[keeper].done():
            self._gone[keeper].set_result(None)

    def _receive(self, received: list[Message]) -> None:
        self._outbox += received
        self._news.set()

    async def collect(self) -> Collected:
        """Waits until there is something to tell."""
        process, told = self._process, self._resident[1]
        while not self._news.is_set() and abs(self._memory()[1] - told) < _NEWS_BYTES:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_WATCH_SECONDS):
                    await self._news.wait()
        self._news.clear()
        outgoing, self._outbox = self._outbox, []
        references: References = {}
        for message in outgoing if self._held_of_call or any(self._holding) else ():
            self._hold(message, references)
        return Collected(
            msgspec.msgpack.encode(outgoing), references, process.pid, self._memory(), self._ending
        )

    def _memory(self) -> tuple[int, int]:
        if time.monotonic() - self._measured >= _WATCH_SECONDS:
            resident = self._process.resident_bytes
            self._resident = resident(mapped_files=False), resident()
            self._measured = time.monotonic()
        return self._resident

    def _hold(self, message: Message, references: References) -> None:
        wanted: Iterable[int] = ()
        tensors = tensors_of(message)
        if isinstance(message, messages.Reply):
            wanted = self._held_of_call.pop(message.id, ())
        elif isinstance(message, Applied | Emitted):
            wanted = [n for n, each in enumerate(tensors) if each.name in self._holding.outputs]
        elif isinstance(message, Invoke) and self._holding.invokes:
            wanted = range(len(tensors))
        for index in wanted if tensors else ():
            data = tensors[index].data
            if isinstance(data, memoryview) and len(data) >= _HELD_FROM_BYTES:
                with contextlib.suppress(RayError):  # With Ray's store full, it goes by the server.
                    held = Held([extent := Extent(next(self._keys), 0, len(data))])
                    references[extent.key] = ray.put(np.frombuffer(data, np.uint8))
                    tensors[index] = msgspec.structs.replace(tensors[index], data=held)

    async def ping(self) -> None:
        pass

    async def stop(self) -> None:
        """The actor itself ends once the server has dropped the last tensor that it holds."""
        self._process.kill()


def extents_in(tensors: list[Tensor]) -> list[Extent]:
    return [extent for t in tensors if isinstance(t.data, Held) for extent in t.data.extents]
