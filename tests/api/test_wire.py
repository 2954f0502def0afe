import asyncio

import pytest

from api.wire import Backlog, SizeLimit, read_body
from app.services.errors import BusyError


def test_bodies_that_arrive_together_are_bounded_but_a_lone_or_small_one_is_taken():
    limit = SizeLimit(1000, "the limit", Backlog(100))

    def arriving(*sizes, ends=True):
        messages = asyncio.Queue()
        for number, size in enumerate(sizes, 1):
            more = number < len(sizes) or not ends
            messages.put_nowait({"type": "http.request", "body": bytes(size), "more_body": more})
        return read_body(messages.get, {}, limit)

    async def receive_several():
        stalled = asyncio.create_task(arriving(80, ends=False))
        await asyncio.sleep(0)
        with pytest.raises(BusyError, match="MAX_QUEUED_BYTES"):
            await arriving(15, 15)
        assert len(await arriving(50)) == 50
        stalled.cancel()
        await asyncio.wait([stalled])
        assert len(await arriving(400, 400)) == 800

    asyncio.run(receive_several())
