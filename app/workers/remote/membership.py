"""Follows the nodes that Ray has, and takes each into the server's cluster while it answers."""

import asyncio
import contextlib
import logging
import socket
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from app import system
from app.errors import GraphkilnError
from app.workers.cluster import Cluster
from app.workers.errors import explained
from app.workers.messages import WorkerConfig
from app.workers.nodes import KnownNode, NodeRoll
from app.workers.remote.agent import Agent, release_digest
from app.workers.remote.files import Mirror
from app.workers.remote.node import Link, RayNode, placed_on
from app.workers.remote.worker import cause_of

_POLL_SECONDS = 1
_SWEEP_SECONDS = 5
_RETRY_SECONDS = 30
_CONNECT_SECONDS = 10
_START_SECONDS = 60
_AGENT: Any = ray.remote(Agent)
_AGENT_THREADS = 16

logger = logging.getLogger("graphkiln")


def _check_reachable(address: str) -> None:
    """Ray would try for many minutes, and say nothing."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, OverflowError) as error:
        raise GraphkilnError(
            f"No Ray head answers at {address}: {error}. Start one with `ray start --head`."
        ) from None


async def _present() -> dict[str, dict[str, Any]]:
    return {node["NodeID"]: node for node in await asyncio.to_thread(ray.nodes) if node["Alive"]}


def _start_agent(ray_id: str, restarts: int) -> Any:
    options = {"max_concurrency": _AGENT_THREADS, "max_restarts": restarts}
    return _AGENT.options(**placed_on(ray_id), **options).remote()


class Membership:
    def __init__(self, cluster: Cluster, roll: NodeRoll, config: WorkerConfig, store: Path) -> None:
        self._cluster, self._roll, self._config, self._store = cluster, roll, config, store
        self._stays: dict[str, asyncio.Task[None]] = {}
        """By Ray's id of the node."""
        self._polling: asyncio.Task[None] | None = None
        self._home_id = ""
        self._home_agent: Any = None

    async def start(self, address: str, name: str) -> None:
        """Returns once the nodes that are there now have joined, or failed to."""
        if address != "auto":
            _check_reachable(address)
        # Ray puts the current folder first on its actors' path, and it may have a foreign `app`.
        with contextlib.chdir(self._store):
            try:
                ray.init(address, log_to_driver=False, configure_logging=False)
            except (ConnectionError, ValueError, RuntimeError, RayError) as error:
                raise GraphkilnError(f"Cannot join the Ray cluster at {address}: {error}") from None
        self._home_id = ray.get_runtime_context().get_node_id()
        self._home_agent = _start_agent(self._home_id, restarts=-1)
        self._cluster.nodes[0] = RayNode(0, name, self._config, self._cluster.nodes)
        for known in await self._roll.recent():
            node = RayNode(known.number, known.name, self._config, self._cluster.nodes)
            node.inventory = known.inventory
            self._cluster.join(node)
        if arrivals := await self._look():
            await asyncio.wait(arrivals, timeout=_START_SECONDS)
        if not self._cluster.home.inventory.devices:
            raise GraphkilnError("Ray cannot run Graphkiln on this machine. The log says why.")
        self._polling = asyncio.create_task(self._poll())

    async def close(self) -> None:
        tasks = [*self._stays.values(), *filter(None, [self._polling])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._cluster.close()
        ray.shutdown()

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            with contextlib.suppress(RayError):
                await self._look()

    async def _look(self) -> list[asyncio.Future[None]]:
        """For each new node, a future that is done once it has joined or failed to."""
        present = await _present()
        self._stays = {key: stay for key, stay in self._stays.items() if not stay.done()}
        arrivals = []
        for ray_id in present.keys() - self._stays.keys():
            arrivals.append(arrived := asyncio.Future[None]())
            self._stays[ray_id] = asyncio.create_task(self._stay(present[ray_id], arrived))
        return arrivals

    async def _stay(self, found: dict[str, Any], arrived: asyncio.Future[None]) -> None:
        try:
            node, link = await self._admit(found["NodeID"], int(found["Resources"].get("CPU", 0)))
        except Exception as error:
            cause = cause_of(error) if isinstance(error, RayError) else explained(error).detail
            if found["NodeID"] in await _present():  # Ray lists a dead node for some seconds.
                logger.warning("The node at %s cannot join: %s", found["NodeManagerAddress"], cause)
            arrived.set_result(None)
            await asyncio.sleep(_RETRY_SECONDS)
            return
        logger.info("Node %d (%s) has joined", node.number, node.name)
        arrived.set_result(None)
        life = asyncio.ensure_future(link.agent.live.remote())
        try:
            while not (await asyncio.wait([life], timeout=_SWEEP_SECONDS))[0]:
                with contextlib.suppress(RayError):
                    await (link.mirror.sweep() if link.mirror else asyncio.sleep(0))
            await life
        except RayError as error:
            node.detach(cause_of(error))
            logger.warning("Node %d (%s) has left", node.number, node.name)
            await self._note(node)
        finally:
            life.cancel()

    async def _admit(self, ray_id: str, cores: int) -> tuple[RayNode, Link]:
        is_home = ray_id == self._home_id
        agent = self._home_agent if is_home else _start_agent(ray_id, restarts=0)
        if await agent.release.remote() != release_digest():
            raise GraphkilnError(
                "its Graphkiln, llvmlite, onnx or onnxruntime is not the server's release."
            )
        if is_home:
            threads = self._config.threads or min(cores, system.usable_cores()) or None
            config, mirror = replace(self._config, threads=threads), None
            number, name = 0, self._cluster.home.name
        else:
            claim = await agent.claim.remote(self._config, cores)
            config, mirror = claim.config, Mirror(self._home_agent, self._store, agent, claim)
            number, name = await self._roll.number_of(claim.name), claim.name
        node = self._cluster.nodes.setdefault(
            number, RayNode(number, name, config, self._cluster.nodes)
        )
        assert isinstance(node, RayNode)
        if node.alive:
            raise GraphkilnError(f"node {number} has its name, {name!r} (GRAPHKILN_NODE_NAME).")
        node.takes_work = cores > 0
        node.attach(link := Link(ray_id, agent, mirror), config)
        try:
            node.inventory = await node.compilers.find_hardware()
            await self._note(node)
        except Exception:
            node.detach("It could not list its devices.")
            raise
        self._cluster.join(node)
        return node, link

    async def _note(self, node: RayNode) -> None:
        if node.number:
            await self._roll.note(KnownNode(node.number, node.name, node.inventory))
