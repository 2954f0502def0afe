"""Clears away old jobs, expired outputs, deleted files, and files that were never committed."""

import asyncio
import contextlib
import time

from app.runtime.cache import CompileCache
from app.services import file_references, job_table
from app.services.catalog import Edit
from app.services.database import Database, Transaction
from app.services.tasks import logger
from app.services.unused_code import UnusedCode
from app.settings import Settings
from app.store import Store
from app.workers.errors import explained

_LONGEST_REST_SECONDS = 300
_SHORTEST_REST_SECONDS = 0.2
_RETRY_SECONDS = 1


class Janitor:
    def __init__(self, database: Database, store: Store, settings: Settings) -> None:
        self._database = database
        self._store = store
        self._settings = settings
        self._woken = asyncio.Event()
        cache = CompileCache(settings.cache_dir, settings.cache_bytes)
        self._unused_code = UnusedCode(cache, settings.data_dir)

    def wake(self) -> None:
        self._woken.set()

    def follow_edit(self, edit: Edit) -> None:
        self._unused_code.track(edit)
        if edit.graphs or edit.holdings:
            self.wake()

    async def work(self) -> None:
        keep = self._settings.keep_results_seconds, self._settings.keep_jobs_seconds
        while True:
            self._woken.clear()
            started, timeout = time.monotonic(), _LONGEST_REST_SECONDS
            try:
                self._unused_code.evict_if_disk_is_low()
                await self._database.run(self._expire)
                if not await self._collect_files():
                    timeout = _RETRY_SECONDS
            except Exception as error:
                logger.warning("Cleaning up failed: %s", explained(error).detail)
            # However often it is woken, it takes at most a tenth of the database's time.
            await asyncio.sleep(max(_SHORTEST_REST_SECONDS, 9 * (time.monotonic() - started)))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(timeout, *keep)):
                    await self._woken.wait()

    def _expire(self, db: Transaction) -> None:
        now, settings = time.time(), self._settings
        job_table.expire(db, now - settings.keep_results_seconds, now - settings.keep_jobs_seconds)

    async def _collect_files(self) -> bool:
        """Return False if a file that is to be deleted is still in use."""
        tombstones, in_use = await self._database.run(self._delete_files)
        await asyncio.to_thread(self._store.sync_removals)
        if handled := {digest: tombstones[digest] for digest in tombstones.keys() - in_use}:
            await self._database.run(lambda db: file_references.delete_tombstones(db, handled))
        return not in_use

    def _delete_files(self, db: Transaction) -> tuple[dict[str, float], set[str]]:
        """Return the tombstones, and the unreferenced files that could not be deleted yet."""
        # On the database's thread, so no row comes to name a file between the read and the delete.
        tombstones = file_references.read_tombstones(db)
        candidates = tombstones.keys() | self._store.get_pending_files()
        referenced = file_references.read_referenced_files(db) if candidates else set()
        self._store.confirm(candidates & referenced)
        return tombstones, self._store.delete(candidates - referenced)
