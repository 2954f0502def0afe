"""Regions: a session's named blocks of memory, each on one device.

The server keeps those in its own machine's memory, and executors map them. Any other lies with
its device's executor.
"""

import asyncio
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from datetime import UTC, datetime

from sqlalchemy import select

from app import system
from app.errors import LimitError, OptionError
from app.services import base_rules, rows
from app.services.catalog import Catalog, Edit
from app.services.deployments import Deployments
from app.services.errors import ConflictError, TooLargeError
from app.services.holdings import PINNED, Region, device_of, memory_type_of
from app.services.records import Base, Page, Version, Window, check_name
from app.services.region_buffers import RegionBuffer
from app.services.turns import Turns
from app.workers import messages
from app.workers.cluster import Cluster, Device
from app.workers.device_names import CPU, GPU, HOME_CPU, is_one_device
from app.workers.errors import StateLostError
from app.workers.wiring import Span
from models.tables import RegionRow, SessionRow

_MOST_REGIONS = 4096


@dataclass(frozen=True)
class RegionInfo:
    name: str
    bytes: int
    device: str
    memory_type: str
    created_at: datetime
    used_by: list[str]
    """The graphs that have a memory base in it."""
    device_id: str
    lost: bool
    """Whether its content went with its executor. It cannot be read until it is PUT again."""


