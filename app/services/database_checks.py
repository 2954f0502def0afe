"""Checks that a file is an intact Graphkiln database, without changing it."""

import sqlite3
from contextlib import closing
from pathlib import Path

from app.workers.errors import is_disk_full

_REQUIRED_TABLES = {"alembic_version", "sessions", "graphs", "versions", "jobs"}
"""Every format has these."""


def find_database_problem(path: Path) -> str | None:
    """Return what is wrong with the database at `path`, which no other process may be writing."""
    file_bytes = path.stat().st_size
    if not file_bytes:
        return "it is empty"  # SQLite would take it for a new database, and delete its WAL.
    has_wal = Path(f"{path.resolve()}-wal").exists()
    # Neither mode checkpoints or deletes the WAL. `immutable` does not create one either.
    uri = f"{path.resolve().as_uri()}?{'mode=ro' if has_wal else 'immutable=1'}"
    try:
        with closing(sqlite3.connect(uri, uri=True)) as connection:
            (page_bytes,) = connection.execute("PRAGMA page_size").fetchone()
            if not has_wal and file_bytes % page_bytes:
                return f"its {file_bytes:,} bytes are not whole pages of {page_bytes:,} bytes"
            return _find_content_problem(connection)
    except (sqlite3.Error, UnicodeDecodeError) as error:
        if is_disk_full(error):
            raise
        return str(error)


def _find_content_problem(connection: sqlite3.Connection) -> str | None:
    tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
    if missing_tables := _REQUIRED_TABLES - tables:
        return f"it lacks Graphkiln's tables {sorted(missing_tables)}"
    (report,) = connection.execute("PRAGMA integrity_check(1)").fetchone()
    if report != "ok":
        return f"SQLite's integrity check reports: {' '.join(report.split())}"
    if violation := connection.execute("PRAGMA foreign_key_check").fetchone():
        return f"a row of the table {violation[0]} references a row that does not exist"
    return None
