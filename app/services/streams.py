"""Streams: work that runs in order, across graphs, and stops at its first error."""

from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import partial

from app.services import rows
from app.services.catalog import Catalog, Edit
from app.services.errors import ConflictError
from app.services.holdings import Stream
from app.services.records import Failure, Page, Window, check_name
from app.services.turns import Turns
from app.workers.cluster import Device
from app.workers.errors import explained
from models.tables import StreamRow


@dataclass(frozen=True)
class StreamInfo:
    name: str
    pending: int
    error: Failure | None
    """The first since the last `synchronize`."""
    created_at: datetime
    device_id: str | None
    """Where it lives. None before its first run, and while that device is down."""


def turn_key(stream: Stream) -> Hashable:
    return ("stream", stream.id)


class Streams:
    def __init__(self, catalog: Catalog, turns: Turns) -> None:
        self._catalog = catalog
        self._turns = turns
        self._errors: dict[int, Failure] = {}
        self._homes: dict[str, dict[int, Device]] = {}
        """By session, and then by the stream's id."""
        catalog.subscribe(self._forget_deleted)

    def page(self, session: str, window: Window) -> Page[StreamInfo]:
        found = list(self._catalog.holdings(session).streams.values())
        return Page(window.of(found), len(found)).map(partial(self._describe, session))

    def get(self, session: str, name: str) -> StreamInfo:
        return self._describe(session, self._catalog.holdings(session).stream(name))

    def _describe(self, session: str, stream: Stream) -> StreamInfo:
        pending = len(self._turns.queues.get(turn_key(stream), ()))
        error, home = self._errors.get(stream.id), self.home(session, stream)
        return StreamInfo(stream.name, pending, error, stream.created_at, home.id if home else None)

    def home(self, session: str, stream: Stream) -> Device | None:
        device = self._homes.get(session, {}).get(stream.id)
        return device if device and device.healthy else None

    def settle(self, session: str, stream: Stream, device: Device) -> None:
        """A run of it goes there. A stream holds no state, so it leaves a device that is down."""
        if self.home(session, stream) is None:
            self._homes.setdefault(session, {})[stream.id] = device

    def _forget_deleted(self, edit: Edit) -> None:
        for session, holdings in edit.holdings.items():
            homes = self._homes.pop(session, None)
            if homes and holdings:
                kept = (stream.id for stream in holdings.streams.values())
                self._homes[session] = {key: homes[key] for key in kept if key in homes}

    async def create(self, session: str, name: str) -> StreamInfo:
        check_name("stream", name)

        def create(edit: Edit) -> Stream:
            owner = rows.session_row(edit.db, session)
            if all(row.name != name for row in owner.streams):
                owner.streams.append(StreamRow(name=name))
            edit.save_session(owner)
            return rows.read_holdings(owner).stream(name)

        return self._describe(session, await self._catalog.edit(create))

    async def delete(self, session: str, name: str, *, force: bool) -> None:
        """With `force`, the work that it already has still runs, in order."""
        stream = self._catalog.holdings(session).stream(name)
        if (pending := self._describe(session, stream).pending) and not force:
            raise ConflictError(
                f"The stream {name!r} has {pending} pending run(s). Synchronize it, or add "
                "?force=true.",
                "stream_in_use",
            )

        def delete(edit: Edit) -> None:
            owner = rows.session_row(edit.db, session)
            owner.streams = [row for row in owner.streams if row.id != stream.id]
            edit.save_session(owner)

        await self._catalog.edit(delete)
        if not pending:
            self._errors.pop(stream.id, None)

    async def synchronize(self, session: str, name: str) -> StreamInfo:
        """Wait for all work so far. Raises its first error, after which the stream works again."""
        stream = self._catalog.holdings(session).stream(name)
        with self._turns.take([turn_key(stream)]) as turn:
            await turn.wait()
            if error := self._errors.pop(stream.id, None):
                raise ConflictError(
                    f"Work in the stream {name!r} failed: {error.detail}", error.code
                )
        return self._describe(session, stream)

    @asynccontextmanager
    async def in_order(self, session: str, name: str | None) -> AsyncIterator[None]:
        """Do the block as a piece of this stream's work, if one is named."""
        if name is None:
            yield
            return
        stream = self._catalog.holdings(session).stream(name)
        with self._turns.take([turn_key(stream)]) as turn:
            await turn.wait()
            self.check_sound(stream)
            try:
                yield
            except Exception as error:
                self.fail(stream, Failure.of(explained(error)))
                raise

    def check_sound(self, stream: Stream) -> None:
        """Later work may need what the failed work should have written."""
        if error := self._errors.get(stream.id):
            raise ConflictError(
                f"Earlier work in the stream {stream.name!r} failed ({error.code}). POST its "
                "/synchronize to see why, and to go on.",
                "stream_failed",
            )

    def fail(self, stream: Stream, error: Failure) -> None:
        self._errors.setdefault(stream.id, error)
