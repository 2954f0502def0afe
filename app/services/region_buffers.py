"""The memory behind one region: a file that the server keeps, or an executor's allocation."""

import asyncio
import mmap
import os
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from app import system
from app.services.holdings import PINNED, Region, device_of
from app.services.tasks import logger
from app.workers import messages
from app.workers.cluster import Device
from app.workers.device_names import HOME_CPU
from app.workers.executors import Executor
from app.workers.wiring import Span

_COPY_CHUNK_BYTES = 4 << 20


class RegionBuffer:
    """Reads as zeros, or takes over the file of a `predecessor` that it can extend in place.

    A file never shrinks, since an abandoned run may still have its end mapped.
    """

    def __init__(
        self, session: str, region: Region, predecessor: "RegionBuffer | None" = None
    ) -> None:
        self.session, self.region = session, region
        self.is_being_replaced = False
        self._devices: set[Device] = set()
        self._transfers: set[asyncio.Future[None]] = set()
        self._descriptor: int | None = None
        self._extends_predecessor = False
        file = None
        with ExitStack() as resources:
            if device_of(region.device) == HOME_CPU:
                self._descriptor = descriptor = self._open_file(predecessor)
                resources.callback(os.close, descriptor)
                file = system.descriptor_path(descriptor), os.fstat(descriptor).st_ino
            self._resources = resources.pop_all()
        self.notice = messages.OpenRegion(region.id, region.name, region.bytes, file)

    def _open_file(self, predecessor: "RegionBuffer | None") -> int:
        size = self.region.bytes
        if not predecessor or predecessor._descriptor is None or predecessor.region.bytes > size:
            return system.anonymous_file(size)
        os.ftruncate(predecessor._descriptor, size)
        self._extends_predecessor = True
        return os.dup(predecessor._descriptor)

    def close(self) -> None:
        self._descriptor = None
        self._resources.close()

    def pin_if_requested(self) -> None:
        if self.region.device != PINNED or self._descriptor is None:
            return
        try:
            mapping = mmap.mmap(self._descriptor, self.region.bytes)
            system.pin_memory(self._resources.enter_context(mapping))
        except OSError as error:
            logger.warning("Cannot pin the region %r: %s", self.region.name, error.strerror)

    def open_on(self, devices: Iterable[Device]) -> None:
        for device in set(devices) - self._devices:
            self._devices.add(device)
            device.executor.open_region(self.notice)
            self._resources.callback(device.executor.close_region, self.region.id)

    @property
    def is_lost(self) -> bool:
        return any(device.executor.has_lost(self.region.id) for device in self._devices)

    @property
    def has_content(self) -> bool:
        """False if it was lost, or if its device has never been available."""
        if self._descriptor is not None:
            return True
        return not self.is_lost and any(device.healthy for device in self._devices)

    async def transfer(self, device: Device, kind: type[messages.Call], *arguments: Any) -> Any:
        """Read or write through the executor of `device`, which orders that with the runs."""
        finished = asyncio.Future[None]()
        self._transfers.add(finished)
        try:
            return await device.executor.ask(kind, *arguments)
        finally:
            self._transfers.remove(finished)
            finished.set_result(None)

    async def wait_for_transfers(self) -> None:
        if self._transfers:
            await asyncio.wait(self._transfers)

    async def copy_from(self, source: "RegionBuffer") -> None:
        """Copy the bytes that fit. A buffer without a file must be open on its device."""
        size = 0 if self._extends_predecessor else min(self.region.bytes, source.region.bytes)
        for start in range(0, size, _COPY_CHUNK_BYTES):
            end = min(start + _COPY_CHUNK_BYTES, size)
            await self._write_chunk(start, await source._read_chunk(start, end))

    async def _read_chunk(self, start: int, end: int) -> bytes:
        await asyncio.sleep(0)  # A copy between two files would otherwise block the event loop.
        if self._descriptor is not None:
            return os.pread(self._descriptor, end - start, start)
        span = Span(self.region.id, start, end)
        content: bytes = await self._get_executor().ask(messages.ReadRegion, span)
        return content

    async def _write_chunk(self, start: int, content: bytes) -> None:
        if self._descriptor is None:
            span = Span(self.region.id, start, start + len(content))
            await self._get_executor().ask(messages.WriteRegion, span, memoryview(content))
        elif content != bytes(len(content)):  # Pages that were never written stay unallocated.
            with open(self._descriptor, "r+b", closefd=False) as file:
                file.seek(start)
                file.write(content)

    def _get_executor(self) -> Executor:
        return next(iter(self._devices)).executor
