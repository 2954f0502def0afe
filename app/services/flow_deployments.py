"""Flows that are running: which build answers, and how a newer build takes over."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass, field, replace

from app.errors import GraphkilnError
from app.flow.mailbox import Fed, Mailbox
from app.flow.transactions import new_id
from app.services.catalog import Edit
from app.services.flow_builds import FlowBuilds, FlowTools
from app.services.flow_loading import FlowLoader, LoadedFlow
from app.services.flow_resolution import Resolution
from app.services.flow_rows import Flow, no_flow
from app.services.stats import RunStats
from app.workers.messages import DEFAULT_PRIORITY
from app.workers.tensors import Tensor


@dataclass
class LiveFlow:
    """What belongs to a flow's name, whichever build answers for it."""

    session: str
    name: str
    number: int | None
    """Of a version that callers name though another serves. It is only run, never fed."""
    mailbox: Mailbox
    stats: RunStats = field(default_factory=RunStats)
    loaded: LoadedFlow | None = None
    current: LoadedFlow | None = None
    """`loaded`, while nothing in the session has changed since it was checked."""
    catching_up: asyncio.Task[None] | None = None
    parked: bool = False
    """Unloaded on purpose."""
    stream_open: bool = False
    feeding: asyncio.Lock = field(default_factory=asyncio.Lock)
    partial_feeds: dict[str, list[Tensor]] = field(default_factory=dict)
    unfed_bytes: int = 0
    """Of the partial feeds, and of those that wait for their turn."""


