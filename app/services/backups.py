"""Copies a data folder, also while a server is using it. The copy is a data folder too."""

import shutil
import sqlite3
import tempfile
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from app import system
from app.errors import GraphkilnError
from app.integrity import DamagedFileError, verify_file
from app.services.data_directory import DATABASE_NAME
from app.services.database_checks import find_database_problem
from app.store import PENDING_DIRECTORY_NAME, files_kept, list_pending_files, list_stored_files
from app.workers.errors import is_disk_full


class BackupError(GraphkilnError):
    code = "backup_failed"


@dataclass(frozen=True)
class Backup:
    files: int
    bytes: int


def back_up(data_dir: Path, destination: Path) -> Backup:
    """It reads no table, so it copies a folder of any release. Compiled code is left out."""
    if not (data_dir / DATABASE_NAME).is_file():
        raise BackupError(f"{data_dir} is not a data folder: it has no {DATABASE_NAME}.")
    if not (data_dir / DATABASE_NAME).stat().st_size:  # Opening it would delete its WAL.
        raise BackupError(f"{data_dir / DATABASE_NAME} is damaged: it is empty.")
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise BackupError(f"{destination} is in the way. Name a new or empty folder.")
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            ".partial", destination.name, destination.parent
        ) as folder:
            copy = Path(folder) / "data"
            copy.mkdir(system.PRIVATE_DIRECTORY_MODE)
            result = _copy(data_dir, copy)
            copy.replace(destination)
        system.sync(destination.parent)
    except (OSError, sqlite3.Error, DamagedFileError) as error:
        raise BackupError(f"Cannot back up {data_dir} to {destination}: {error}") from error
    return result


def _copy(data_dir: Path, copy: Path) -> Backup:
    (copy / "files").mkdir(system.PRIVATE_DIRECTORY_MODE)
    (copy / DATABASE_NAME).touch(system.PRIVATE_FILE_MODE)
    # A file is stored before the row that names it, so the later listing has all that rows name.
    with files_kept(data_dir):
        initial_times = _read_modification_times(data_dir)
        pending = list_pending_files(data_dir)
        with (
            closing(_connect_to_source(data_dir / DATABASE_NAME)) as live,
            closing(sqlite3.connect(copy / DATABASE_NAME)) as snapshot,
        ):
            live.backup(snapshot)
        if problem := find_database_problem(copy / DATABASE_NAME):
            raise BackupError(f"{data_dir / DATABASE_NAME} is damaged: {problem}.")
        final_times = _read_modification_times(data_dir)
        copies = [_copy_file(data_dir / "files" / digest, copy / "files") for digest in final_times]
    # The snapshot may lack the rows of these. A server then deletes them, as it does after a crash.
    pending.update(digest for digest, _ in final_times.items() - initial_times.items())
    _write_markers(copy, pending)
    for path in (*copies, copy / DATABASE_NAME, copy / "files", copy):
        system.sync(path)
    return Backup(len(copies), sum(path.stat().st_size for path in (*copies, copy / DATABASE_NAME)))


def _read_modification_times(data_dir: Path) -> dict[str, int]:
    """Return the mtime of each stored file, which changes when its content is stored again."""
    digests = list_stored_files(data_dir)
    return {digest: (data_dir / "files" / digest).stat().st_mtime_ns for digest in digests}


def _write_markers(data_dir: Path, digests: set[str]) -> None:
    directory = data_dir / PENDING_DIRECTORY_NAME
    directory.mkdir(system.PRIVATE_DIRECTORY_MODE)
    for digest in digests:
        (directory / digest).touch(system.PRIVATE_FILE_MODE)
    system.sync(directory)


def _connect_to_source(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(path)
    try:
        connection.execute("PRAGMA schema_version")
    except sqlite3.Error as error:
        connection.close()
        if not is_disk_full(error):
            raise
        # There is no space for the WAL's index, so no server has it open. This keeps it in memory.
        connection = sqlite3.connect(path)
        connection.execute("PRAGMA locking_mode=EXCLUSIVE")
    return connection


def _copy_file(source: Path, folder: Path) -> Path:
    copy = folder / source.name
    shutil.copy2(source, copy)  # A tombstone holds only for a file that is older than it.
    copy.chmod(system.PRIVATE_FILE_MODE)
    verify_file(copy, "uploaded data or a result")
    return copy
