"""At start: compares the database with the stored files, which a restore may have put at odds."""

import uuid
from collections.abc import Set
from contextlib import suppress
from pathlib import Path

from sqlalchemy import select

from app import system
from app.services import file_references
from app.services.data_directory import DATABASE_NAME, ID_FILE_NAME
from app.services.database import Transaction
from app.services.errors import StartError
from app.services.tasks import logger
from app.store import Store, list_stored_files
from models.tables import DataDirectoryRow

_MAX_LOGGED_FILES = 20


def reconcile_files(db: Transaction, store: Store, data_dir: Path) -> None:
    """Log what only one side has, and delete no file. Raise StartError for another's database."""
    stored = list_stored_files(data_dir)
    referenced = file_references.read_referenced_files(db)
    tombstones = file_references.read_tombstones(db)
    # A file that is newer than its tombstone was stored again, under a newer copy of the database.
    outdated = {
        digest: tombstones[digest]
        for digest in stored & tombstones.keys()
        if store.path(digest).stat().st_mtime > tombstones[digest]
    }
    file_references.delete_tombstones(db, outdated)
    unknown = (
        stored - referenced - (tombstones.keys() - outdated.keys()) - store.get_pending_files()
    )
    _check_directory_id(db, data_dir, has_unknown_files=bool(unknown))
    _log_files("are not in the database, which may be older than they are, and are kept", unknown)
    _log_files("are in the database but missing", referenced - stored)


def _check_directory_id(db: Transaction, data_dir: Path, *, has_unknown_files: bool) -> None:
    """The database and a file beside it hold the same id. One that lacks it takes the other's."""
    id_file = data_dir / ID_FILE_NAME
    directory_id = id_file.read_text(errors="replace").strip() if id_file.exists() else ""
    database_id = db.scalar(select(DataDirectoryRow.id))
    if database_id is None:
        database_id = directory_id or uuid.uuid4().hex
        db.add(DataDirectoryRow(id=database_id))
    if directory_id == database_id:
        return
    if directory_id and has_unknown_files:
        raise StartError(
            f"{data_dir / DATABASE_NAME} is the database of another data directory. Nothing was "
            f"deleted. Restore this directory's own, or delete {id_file} to use this database."
        )
    with suppress(OSError):  # On a full disk, a later start writes it.
        id_file.touch(system.PRIVATE_FILE_MODE)
        id_file.write_text(f"{database_id}\n")


def _log_files(predicate: str, digests: Set[str]) -> None:
    if digests:
        names = " ".join(f"files/{digest}" for digest in sorted(digests)[:_MAX_LOGGED_FILES])
        ellipsis = " ..." if len(digests) > _MAX_LOGGED_FILES else ""
        logger.warning("%d stored file(s) %s: %s%s", len(digests), predicate, names, ellipsis)
