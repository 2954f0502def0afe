"""The one path that every run takes, whichever protocol it came by."""

import asyncio
from collections import defaultdict
from contextlib import closing
from time import monotonic_ns

from app.services.catalog import Edit
from app.services.errors import BusyError, DeadlineError, TooLargeError
from app.services.records import Version
from app.services.run_requests import RunRequest, check_outputs
from app.services.stats import RunStats
from app.services.wired_runs import WiredRun, Wires
from app.workers import messages
from app.workers.messages import Ran
from app.workers.tensors import LARGEST_BYTES, Tensor, size_of


class Runs:
    def __init__(self, wires: Wires, max_waiting: int, max_waiting_bytes: int) -> None:
        self._wires = wires
        self._deployments = wires.deployments
        self._max_waiting = max_waiting
        self._max_waiting_bytes = max_waiting_bytes
        self.waiting_bytes = 0
        self._stats: defaultdict[tuple[str, str], defaultdict[int, RunStats]] = defaultdict(
            lambda: defaultdict(RunStats)
        )
        wires.catalog.subscribe(self._forget_deleted)

    def stats(self, version: Version) -> RunStats:
        return self._stats[version.session, version.graph][version.id]

    def admit(self, version: Version, request: RunRequest) -> "Admitted":
        """Take a place in the queue, or refuse. The place is held until the result is closed."""
        stats, size = self.stats(version), size_of(request.inputs)
        if request.outputs is not None:
            check_outputs(version.signature, request.outputs)
        if size > LARGEST_BYTES:
            raise TooLargeError(f"A request's tensors may take up to {LARGEST_BYTES:,} bytes.")
        if stats.waiting >= self._max_waiting:
            raise BusyError(
                f"{stats.waiting} requests are waiting for {version.label} "
                "(GRAPHKILN_MAX_QUEUED_RUNS). Try again shortly."
            )
        if self.waiting_bytes and self.waiting_bytes + size > self._max_waiting_bytes:
            raise BusyError(
                f"Waiting requests hold {self.waiting_bytes:,} bytes "
                "(GRAPHKILN_MAX_QUEUED_BYTES). Try again shortly."
            )
        wired = version.is_wired or request.is_wired
        return Admitted(
            self, stats, size, WiredRun(self._wires, version, request) if wired else None
        )

    async def run(self, version: Version, request: RunRequest) -> list[Tensor]:
        with self.admit(version, request) as wired:
            return await self.execute(version, request, wired)

    async def execute(
        self, version: Version, request: RunRequest, wired: WiredRun | None
    ) -> list[Tensor]:
        """Run a request that has been admitted."""
        stats, started = self.stats(version), monotonic_ns()
        try:
            if request.timeout_seconds is None:
                ran = await self._call(version, request, wired)
            else:
                ran = await self._call_in_time(version, request, wired)
        except Exception:
            stats.failed(monotonic_ns() - started)
            raise
        stats.succeeded(ran, started, monotonic_ns())
        return ran.outputs

    async def _call(self, version: Version, request: RunRequest, wired: WiredRun | None) -> Ran:
        if wired:
            return await wired.run()
        deployment = await self._deployments.get(version)
        if deployment.version.is_wired:  # It has become so since the run was admitted.
            with closing(WiredRun(self._wires, deployment.version, request)) as late:
                return await late.run()
        ran = await deployment.call(messages.Run, request.inputs, request.outputs, request.priority)
        assert isinstance(ran, Ran)
        return ran

    async def _call_in_time(
        self, version: Version, request: RunRequest, wired: WiredRun | None
    ) -> Ran:
        try:
            async with asyncio.timeout(request.timeout_seconds):
                return await self._call(version, request, wired)
        except TimeoutError:
            raise DeadlineError(
                f"The request's timeout of {request.timeout_seconds:g} s expired before its answer."
            ) from None

    def _forget_deleted(self, edit: Edit) -> None:
        for key, graph in edit.graphs.items():
            if graph is None:
                self._stats.pop(key, None)
            elif key in self._stats:
                kept = {version.id for version in graph.versions.values()}
                for version_id in self._stats[key].keys() - kept:
                    del self._stats[key][version_id]


class Admitted:
    """A place in the queue."""

    __slots__ = ("_runs", "_size", "_stats", "_wired")

    def __init__(self, runs: Runs, stats: RunStats, size: int, wired: WiredRun | None) -> None:
        self._runs, self._stats, self._size, self._wired = runs, stats, size, wired
        stats.waiting += 1
        runs.waiting_bytes += size

    def __enter__(self) -> WiredRun | None:
        return self._wired

    def __exit__(self, *_: object) -> None:
        self._stats.waiting -= 1
        self._runs.waiting_bytes -= self._size
        if self._wired:
            self._wired.close()
