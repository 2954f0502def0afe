import itertools

import pytest

from tests.live_server import SessionClient

_numbers = itertools.count()


@pytest.fixture
def session(server):
    """A session of the test's own on the shared server."""
    client = SessionClient(server, f"own-{next(_numbers)}")
    server.http.post("/api/v1/sessions", json={"name": client.name}).raise_for_status()
    yield client
    client.delete("", force=True).raise_for_status()
