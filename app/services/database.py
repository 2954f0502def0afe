"""The SQLite database: checked and migrated at start, then used a transaction at a time."""

import asyncio
import sqlite3
from collections.abc import Callable, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, Connection, Engine, create_engine, event
from sqlalchemy.exc import DatabaseError
from sqlalchemy.orm import Session as Transaction

from app import system
from app.paths import MIGRATIONS
from app.services import file_references
from app.services.database_checks import find_database_problem
from app.services.disk_reserve import DiskReserve
from app.services.errors import StartError
from app.workers.errors import is_disk_full

__all__ = ["Database", "Transaction", "UnusableDatabaseError"]


class UnusableDatabaseError(StartError):
    def __init__(self, path: Path, problem: object) -> None:
        super().__init__(
            f"Cannot open the database {path}: {problem}. Nothing was deleted. Restore the "
            "database from a backup, or give an empty --data-dir."
        )


class Database:
    def __init__(self, path: Path) -> None:
        self.on_files_referenced: Callable[[Set[str]], None] = lambda _: None
        """Called on the database's thread with the digests that a transaction has committed."""
        self._referenced_files: set[str] = set()
        self._reserve = DiskReserve(path.with_suffix(".reserve"))
        self._engine = _engine(path, foreign_keys=True)
        event.listen(self._engine, "connect", self._install_triggers)
        try:
            self._open(path)
        except Exception as error:
            if not is_disk_full(error):
                raise
            with self._reserve.release():
                self._open(path)
        self._thread = ThreadPoolExecutor(1, "database")

    def run[Result](self, work: Callable[[Transaction], Result]) -> asyncio.Future[Result]:
        """Do `work` in a transaction, which is on the disk when the result arrives.

        If the disk is full, `work` is rolled back and called again.
        """
        return asyncio.get_running_loop().run_in_executor(self._thread, self._run, work)

    def close(self) -> None:
        self._thread.shutdown()
        self._engine.dispose()

    def _open(self, path: Path) -> None:
        if not path.exists():
            _create_database(path)
        elif problem := find_database_problem(path):
            raise UnusableDatabaseError(path, problem)
        else:
            _migrate(path)
        try:
            # The pool keeps this connection, and with it the space of the WAL's index.
            with self._engine.connect() as connection:
                self._page_bytes: int = connection.exec_driver_sql("PRAGMA page_size").scalar_one()
        except DatabaseError as error:
            raise _explain_open_error(path, error) from error.orig

    def _install_triggers(self, connection: sqlite3.Connection, _: object) -> None:
        file_references.install_triggers(connection, self._referenced_files.add)

    def _run[Result](self, work: Callable[[Transaction], Result]) -> Result:
        try:
            result, page_count = self._transact(work)
        except DatabaseError as error:
            if not is_disk_full(error):
                raise
            with self._reserve.release():
                result, page_count = self._transact(_reject_growth(work, error))
                self._truncate_wal()
        self._reserve.fit(page_count * self._page_bytes)
        return result

    def _transact[Result](self, work: Callable[[Transaction], Result]) -> tuple[Result, int]:
        """Commit `work`. Return its result and the database's page count."""
        self._referenced_files.clear()
        with Transaction(self._engine) as db, db.begin():
            result = work(db)
            cursor = db.connection().connection.cursor()  # The driver's own is much quicker.
            ((page_count,),) = cursor.execute("PRAGMA page_count").fetchall()
        self.on_files_referenced(self._referenced_files)
        return result, page_count

    def _truncate_wal(self) -> None:
        """Give the WAL's space back to the reserve. A failure leaves the WAL valid."""
        with suppress(sqlite3.OperationalError), closing(self._engine.raw_connection()) as pooled:
            pooled.cursor().execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()


def _reject_growth[Result](
    work: Callable[[Transaction], Result], disk_full: Exception
) -> Callable[[Transaction], Result]:
    """Wrap `work` to raise `disk_full` if it inserts rows and deletes none.

    Such transactions would use up the reserve, and leave nothing for deletions.
    """

    def checked_work(db: Transaction) -> Result:
        verbs: set[str] = set()

        @event.listens_for(db.connection(), "before_cursor_execute", named=True)
        def record_verb(statement: str, **_: object) -> None:
            verbs.add(statement.split(maxsplit=1)[0])

        result = work(db)
        db.flush()
        if "INSERT" in verbs and "DELETE" not in verbs:
            raise disk_full
        return result

    return checked_work


def _engine(path: Path, *, foreign_keys: bool) -> Engine:
    engine = create_engine(URL.create("sqlite", database=str(path)))

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: object) -> None:
        # The driver's own transactions leave out reads and changes of schema.
        connection.isolation_level = None
        for pragma in (
            "journal_mode=WAL",
            "synchronous=FULL",
            "temp_store=MEMORY",
            f"foreign_keys={foreign_keys}",
        ):
            connection.execute(f"PRAGMA {pragma}")

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        connection.exec_driver_sql("BEGIN")

    return engine


def _create_database(path: Path) -> None:
    """Create the database under another name, so that a crash cannot leave an empty one."""
    draft = path.with_suffix(".new")
    for suffix in ("", "-journal", "-wal", "-shm"):
        Path(f"{draft}{suffix}").unlink(missing_ok=True)
    draft.touch(system.PRIVATE_FILE_MODE)  # SQLite gives the WAL and its index the same mode.
    _migrate(draft)
    if Path(f"{draft}-wal").exists():  # Closing checkpoints, but does not report a failure.
        raise StartError(f"Cannot write the database {draft}. The disk may be full.")
    draft.replace(path)
    system.sync(path.parent)


def _migrate(path: Path) -> None:
    # Altering a table drops and recreates it, which with foreign keys on would delete its children.
    engine = _engine(path, foreign_keys=False)
    config = Config()
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    try:
        with engine.begin() as connection:
            config.attributes["connection"] = connection
            command.upgrade(config, "head")
    except CommandError as error:
        raise StartError(f"{path} is from a newer release; upgrade to open it. {error}") from error
    except DatabaseError as error:
        raise _explain_open_error(path, error) from error.orig
    finally:
        engine.dispose()


def _explain_open_error(path: Path, error: DatabaseError) -> Exception:
    return error if is_disk_full(error) else UnusableDatabaseError(path, error.orig)
