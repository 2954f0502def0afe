import asyncio
from contextlib import closing

import pytest

from app.errors import GraphkilnError
from app.services.catalog import Catalog
from app.services.database import Database
from app.services.sessions import Sessions
from app.workers.cluster import Cluster


def test_failed_listener_fails_the_edit_and_later_listeners_still_run(tmp_path):
    def raise_error(edit):
        raise OSError("no descriptor is left")

    async def create_session(database):
        catalog = Catalog(database, {}, Cluster())
        catalog.subscribe(raise_error)
        catalog.subscribe(lambda edit: seen_sessions.extend(edit.sessions))
        await Sessions(catalog).create("research", {})

    seen_sessions = []
    with (
        closing(Database(tmp_path / "graphkiln.db")) as database,
        pytest.raises(GraphkilnError, match="no descriptor is left") as raised,
    ):
        asyncio.run(create_session(database))
    assert raised.value.code == "change_not_applied"
    assert seen_sessions == ["research"]
