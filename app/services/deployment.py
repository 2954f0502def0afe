"""A version that is in use: its instances on devices, and which of them takes a call."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from app.runtime.jit import GraphSource
from app.services import placing
from app.services.errors import ConflictError
from app.services.instances import Instance
from app.services.records import Version
from app.services.tasks import Background
from app.store import Store
from app.workers import messages
from app.workers.cluster import Cluster, Device, all_down, first_healthy
from app.workers.errors import DeviceDownError
from app.workers.messages import Answer, Call, Ran

_CRASHES_BEFORE_SET_ASIDE = 3


@dataclass(frozen=True)
class Workers:
    cluster: Cluster
    background: Background


class Deployment:
    """Once retired it finishes its calls, and then frees its programs and its files."""

    def __init__(
        self,
        version: Version,
        source: GraphSource,
        cache_hit: bool,
        workers: Workers,
        store: Store,
        tiers: Sequence[Sequence[Device]] | None = None,
    ) -> None:
        """`tiers` are its primaries and then its spares. None leaves that to its options."""
        self._version = version
        self.source = source
        self.setup = version.setup
        self.program = workers.cluster.next_id()
        """Its number in every executor."""
        self.instances: dict[Device, Instance] = {}
        self.quotas: Mapping[Device, messages.Quota] = {}
        """Set before its first call."""
        self._cache_hit = cache_hit
        self._cluster, self._background = workers.cluster, workers.background
        self._given = tiers
        self._active: list[Instance] = []
        self._epoch = -1
        self._turn = 0
        self._last: Instance | None = None
        self._calls = 0
        self._on_closed: Callable[[], None] | None = None
        self._files = ExitStack()
        self._files.enter_context(store.holding({*version.files, *source.values}))

    @property
    def version(self) -> Version:
        return self._version

    def follow(self, version: Version) -> None:
        """Take up a change of the version that leaves its code and its setup as they are."""
        self._version, self._epoch = version, -1

    @property
    def loaded_on(self) -> list[str]:
        return [device.id for device, instance in self.instances.items() if instance.loaded]

    @property
    def set_aside(self) -> bool:
        return sum(each.crashes for each in self.instances.values()) >= _CRASHES_BEFORE_SET_ASIDE

    def tiers(self) -> Sequence[Sequence[Device]]:
        return self._given or placing.tiers(self._cluster, self._version)

    def on(self, device: Device) -> Instance:
        if device not in self.instances:
            opened = messages.Open(
                self.program,
                self.source,
                self.setup,
                self._cache_hit,
                self.setup.instances,
                self.quotas.get(device),
            )
            self.instances[device] = Instance(device, opened, self._background)
        return self.instances[device]

    def active(self) -> list[Instance]:
        """Those that get work now. They share the option `instances` among them."""
        if self._epoch != self._cluster.epoch:
            most = self.setup.instances
            devices = first_healthy(self.tiers())
            devices.sort(key=lambda d: (d not in self.instances, d.executor.programs))
            devices = devices[: 1 if placing.keeps_to_one(self._version) else most]
            self._active, self._epoch = list(map(self.on, devices)), self._cluster.epoch
            for index, instance in enumerate(self._active):
                instance.limit(most and len(range(index, most, len(devices))))
        return self._active

    def pick(self, among: Collection[Device] | None = None) -> Instance:
        """The least loaded of those that are ready. The others are made ready meanwhile."""
        instances = self.active() if among is None else self._within(among)
        if len(instances) == 1:
            return instances[0]
        if not instances:
            raise all_down(self.tiers() if among is None else [list(among)])
        ready = [each for each in instances if each.loaded]
        if not ready:
            return self._last if self._last and self._last in instances else instances[0]
        self._turn = start = (self._turn + 1) % len(ready)  # So that equals take turns.
        best = min(ready[start:] + ready[:start], key=lambda each: each.executor.load)
        for instance in instances if len(ready) < len(instances) else ():
            if not instance.loaded:
                instance.warm(again=best.executor.load > 0)
        return best

    def _tiers_within(self, among: Collection[Device] | None) -> list[list[Device]]:
        return [[d for d in tier if among is None or d in among] for tier in self.tiers()]

    def _within(self, among: Collection[Device]) -> list[Instance]:
        allowed = self._tiers_within(among)
        if not any(allowed):
            raise ConflictError(
                f"This run's regions or sequence are on {', '.join(map(str, among))}, and "
                f"{self._version.label} does not run there. Change its option device.",
                "wrong_device",
            )
        active = [each for each in self.active() if each.device in among]
        return active or [self.on(device) for device in first_healthy(allowed)[:1]]

    def near(self, device: Device, among: Collection[Device] | None) -> Instance | None:
        """Its instance on that device, unless its options or `among` rank another one higher."""
        if placing.keeps_to_one(self._version):
            best = [each.device for each in self.active() if among is None or each.device in among]
        else:
            best = first_healthy(self._tiers_within(among))
        return self.on(device) if device in best else None

    async def anywhere[Result](
        self,
        work: Callable[[Instance], Awaitable[Result]],
        among: Collection[Device] | None = None,
        first: Instance | None = None,
    ) -> Result:
        """Do `work` on an instance, and on another whenever its device goes down."""
        self._calls += 1
        try:
            while True:
                self._last = instance = first or self.pick(among)
                try:
                    return await work(instance)
                except DeviceDownError:
                    if instance.device.healthy:
                        raise
                    first = None
        finally:
            self._calls -= 1
            if self._on_closed:
                self._close_if_idle()

    def call(self, kind: type[Call], *arguments: Any) -> Awaitable[Ran | Answer]:
        """A run goes to the least loaded instance, and a question to the one that ran last."""
        first = None if kind is messages.Run else self.latest()
        return self.anywhere(lambda instance: instance.call(kind, *arguments), None, first)

    def latest(self) -> Instance:
        return self._last if self._last and self._last in self.active() else self.pick()

    async def load(self) -> None:
        """On every device that gets its work."""

        async def load(instance: Instance) -> None:
            with suppress(DeviceDownError):
                await instance.call(messages.Load)

        async def load_all(first: Instance) -> None:
            await first.call(messages.Load)  # The others may then find their code compiled.
            await asyncio.gather(*(load(each) for each in self.active() if each is not first))

        for instance in self.instances.values():
            instance.crashes = 0
        await self.anywhere(load_all)

    async def unload(self) -> None:
        await asyncio.gather(*(instance.unload() for instance in self.instances.values()))

    def retire(self, on_closed: Callable[[], None]) -> None:
        self._on_closed = on_closed
        self._close_if_idle()

    def _close_if_idle(self) -> None:
        if self._on_closed and not self._calls:
            self._files.callback(self._on_closed)
            self._on_closed, open_still = None, set(self.instances.values())

            def closed(instance: Instance | None) -> None:
                open_still.discard(instance)
                if not open_still:
                    self._files.close()

            for instance in self.instances.values():
                instance.retire(partial(closed, instance))
            closed(None)