class Regions:
    def __init__(self, catalog: Catalog, deployments: Deployments, cluster: Cluster) -> None:
        self._catalog = catalog
        self._deployments = deployments
        self._cluster = cluster
        self._open: dict[int, RegionBuffer] = {}
        self._uncommitted: dict[int, RegionBuffer] = {}
        self._last_id = 0
        """Ids are assigned here, so that a region has its memory before it has its row."""
        self._turns = Turns()
        """By session and name. A replacement or a deletion holds its turn until it is over."""
        self.tensors: Counter[Span] = Counter()
        """Those of the runs that have not ended."""
        catalog.subscribe(self._follow)
        cluster.subscribe(self._announce)

    def page(self, session: str, window: Window) -> Page[RegionInfo]:
        found = list(self._catalog.holdings(session).regions.values())
        return Page(window.of(found), len(found)).map(lambda each: self._describe(session, each))

    def get(self, session: str, name: str) -> RegionInfo:
        return self._describe(session, self._catalog.holdings(session).region(name))

    def _describe(self, session: str, region: Region) -> RegionInfo:
        users = sorted({version.graph for version, _ in self.bases_in(session, region)})
        lost = any(device.executor.has_lost(region.id) for device in self._reaching(region))
        return RegionInfo(
            *(region.name, region.bytes, region.device, memory_type_of(region.device)),
            *(region.created_at, users, device_of(region.device), lost),
        )

    def _reaching(self, region: Region) -> list[Device]:
        own, devices = device_of(region.device), self._cluster.devices.values()
        return [d for d in devices if d.id == own or (own == HOME_CPU and d.node.number == 0)]

    def common_devices(self, regions: Collection[Region]) -> list[Device]:
        """Those whose runs can have tensors in all of these."""
        devices = list(self._cluster.devices.values())
        for region in regions:
            self._device(region.device)
            devices = [device for device in self._reaching(region) if device in devices]
        if not devices:
            places = ", ".join(f"{r.name!r} is on {device_of(r.device)}" for r in regions)
            raise ConflictError(f"A run's regions must be on one device: {places}.", "wrong_device")
        return devices

    def _device(self, named: str) -> Device:
        return self._cluster.device(device_of(named))

    def bases_in(self, session: str, region: Region) -> list[tuple[Version, Base]]:
        versions = (graph.serving for graph in self._catalog.graphs(session))
        return [(v, base) for v in versions for base in v.bases if base.held.region == region.id]

    @contextmanager
    def using(self, spans: Collection[Span]) -> Iterator[None]:
        for buffer in (self._open[span.region] for span in spans):
            if buffer.is_being_replaced:
                raise ConflictError(
                    f"The region {buffer.region.name!r} is being resized or moved. Send the run "
                    "again when that PUT has been answered.",
                    "region_in_use",
                )
        self.tensors.update(spans)
        try:
            yield
        finally:
            self.tensors -= Counter(spans)

    async def create(self, session: str, name: str, size: int, device: str) -> RegionInfo:
        """Asking again only accepts a loss. Other settings replace a region that is not in use
        with one that has the bytes which still fit; if that fails, the old one stays as it is."""
        check_name("region", name)
        device = _checked_device(device)
        with ExitStack() as cleanup:
            await cleanup.enter_context(self._turns.take([(session, name)])).wait()
            home = self._device(device)
            known = self._catalog.holdings(session).regions.get(name)
            old = self._open[known.id] if known else None
            if old and (old.region.bytes, old.region.device) == (size, device):
                home.executor.open_region(old.notice)
                return self._describe(session, self._catalog.holdings(session).region(name))
            if old:
                self._check_no_runs(old.region)
                old.is_being_replaced = True
                cleanup.callback(setattr, old, "is_being_replaced", False)
                await old.wait_for_transfers()
            self._last_id += 1
            created_at = known.created_at if known else datetime.now(UTC)
            region = Region(self._last_id, name, size, device, created_at)
            cleanup.callback(self._discard_uncommitted, region.id)
            await self._prepare_buffer(session, region, old)

            # A commit outlives a cancelled caller, so the cleanup must wait for it.
            commit = asyncio.create_task(self._commit(session, region, home, cleanup.pop_all()))
        return self._describe(session, await asyncio.shield(commit))

    async def _prepare_buffer(self, session: str, region: Region, old: RegionBuffer | None) -> None:
        """Allocate the memory of `region`, and give it the content of `old`."""
        device = self._device(region.device)
        others = [b.region for b in self._open.values() if b is not old]
        size = region.bytes + sum(r.bytes for r in others if device_of(r.device) == device.id)
        _check_budget(device, size)
        if old and (users := self._describe(session, old.region).used_by):
            raise _create_bases_error(users, region.name)
        if region.device == PINNED:
            await asyncio.to_thread(_try_pinning, region.bytes)
        try:
            buffer = self._uncommitted[region.id] = RegionBuffer(session, region, old)
        except OSError as error:
            raise LimitError(
                f"The system refuses {region.bytes:,} bytes for the region {region.name!r}: "
                f"{error.strerror}.",
                "out_of_memory",
            ) from None
        if not (old and old.has_content):
            return
        if device.id != HOME_CPU:
            if device_of(old.region.device) == device.id:
                advice = ' That includes the old size, which is copied. Move it to "cpu" first.'
                _check_budget(device, size + old.region.bytes, advice)
            buffer.open_on([device])
        await buffer.copy_from(old)
        if buffer.is_lost:
            raise StateLostError(
                f"The executor of the device {device} ended while the region {region.name!r} was "
                "copied to it. PUT the region again."
            )

    async def _commit(
        self, session: str, region: Region, device: Device, cleanup: ExitStack
    ) -> Region:
        def replace_row(edit: Edit) -> Region:
            owner = rows.session_row(edit.db, session)
            _remove(edit, owner, region.name, force=False)
            others = edit.db.execute(select(RegionRow.device, RegionRow.bytes)).all()
            used = sum(n for at, n in others if device_of(at) == device.id)
            _check_budget(device, region.bytes + used)
            if len(others) >= _MOST_REGIONS:
                raise TooLargeError(f"A server may have up to {_MOST_REGIONS:,} regions.")
            fields = asdict(region) | {"created_at": region.created_at.timestamp()}
            owner.regions.append(RegionRow(**fields))
            edit.save_session(owner)
            return rows.read_holdings(owner).region(region.name)

        with cleanup:
            return await self._catalog.edit(replace_row)

    def _discard_uncommitted(self, region_id: int) -> None:
        if buffer := self._uncommitted.pop(region_id, None):
            buffer.close()

    def _check_no_runs(self, region: Region) -> None:
        if count := sum(n for span, n in self.tensors.items() if span.region == region.id):
            raise ConflictError(
                f"Runs that have not ended have {count} tensor(s) in the region {region.name!r}.",
                "region_in_use",
            )

    async def delete(self, session: str, name: str, *, force: bool) -> None:
        """`force` removes the memory bases in it, and fails the runs that wait to use it."""
        with self._turns.take([(session, name)]) as turn:
            await turn.wait()
            region = self._catalog.holdings(session).region(name)
            if not force:
                self._check_no_runs(region)
            await self._catalog.edit(
                lambda edit: _remove(edit, rows.session_row(edit.db, session), name, force=force)
            )

    async def _get_buffer(self, session: str, name: str) -> RegionBuffer:
        """Wait for any replacement under way, which could lose a write to the old buffer."""
        with self._turns.take([(session, name)]) as turn:
            await turn.wait()
            return self._open[self._catalog.holdings(session).region(name).id]

    async def read(
        self, session: str, name: str, offset: int, size: int | None, most: int
    ) -> bytes:
        buffer = await self._get_buffer(session, name)
        region = buffer.region
        span = _span(region, offset, max(region.bytes - offset, 0) if size is None else size)
        if span.end - span.start > most:
            raise TooLargeError(
                f"One call reads up to {most:,} bytes (GRAPHKILN_MAX_REQUEST_BYTES). Read the "
                "region in parts, with ?offset= and ?bytes=."
            )
        content: bytes = await buffer.transfer(
            self._device(region.device), messages.ReadRegion, span
        )
        return content

    async def write(self, session: str, name: str, offset: int, content: bytes) -> None:
        buffer = await self._get_buffer(session, name)
        region = buffer.region
        span = _span(region, offset, len(content))
        for version, base in self.bases_in(session, region):
            if base.whole.overlaps(span) and self._deployments.is_loaded(version):
                raise ConflictError(
                    f"The data ({span}) overlaps the {base.kind} memory of the loaded graph "
                    f"{version.graph!r} ({base.whole}). Write elsewhere, or unload the graph.",
                    "range_in_use",
                )
        await buffer.transfer(
            self._device(region.device), messages.WriteRegion, span, memoryview(content)
        )

    def _follow(self, edit: Edit) -> None:
        for session, holdings in edit.holdings.items():
            wanted = {region.id: region for region in holdings.regions.values()} if holdings else {}
            for number, buffer in list(self._open.items()):
                if buffer.session == session and number not in wanted:
                    self._open.pop(number).close()
            for number in wanted.keys() - self._open.keys():
                self._last_id = max(self._last_id, number)
                prepared = self._uncommitted.pop(number, None)
                buffer = self._open[number] = prepared or RegionBuffer(session, wanted[number])
                buffer.pin_if_requested()
                buffer.open_on(self._reaching(buffer.region))

    def _announce(self) -> None:
        for buffer in self._open.values():
            buffer.open_on(self._reaching(buffer.region))


