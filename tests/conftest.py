"""Fixtures that give tests a real server."""

import contextlib
import itertools
import os

import pytest

from tests.live_server import LiveServer

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Or else each server and worker would compile all its source.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

_graph_numbers = itertools.count()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One server with default settings, shared by all tests that leave it in good health."""
    with LiveServer(tmp_path_factory.mktemp("server") / "data") as live:
        yield live


@pytest.fixture
def graph(server):
    """A name that no graph has yet on the shared server."""
    return server.graph(f"graph-{next(_graph_numbers)}")


@pytest.fixture
def start_server(tmp_path):
    """Starts servers of the test's own, all on one data folder."""
    with contextlib.ExitStack() as stack:
        yield lambda **settings: stack.enter_context(LiveServer(tmp_path / "data", **settings))
