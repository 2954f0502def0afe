import asyncio
from contextlib import closing

import pytest

from app.services import janitor
from app.services.database import Database
from app.settings import Settings
from app.store import Store


@pytest.mark.parametrize("turns", range(4))
def test_a_stop_is_not_lost_when_it_comes_with_a_wake(tmp_path, turns):
    class Bell(asyncio.Event):
        async def wait(self):
            waiting.set()
            return await super().wait()

    async def stops(database):
        worker = janitor.Janitor(database, Store(tmp_path), Settings(data_dir=tmp_path))
        worker._woken = Bell()
        task = asyncio.create_task(worker.work())
        await waiting.wait()
        worker.wake()
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task], timeout=10)
        return task.cancelled()

    waiting = asyncio.Event()
    with closing(Database(tmp_path / "db")) as database:
        assert asyncio.run(stops(database))
