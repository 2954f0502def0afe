"""A node's copies of the server's files, and of code that another node has compiled."""

import asyncio
import contextlib
import uuid
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from app.runtime.jit import digest_of
from app.workers.remote.agent import FUNCTIONS, SCRATCH, STORED, Claim

_PIECE_BYTES = 16 << 20


class Place(NamedTuple):
    agent: Any
    path: Path


async def copy(source: Place, destination: Place, scratch: Path) -> None:
    """From one agent straight to the other. Raises FileNotFoundError."""
    size = await source.agent.size.remote(str(source.path))
    if size is None:
        raise FileNotFoundError(source.path)
    unfinished = str(scratch / f"{uuid.uuid4().hex}.part")
    try:
        for offset in range(0, max(size, 1), _PIECE_BYTES):
            piece = source.agent.read.remote(str(source.path), offset, _PIECE_BYTES)
            final = str(destination.path) if offset + _PIECE_BYTES >= size else None
            appended = destination.agent.append.remote(unfinished, piece, final)
            await appended
    except BaseException:
        destination.agent.remove.remote(unfinished)
        raise


class Mirror:
    """Each file is brought once, and stays for as long as the server has it."""

    def __init__(self, home_agent: Any, store: Path, agent: Any, claim: Claim) -> None:
        self._home_agent, self._store, self._agent = home_agent, store, agent
        self._folder = Path(claim.folder)
        self.scratch = self._folder / SCRATCH
        self._there = {self._folder / STORED / name for name in claim.stored}
        self._source_stamps: dict[Path, tuple[int, int]] = {}
        """The inode and ctime of the server's file when each stored copy was made or checked."""
        self._locks: weakref.WeakValueDictionary[Path, asyncio.Lock] = weakref.WeakValueDictionary()

    async def stored(self, path: str) -> str:
        """The node's path for a file of the server's store. Its reader reports a missing file."""
        source, destination = Path(path), self._folder / STORED / Path(path).name
        with contextlib.suppress(FileNotFoundError):
            status = source.stat()
            stamp = status.st_ino, status.st_ctime_ns
            # Uploading a file again replaces the server's, and must repair the node's copy too.
            if self._source_stamps.get(destination) != stamp:
                await self._forget_if_damaged(destination)
                await self._bring(source, destination)
                self._source_stamps[destination] = stamp
        return str(destination)

    async def _forget_if_damaged(self, path: Path) -> None:
        async with self._locks.setdefault(path, asyncio.Lock()):
            if path in self._there and not await self._agent.is_intact.remote(str(path)):
                self._there.discard(path)

    async def module(self, path: str) -> str:
        """The node's path for a function's module, which comes with all else in its folder."""
        source = Path(path).parent
        listing = await asyncio.to_thread(lambda: sorted(_listing(source)))
        folder = self._folder / FUNCTIONS / digest_of(listing)
        for name, *_ in listing:
            await self._bring(source / name, folder / name)
        return str(folder / Path(path).name)

    async def _bring(self, source: Path, path: Path) -> Path:
        if path not in self._there:
            async with self._locks.setdefault(path, asyncio.Lock()):
                if path not in self._there:
                    origin = Place(self._home_agent, source)
                    await copy(origin, Place(self._agent, path), self.scratch)
                    self._there.add(path)
        return path

    async def sweep(self) -> None:
        for path in [each for each in self._there if each.parent == self._folder / STORED]:
            if not (self._store / path.name).exists():
                async with self._locks.setdefault(path, asyncio.Lock()):
                    self._there.discard(path)
                    self._source_stamps.pop(path, None)
                    await self._agent.remove.remote(str(path))


def _listing(folder: Path) -> Iterable[tuple[str, int, int]]:
    for path in folder.rglob("*"):
        name = path.relative_to(folder)
        hidden = any(part.startswith(".") or part == "__pycache__" for part in name.parts)
        if not hidden and path.is_file():
            yield str(name), path.stat().st_size, path.stat().st_mtime_ns
