"""A server for the length of one command, on a data folder that no other server is using."""

import json
import os
import secrets
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from api.cli.client import Client, connected
from api.cli.terminal import fail
from app import system

_ANNOUNCEMENT = "Serving on "


def is_served(data_dir: Path) -> bool:
    if not (data_dir / "lock").exists():
        return False
    lock = system.try_lock(data_dir / "lock")
    if lock is not None:
        os.close(lock)
    return lock is None


@contextmanager
def own_server(data_dir: Path) -> Iterator[Client]:
    """It listens on a free port of loopback, with a token that nobody else has."""
    token = secrets.token_hex()
    program = [sys.executable, "-P", "-c", "from api.cli import main; main()"]
    with subprocess.Popen(
        [*program, "serve", "--host", "127.0.0.1", "--port", "0", "--data-dir", str(data_dir)],
        env=os.environ | {"GRAPHKILN_TOKEN": token, "GRAPHKILN_LOG_FORMAT": "json"},
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=partial(system.die_with_parent, os.getpid()),
    ) as server:
        assert server.stderr
        reader = threading.Thread(target=server.stderr.read)  # so that its log never fills the pipe
        try:
            url = _address(server.stderr)
            reader.start()
            with connected(url) as client:
                client.http.headers["authorization"] = f"Bearer {token}"
                yield client
        finally:
            server.terminate()
            if reader.is_alive():
                reader.join()


def _address(log: IO[str]) -> str:
    """A server that cannot start says why, and ends."""
    lines = []
    for line in log:
        message: str = json.loads(line)["message"] if line.startswith("{") else line.strip()
        if message.startswith(_ANNOUNCEMENT):
            break
        lines.append(message)
    else:
        fail(" ".join(lines) or "The server ended before it listened.")
    return message.removeprefix(_ANNOUNCEMENT).split()[0]
