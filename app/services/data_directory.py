"""Takes a data directory for one server: locks it, checks that it is one, and makes it private."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from app import system
from app.services.errors import StartError
from app.services.tasks import logger
from app.store import PENDING_DIRECTORY_NAME

DATABASE_NAME = "graphkiln.db"
ID_FILE_NAME = "graphkiln.id"

_SUBDIRECTORIES = ("files", "incoming", "cache", PENDING_DIRECTORY_NAME)
_DATABASE_COMPANIONS = (f"{DATABASE_NAME}-wal", f"{DATABASE_NAME}-shm", ID_FILE_NAME)
_OWN_NAMES = {DATABASE_NAME, *_DATABASE_COMPANIONS, *_SUBDIRECTORIES, "graphkiln.reserve", "lock"}
_SHARED_BITS = stat.S_IRWXG | stat.S_IRWXO


@contextmanager
def lock_data_directory(directory: Path) -> Iterator[None]:
    """Create `directory` if need be. Raise StartError if this server cannot use it."""
    try:
        directory.mkdir(system.PRIVATE_DIRECTORY_MODE, parents=True, exist_ok=True)
        _check_database_exists(directory)
        lock = system.try_lock(directory / "lock")
    except OSError as error:
        raise StartError(f"Cannot use {directory} as the data folder: {error.strerror}.") from None
    if lock is None:
        raise StartError(
            f"Another server is using {directory}. Stop it, or give another --data-dir."
        )
    try:
        _restrict_permissions(directory)
        yield
    finally:
        os.close(lock)


def _check_database_exists(directory: Path) -> None:
    """Without a database, other content is someone else's or shows that the database was lost."""
    if (directory / DATABASE_NAME).exists():
        return
    for name in (*_SUBDIRECTORIES, *_DATABASE_COMPANIONS):
        path = directory / name
        if any(path.iterdir()) if path.is_dir() else path.exists():
            raise StartError(
                f"{path} has data, but there is no {DATABASE_NAME} beside it. Restore the "
                "database, or give an empty --data-dir."
            )


def _restrict_permissions(directory: Path) -> None:
    """Make the server's entries private, and `directory` too unless others have a use for it."""
    names = {path.name for path in directory.iterdir()} - {"lost+found"}
    paths = [directory / name for name in names & _OWN_NAMES]
    status = directory.stat()
    if names <= _OWN_NAMES and status.st_uid == os.geteuid() and not status.st_mode & stat.S_ISVTX:
        paths.append(directory)
    for path in paths:
        try:
            _make_private(path)
        except OSError as error:
            logger.warning("Cannot make %s private: %s.", error.filename, error.strerror)


def _make_private(path: Path) -> None:
    """Remove the access of group and others from `path`, and from what they could reach in it."""
    mode = path.stat().st_mode
    if not mode & _SHARED_BITS:
        return
    path.chmod(stat.S_IMODE(mode) & ~_SHARED_BITS)
    for child in path.iterdir() if stat.S_ISDIR(mode) else ():
        if not child.is_symlink():
            _make_private(child)
