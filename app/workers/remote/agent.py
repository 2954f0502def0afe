"""On a node: the actor that has its folder. While it answers, the node is a member."""

import itertools
import os
import shutil
import socket
import time
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import ray

from app import system
from app.integrity import DamagedFileError, verify_file
from app.runtime.jit import compiler_digest, digest_of, source_digest
from app.settings import Settings
from app.workers.messages import WorkerConfig
from app.workers.nodes import worker_config
from app.workers.remote.lifetime import end_with_raylet

STORED, FUNCTIONS, SCRATCH = "files", "functions", "scratch"
"""Beside its cache, a node's folder has these."""

_HANDOVER_SECONDS = 10


@dataclass(frozen=True)
class Claim:
    name: str
    folder: str
    config: WorkerConfig
    stored: list[str]
    """The server's files that it has from before."""


@cache
def release_digest() -> str:
    """Equal where workers speak the same messages and compile the same code."""
    return digest_of(source_digest("workers"), compiler_digest())


class Agent:
    """Ray calls it on several threads."""

    def release(self) -> str:
        return release_digest()

    def claim(self, server: WorkerConfig, cores: int) -> Claim:
        """What belongs to the machine comes from its own settings, and the rest from the server."""
        settings = Settings()
        folder = _locked_folder(settings.data_dir)
        for name in (FUNCTIONS, SCRATCH):
            shutil.rmtree(folder / name, ignore_errors=True)
        for name in (STORED, SCRATCH):
            (folder / name).mkdir(system.PRIVATE_DIRECTORY_MODE, exist_ok=True)
        own = worker_config(settings)
        config = replace(
            own,
            cache_dir=str(folder / "cache"),
            threads=settings.threads or min(cores, system.usable_cores()) or None,
            max_run_seconds=server.max_run_seconds,
            max_nodes=server.max_nodes,
            compile_limits=replace(own.compile_limits, seconds=server.compile_limits.seconds),
        )
        name = settings.node_name or f"{socket.gethostname()}:{folder}"
        return Claim(name, str(folder), config, [path.name for path in (folder / STORED).iterdir()])

    def live(self) -> None:
        """Never returns, so its failure tells the server that the node is gone."""
        end_with_raylet()

    def size(self, path: str) -> int | None:
        try:
            return Path(path).stat().st_size
        except FileNotFoundError:
            return None

    def is_intact(self, path: str) -> bool:
        try:
            verify_file(Path(path), "a copy of the server's file")
        except DamagedFileError:
            return False
        return True

    def read(self, path: str, offset: int, size: int) -> bytes:
        with Path(path).open("rb") as file:
            file.seek(offset)
            return file.read(size)

    def append(self, unfinished: str, content: bytes, path: str | None) -> None:
        """With `path`, this is the last piece, and the file takes that name."""
        Path(unfinished).parent.mkdir(system.PRIVATE_DIRECTORY_MODE, parents=True, exist_ok=True)
        Path(unfinished).touch(system.PRIVATE_FILE_MODE)
        with Path(unfinished).open("ab") as file:
            file.write(content)
        if path:
            system.sync(Path(unfinished))
            Path(path).parent.mkdir(system.PRIVATE_DIRECTORY_MODE, parents=True, exist_ok=True)
            Path(unfinished).replace(path)

    def remove(self, path: str) -> None:
        Path(path).unlink(missing_ok=True)


def _locked_folder(data_dir: Path) -> Path:
    """Nodes that share a machine and a data folder each take a folder of their own in it."""
    me = ray.get_runtime_context().get_node_id().encode()
    for number in itertools.count(1):
        folder = data_dir / ("node" if number == 1 else f"node-{number}")
        data_dir.mkdir(system.PRIVATE_DIRECTORY_MODE, parents=True, exist_ok=True)
        folder.mkdir(system.PRIVATE_DIRECTORY_MODE, exist_ok=True)
        deadline = time.monotonic() + _HANDOVER_SECONDS
        while (lock := system.try_lock(folder / "lock")) is None:
            # The agent of a server that has just stopped may take a moment to end.
            if (folder / "lock").read_bytes() != me or time.monotonic() > deadline:
                break
            time.sleep(0.1)
        else:
            os.write(lock, me)
            break
    return folder
