"""A node's copies of stored files, with agents that are called directly instead of through Ray."""

import asyncio
from contextlib import ExitStack
from inspect import isawaitable
from pathlib import Path
from types import SimpleNamespace

import pytest

from app.store import Store
from app.workers.remote.agent import Agent, Claim
from app.workers.remote.files import Mirror
from tests.storage.directories import flip_bit


class LocalAgent:
    """Like an actor's handle: `remote` returns an awaitable, and awaits those that it is given."""

    def __getattr__(self, name):
        async def call(*arguments):
            return getattr(Agent(), name)(*[await a if isawaitable(a) else a for a in arguments])

        return SimpleNamespace(remote=call)


@pytest.mark.parametrize("damaged_side", ["server", "node"])
def test_storing_a_file_again_repairs_the_nodes_copy(tmp_path, damaged_side):
    store, agent = Store(tmp_path), LocalAgent()
    mirror = Mirror(agent, tmp_path / "files", agent, Claim("a", str(tmp_path / "node"), None, []))

    def store_content():
        with ExitStack() as stack:
            return store.path(*store.add([b"weights"], stack))

    def copy_to_node(path):
        return Path(asyncio.run(mirror.stored(str(path))))

    original = store_content()
    flip_bit(original if damaged_side == "server" else copy_to_node(original))
    assert copy_to_node(original).read_bytes() != b"weights"
    copy = copy_to_node(store_content())
    assert copy.read_bytes() == b"weights"
    assert not (copy.stat().st_mode | copy.parent.stat().st_mode) & 0o077
