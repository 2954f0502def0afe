"""Helpers for tests that inspect or damage a data directory."""

import asyncio
import hashlib
from pathlib import Path

import numpy as np

from app.services.assembly import open_services
from app.settings import Settings
from app.store import list_stored_files
from app.workers.tensors import tensor_of
from tests.live_server import PATIENCE_SECONDS

FORMAT_4 = Path(__file__).parents[1] / "folders/format-4"


def compute_digest(content):
    return hashlib.sha256(content).hexdigest()


def flip_bit(path, offset=-1):
    """Change the file in place, as a fault of the disk would."""
    offset %= path.stat().st_size
    with path.open("r+b") as file:
        file.seek(offset)
        (byte,) = file.read(1)
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


def read_tree(directory):
    """Return the content of every file under `directory`, by its relative path."""
    files = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


def run_services(data_dir, action=None, *, wait_for_collection=True):
    """Open `data_dir` in this process, which is quicker than starting a server.

    Return the result of `action(services)`. With `wait_for_collection`, a garbage collection
    follows it, which the deletion of a variable's file shows.
    """

    async def run_action():
        settings = Settings(data_dir=data_dir)
        async with open_services(settings) as services, asyncio.timeout(PATIENCE_SECONDS):
            result = await action(services) if action else None
            if wait_for_collection:
                digest = await set_variable(services, "sentinel", -12345.5)
                await services.variables.delete("default", "sentinel", force=False)
                while digest in list_stored_files(data_dir):
                    await asyncio.sleep(0.02)
        return result

    return asyncio.run(run_action())


async def set_variable(services, name, value):
    """Return the digest of the variable's file."""
    array = np.float32([value])
    await services.variables.set("default", [tensor_of(name, array)])
    return compute_digest(array.tobytes())