def _check_budget(device: Device, size: int, advice: str = "") -> None:
    if size > device.budget_bytes:
        setting = "GPU_MEMORY_SHARE" if device.is_gpu else "MEMORY_BUDGET_BYTES"
        raise LimitError(
            f"With this one, regions would take {size:,} bytes, and the budget of the device "
            f"{device} is {device.budget_bytes:,} (GRAPHKILN_{setting}).{advice}",
            "exceeds_budget",
        )


def _span(region: Region, offset: int, size: int) -> Span:
    span = Span(region.id, offset, offset + size)
    base_rules.check_fits("The data", span, region.name, region.bytes)
    return span


def _checked_device(given: str) -> str:
    device = {"host": CPU, GPU: f"{GPU}:0"}.get(given, given)
    if device not in (CPU, PINNED) and not is_one_device(device):
        raise OptionError(
            'The device of a region is "cpu", "pinned", "cuda:N" or a logical id such as "1:0", '
            f"not {device!r:.60}."
        )
    return device


def _try_pinning(size: int) -> None:
    try:
        with system.map_memory(size) as mapping:
            system.pin_memory(mapping)
    except OSError as error:
        raise LimitError(
            f"The system will not pin {size:,} more bytes ({error.strerror}). Raise `ulimit -l`.",
            "cannot_pin",
        ) from None


def _create_bases_error(graphs: list[str], region: str) -> ConflictError:
    return ConflictError(
        f"The graphs {graphs} have memory bases in the region {region!r}. DELETE those first, or "
        "delete the region with ?force=true.",
        "region_in_use",
    )


def _remove(edit: Edit, owner: SessionRow, name: str, *, force: bool) -> None:
    users = [graph for graph in owner.graphs if any(b.region.name == name for b in graph.bases)]
    if users and not force:
        raise _create_bases_error([graph.name for graph in users], name)
    for graph in users:
        graph.bases = [base for base in graph.bases if base.region.name != name]
        edit.save(graph)
    owner.regions = [row for row in owner.regions if row.name != name]
    edit.save_session(owner)
