"""Which stored files the database references, and which it has stopped referencing.

Triggers see every change of a column that names files, cascades included. A removed reference
leaves a tombstone in the same transaction. Only a tombstone shows that a file was deleted: a file
that the database does not know may belong to a newer copy of the database.
"""

import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from sqlalchemy import select, text
from sqlalchemy.orm import Session as Transaction

from models.tables import DeletedFileRow


@dataclass(frozen=True)
class _FileColumn:
    table: str
    name: str
    is_mapping: bool = False
    """Whether it holds a JSON object whose values are digests, rather than one digest."""

    def select_digests(self, row: str | None) -> str:
        """SQL for the `digest`s in a trigger's `row` (OLD or NEW), or in all rows if None."""
        column = f"{row or self.table}.{self.name}"
        sources = [] if row else [self.table]
        if self.is_mapping:
            sources, column = [*sources, f"json_each({column})"], "value"
        from_clause = f"FROM {', '.join(sources)}" if sources else ""
        return f"SELECT {column} AS digest {from_clause} WHERE {column} IS NOT NULL"


_FILE_COLUMNS = (
    _FileColumn("versions", "model_file"),
    _FileColumn("versions", "external_files", is_mapping=True),
    _FileColumn("variables", "file"),
    _FileColumn("flow_versions", "files", is_mapping=True),
    _FileColumn("jobs", "file"),
)


def install_triggers(connection: sqlite3.Connection, on_reference: Callable[[str], None]) -> None:
    """Write tombstones on `connection`, and call `on_reference` with each digest that it stores.

    The triggers are temporary, so a migration that recreates a table cannot lose them.
    """
    connection.create_function("on_reference", 1, on_reference)
    connection.create_function("get_time", 0, time.time)
    for column in _FILE_COLUMNS:
        for index, (event, body) in enumerate(_generate_triggers(column)):
            connection.execute(
                f"CREATE TEMP TRIGGER {column.table}_{column.name}_{index} "
                f"AFTER {event} ON main.{column.table} BEGIN {body} END"
            )


def _generate_triggers(column: _FileColumn) -> Iterator[tuple[str, str]]:
    """Yield the event and the body of each trigger for `column`."""
    added = f"SELECT on_reference(digest) FROM ({column.select_digests('NEW')});"
    removed = (
        f"INSERT INTO deleted_files SELECT digest, get_time() FROM ({column.select_digests('OLD')})"
        " WHERE true ON CONFLICT (digest) DO UPDATE SET deleted_at = excluded.deleted_at;"
    )
    yield "INSERT", added
    yield f"UPDATE OF {column.name}", f"{added} {removed}"
    yield "DELETE", removed


def read_referenced_files(db: Transaction) -> set[str]:
    query = " UNION ALL ".join(column.select_digests(None) for column in _FILE_COLUMNS)
    return set(db.scalars(text(query)))


def read_tombstones(db: Transaction) -> dict[str, float]:
    """Return the time at which each file last lost a reference. It may have others."""
    return dict(db.execute(select(DeletedFileRow.digest, DeletedFileRow.deleted_at)).all())


def delete_tombstones(db: Transaction, tombstones: Mapping[str, float]) -> None:
    """Delete these results of `read_tombstones`, except any that has been renewed since."""
    if tombstones:
        statement = text("DELETE FROM deleted_files WHERE digest = :digest AND deleted_at = :time")
        db.execute(statement, [{"digest": key, "time": value} for key, value in tombstones.items()])
