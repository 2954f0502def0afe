"""A node of the Ray cluster: its workers are actors, and the files that they need come to it."""

import contextlib
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from app.errors import GraphkilnError
from app.runtime.hardware import Target
from app.runtime.jit import GraphSource
from app.workers import function_messages, messages
from app.workers.compilers import Lane, ProgressHandler
from app.workers.messages import Compile, Compiled, Message, WorkerConfig
from app.workers.nodes import Node
from app.workers.process import Worker
from app.workers.remote.files import Mirror, Place, copy
from app.workers.remote.host import Host
from app.workers.remote.worker import LostWorker, RemoteWorker

_PEERS_ASKED = 3
_TO_WORKER: dict[Any, Any] = {
    messages.FromCompiler: messages.ToCompiler,
    messages.FromExecutor: messages.ToExecutor,
    function_messages.FromFunction: function_messages.ToFunction,
}
_HOST: Any = ray.remote(Host)


def placed_on(ray_id: str) -> dict[str, Any]:
    """An actor's options. A node's workers share its processors among themselves."""
    return {
        "num_cpus": 0,
        # Ray starts an actor that needs nothing by way of a random node, which may be dying.
        "memory": 1,
        "enable_task_events": False,
        "scheduling_strategy": NodeAffinitySchedulingStrategy(ray_id, soft=False),
    }


@dataclass(frozen=True)
class Link:
    """One stay of a node in the cluster."""

    ray_id: str
    agent: Any
    mirror: Mirror | None
    """None on the server's machine, whose workers read the server's own files."""


class RayNode(Node):
    def __init__(
        self, number: int, name: str, config: WorkerConfig, peers: Mapping[int, Node]
    ) -> None:
        super().__init__(number, name, config)
        self.alive = False
        self._peers = peers
        self._link: Link
        self._workers: set[RemoteWorker[Any]] = set()

    def attach(self, link: Link, config: WorkerConfig) -> None:
        self._link, self.config, self.alive = link, config, True
        self.compilers.limits = config.compile_limits

    def detach(self, cause: str) -> None:
        self.alive = False
        for worker in list(self._workers):
            worker.lose(f"node {self.number} has left the cluster. {cause}")

    def start_worker[Incoming](
        self,
        module: str,
        incoming: Any,
        on_messages: Callable[[list[Incoming]], None],
        config: WorkerConfig | None = None,
    ) -> Worker:
        if not self.alive:
            return LostWorker(f"node {self.number} is not in the cluster")
        actor = _HOST.options(**placed_on(self._link.ray_id)).remote(
            module, config or self.config, _TO_WORKER[incoming], incoming
        )
        worker = RemoteWorker(actor, incoming, on_messages, self._prepare, self.traffic)
        self._workers.add(worker)
        worker.ended.add_done_callback(lambda _: self._workers.discard(worker))
        return worker

    def _prepare(self, message: Message) -> Awaitable[Message] | None:
        if mirror := self._link.mirror:
            if isinstance(message, messages.Run):
                if message.wiring and message.wiring.variables:
                    return _with_variables(message, mirror)
            elif isinstance(message, Compile | messages.Verify):
                return _with_model(message, mirror)
            elif isinstance(message, function_messages.Start):
                return _with_function(message, mirror)
        return None

    async def compile(
        self, task: Compile, lane: Lane, on_progress: ProgressHandler | None = None
    ) -> Compiled:
        if task.request is None:
            await self.fetch_code(task.source, task.target)
        return await super().compile(task, lane, on_progress)

    async def fetch_code(self, source: GraphSource, target: Target) -> None:
        """Code starts on one of the first nodes that suit it, or is imported to node 0."""
        peers = [
            peer
            for _, peer in sorted(self._peers.items())
            if isinstance(peer, RayNode) and peer.alive and peer is not self
            if peer.number == 0 or any(each.target == target for each in peer.inventory.devices)
        ]
        if not peers or await self._locate(source, target):
            return
        for peer in peers[:_PEERS_ASKED]:
            with contextlib.suppress(GraphkilnError, RayError, FileNotFoundError):
                if names := await peer._locate(source, target):
                    await self._copy_code(peer, names)
                    return

    async def _locate(self, source: GraphSource, target: Target) -> tuple[str, ...]:
        found = await self.compilers.perform(messages.Locate(source, target), Lane.UPLOAD, None)
        assert isinstance(found, messages.Compiled)
        return found.product.files if found.product else ()

    async def _copy_code(self, peer: "RayNode", names: tuple[str, ...]) -> None:
        theirs, ours, agent = (
            Path(peer.config.cache_dir),
            Path(self.config.cache_dir),
            self._link.agent,
        )
        # The graph's own record goes last: whoever finds it takes the rest to be there.
        for name in sorted(names, key=lambda name: name.startswith("graphs/")):
            if await agent.size.remote(str(ours / name)) is None:
                await copy(Place(peer._link.agent, theirs / name), Place(agent, ours / name), ours)


async def _with_model(task: Compile | messages.Verify, mirror: Mirror) -> Message:
    source, files = task.source, task.source.files
    external = {at: await mirror.stored(path) for at, path in files.external.items()}
    files = replace(files, model=await mirror.stored(files.model), external=external)
    values = {digest: await mirror.stored(path) for digest, path in source.values.items()}
    if isinstance(task, messages.Verify):
        task = msgspec.structs.replace(task, folder=str(mirror.scratch))
    return msgspec.structs.replace(task, source=replace(source, files=files, values=values))


async def _with_variables(run: messages.Run, mirror: Mirror) -> Message:
    assert run.wiring is not None
    values = [replace(v, path=await mirror.stored(v.path)) for v in run.wiring.variables]
    return msgspec.structs.replace(run, wiring=replace(run.wiring, variables=tuple(values)))


async def _with_function(start: function_messages.Start, mirror: Mirror) -> Message:
    spec = start.spec
    files = tuple([(param, await mirror.stored(path)) for param, path in spec.files])
    module = await mirror.module(spec.file) if spec.file else None
    return msgspec.structs.replace(start, spec=replace(spec, file=module, files=files))
