"""A machine that runs workers. This class is the server's own; others are reached through Ray."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from app.runtime.hardware import Inventory, Target
from app.runtime.jit import GraphSource
from app.settings import Settings
from app.workers.compilers import Compilers, Lane, ProgressHandler
from app.workers.messages import Compile, Compiled, CompileLimits, WorkerConfig
from app.workers.process import Worker, WorkerProcess


def worker_config(settings: Settings) -> WorkerConfig:
    return WorkerConfig(
        cache_dir=str(settings.cache_dir),
        cache_bytes=int(settings.cache_bytes),
        threads=settings.threads,
        max_run_bytes=int(settings.max_run_bytes),
        max_run_seconds=settings.max_run_seconds,
        max_nodes=settings.max_nodes,
        max_nesting=settings.max_nesting,
        compile_limits=CompileLimits(
            settings.compile_workers, settings.max_compile_seconds, int(settings.max_compile_bytes)
        ),
        budget_bytes=int(settings.memory_budget_bytes),
        gpu_share=settings.gpu_memory_share,
    )


@dataclass(frozen=True)
class KnownNode:
    number: int
    name: str
    inventory: Inventory


class NodeRoll(Protocol):
    """Where nodes are remembered across restarts."""

    async def recent(self) -> list[KnownNode]: ...

    async def number_of(self, name: str) -> int:
        """A name that is new gets the next one."""

    async def note(self, node: KnownNode) -> None: ...


@dataclass(slots=True)
class Traffic:
    """Bytes of messages between the server and a node's workers, through Ray."""

    sent: int = 0
    received: int = 0


class Node:
    def __init__(self, number: int, name: str, config: WorkerConfig) -> None:
        self.number, self.name, self.config = number, name, config
        self.alive = True
        self.takes_work = True
        """Whether work comes here without being sent here by name."""
        self.traffic = Traffic()
        self.inventory = Inventory((), None)
        self.compilers = Compilers(self.start_worker, config.compile_limits)

    def has(self, device: str) -> bool:
        """Now. A node may come back without one of its devices."""
        return self.alive and any(each.name == device for each in self.inventory.devices)

    def start_worker[Incoming](
        self,
        module: str,
        incoming: Any,
        on_messages: Callable[[list[Incoming]], None],
        config: WorkerConfig | None = None,
    ) -> Worker:
        """Run `module` here. Messages to it name files by the server's paths, on any node."""
        return WorkerProcess(module, config or self.config, incoming, on_messages)

    async def compile(
        self, task: Compile, lane: Lane, on_progress: ProgressHandler | None = None
    ) -> Compiled:
        """Into this node's cache. Cancelling this kills the worker."""
        outcome = await self.compilers.perform(task, lane, on_progress)
        assert isinstance(outcome, Compiled)
        return outcome

    async def fetch_code(self, source: GraphSource, target: Target) -> None:
        """Copy a graph's code into this node's cache, if another node has it."""