class FlowDeployments:
    def __init__(self, tools: FlowTools, builds: FlowBuilds, max_bytes: int) -> None:
        self._catalog = tools.catalog
        self._builds = builds
        self._workers = tools.workers
        self._loader = FlowLoader(tools, builds, max_bytes)
        self._live: dict[tuple[str, str, int | None], LiveFlow] = {}
        self._successors: list[LoadedFlow] = []
        """Of versions that are about to serve."""
        tools.catalog.subscribe(self._follow)
        builds.standing_by = self._if_it_follows

    def live(self, session: str, name: str, number: int | None = None) -> LiveFlow:
        live = self._live.get((session, name, number))
        if live is None:
            mailbox = Mailbox(self._catalog.flow(session, name).version(number).definition.results)
            live = self._live[session, name, number] = LiveFlow(session, name, number, mailbox)
        return live

    def live_of(self, flow: Flow, number: int | None) -> LiveFlow:
        """What answers for a version."""
        serving = flow.serving
        return self.live(
            serving.session, serving.name, None if number == serving.number else number
        )

    async def ready(self, live: LiveFlow) -> LoadedFlow:
        """The flow, compiled and loaded if need be. Submit to it before awaiting anything else."""
        while live.current is None:
            if live.number is None or self._is_live(live):
                await asyncio.shield(self._catching_up(live))
            else:  # Its compile may have made it the serving version, which has another LiveFlow.
                live = self.live_of(self._catalog.flow(live.session, live.name), live.number)
        return live.current

    def _catching_up(self, live: LiveFlow) -> asyncio.Task[None]:
        if live.catching_up is None or live.catching_up.done():
            live.catching_up = self._workers.background.start(self._catch_up(live))
        return live.catching_up

    async def unload(self, session: str, name: str) -> None:
        """Every version."""
        self.live(session, name)
        for live in [each for key, each in self._live.items() if key[:2] == (session, name)]:
            if live.catching_up:
                await asyncio.wait([live.catching_up])
            live.parked = True
            self._replace(live, None)

    async def close(self) -> None:
        processes = [run.process for each in self._loader.engines for run in each.functions()]
        for engine in self._loader.engines:
            engine.close()
        await asyncio.gather(*(process.ended for process in processes if process))

    def _if_it_follows(self, compiled: Resolution) -> AbstractAsyncContextManager[None]:
        flow = self._catalog.flow(compiled.version.session, compiled.version.name)
        follows = not flow.pinned and compiled.version.number > flow.serving.number
        return self.standing_by(compiled) if follows else nullcontext()

    @asynccontextmanager
    async def standing_by(self, resolution: Resolution) -> AsyncIterator[None]:
        """Load a version that is about to replace a loaded one, which serves meanwhile."""
        version = resolution.version
        flow = self._catalog.flow(version.session, version.name)
        if version.id == flow.serving.id or not self.live_of(flow, None).loaded:
            yield
            return
        successor = await self._loader.load(resolution)
        self._successors.append(successor)
        try:
            yield
        finally:
            if successor in self._successors:
                self._successors.remove(successor)
                successor.closing.close()

    def _follow(self, edit: Edit) -> None:
        sessions = {session for session, _ in (*edit.graphs, *edit.flows)} | edit.sessions.keys()
        for key, live in list(self._live.items()) if sessions else ():
            if live.session not in sessions:
                continue
            flow = self._catalog.find_flow(live.session, live.name)
            if flow is None or not _is_wanted(live, flow):
                self._replace(self._live.pop(key), None)
            elif live.loaded and live.loaded.resolution.version.id != flow.version(live.number).id:
                self._succeed(live, flow)
            elif live.loaded and not self._can_go_on(live.loaded.resolution):
                self._replace(live, None)
            live.current = None

    def _succeed(self, live: LiveFlow, flow: Flow) -> None:
        waiting = (s for s in self._successors if s.resolution.version.id == flow.serving.id)
        if successor := next(waiting, None):
            self._successors.remove(successor)
            resolution = replace(successor.resolution, version=flow.serving)
            self._replace(live, replace(successor, resolution=resolution))
        else:
            self._catching_up(live)

    def _is_live(self, live: LiveFlow) -> bool:
        return self._live.get((live.session, live.name, live.number)) is live

    async def _catch_up(self, live: LiveFlow) -> None:
        if not self._is_live(live):
            raise no_flow(live.session, live.name)
        try:
            resolution = await self._builds.ready(live.session, live.name, live.number)
            if live.loaded and live.loaded.resolution.identity == resolution.identity:
                live.current = live.loaded
                return
            loaded = await self._loader.load(resolution)
        except GraphkilnError:
            if not (live.loaded and self._serves_on(live, live.loaded.resolution)):
                self._replace(live, None)
                raise
            live.current = live.loaded
            return
        self._replace(live, loaded)
        if not self._is_live(live):
            self._replace(live, None)

    def _serves_on(self, live: LiveFlow, resolution: Resolution) -> bool:
        """Whether a build stays when the next build of its version has failed."""
        flow = self._catalog.find_flow(live.session, live.name)
        if flow is None or not self._is_live(live):
            return False
        return flow.version(live.number).id == resolution.version.id and self._can_go_on(resolution)

    def _can_go_on(self, resolution: Resolution) -> bool:
        """Whether none of its parts has been deleted."""
        catalog, session = self._catalog, resolution.version.session
        flows = [catalog.find_flow(session, name) for name in resolution.flows]
        return all(flows) and all(map(catalog.current, resolution.graphs.values()))

    def _replace(self, live: LiveFlow, loaded: LoadedFlow | None) -> None:
        """The old build ends its stream, finishes its transactions, and then closes."""
        old, live.loaded, live.current = live.loaded, loaded, None
        if loaded:
            live.parked, live.mailbox.spec = False, loaded.resolution.version.definition.results
        if old is None:
            return
        if live.stream_open:
            live.stream_open = False
            end = Fed(live.mailbox, new_id(), DEFAULT_PRIORITY, None, old.engine.wake)
            end.ends_stream, end.announced = True, False
            live.mailbox.expect(end)
            old.engine.submit(end, None)
        self._workers.background.start(_close_when_idle(old))


def _is_wanted(live: LiveFlow, flow: Flow) -> bool:
    """A version needs no place of its own once it serves, or is gone."""
    return live.number in (None, *(v.number for v in flow.versions if v is not flow.serving))


async def _close_when_idle(loaded: LoadedFlow) -> None:
    await loaded.engine.idle()
    loaded.closing.close()
