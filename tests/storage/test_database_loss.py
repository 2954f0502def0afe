"""A damaged, missing, foreign or outdated database never costs a stored file."""

import asyncio
import os
import shutil
import sqlite3
from contextlib import ExitStack, closing

import msgspec
import pytest
from sqlalchemy import delete, update

from app.services import backups, file_references
from app.services.database import Database
from app.services.database_checks import find_database_problem
from app.services.errors import StartError
from app.store import Store, files_kept, list_stored_files
from app.workers.tensors import value_of
from models.tables import JobRow, SessionRow
from tests.live_server import SessionClient
from tests.small_models import scale
from tests.storage.directories import (
    FORMAT_4,
    compute_digest,
    flip_bit,
    read_tree,
    run_services,
    set_variable,
)

PAGE_BYTES = 4096


def execute_script(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def replace_with_foreign_schema(path):
    path.unlink()
    execute_script(path, "CREATE TABLE invoices (total)")


def truncate_beside_wal(path):
    os.truncate(path, 0)
    path.with_suffix(".db-wal").write_bytes(b"the only copy of recent commits")


def damage_table_page(path):
    with closing(sqlite3.connect(path)) as connection:
        query = "SELECT rootpage FROM sqlite_master WHERE name = 'nodes'"
        (page_number,) = connection.execute(query).fetchone()
    flip_bit(path, (page_number - 1) * PAGE_BYTES)


DAMAGES = {
    "empty": lambda path: os.truncate(path, 0),
    "empty beside a WAL": truncate_beside_wal,
    "one byte": lambda path: os.truncate(path, 1),
    "header only": lambda path: os.truncate(path, 100),
    "half of the pages": lambda path: os.truncate(path, 12 * PAGE_BYTES),
    "last byte cut": lambda path: os.truncate(path, path.stat().st_size - 1),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "missing": lambda path: path.unlink(),
    "foreign schema": replace_with_foreign_schema,
    "damaged page": damage_table_page,
    "dangling row": lambda path: execute_script(path, "UPDATE versions SET graph_id = -id"),
}


@pytest.fixture
def data_dir(tmp_path):
    return shutil.copytree(FORMAT_4, tmp_path / "data")


@pytest.mark.parametrize("damage", DAMAGES)
def test_an_unusable_database_is_refused_and_no_file_changes(data_dir, damage):
    DAMAGES[damage](data_dir / "graphkiln.db")
    before = read_tree(data_dir)
    with pytest.raises(StartError, match=r"graphkiln\.db.*Restore"):
        run_services(data_dir)
    assert read_tree(data_dir) | {"lock": b""} == before | {"lock": b""}


@pytest.mark.parametrize("column", ["external_files", "signature"])
def test_a_row_that_does_not_decode_is_refused(data_dir, column):
    execute_script(data_dir / "graphkiln.db", f"UPDATE versions SET {column} = '{{]'")
    with pytest.raises(StartError, match=r"graphkiln\.db.*Restore"):
        run_services(data_dir)
    assert list_stored_files(data_dir) == list_stored_files(FORMAT_4)


def test_the_database_of_another_directory_is_refused(data_dir, tmp_path):
    for directory in (data_dir, tmp_path / "other"):
        run_services(directory, wait_for_collection=False)
    before = list_stored_files(data_dir)
    shutil.copy(tmp_path / "other/graphkiln.db", data_dir)
    with pytest.raises(StartError, match="another data directory"):
        run_services(data_dir)
    assert list_stored_files(data_dir) == before


def test_an_older_database_loses_no_file_but_still_deletes_its_own(start_server, tmp_path, caplog):
    server = start_server()
    database_path, session = server.data_dir / "graphkiln.db", SessionClient(server)
    server.graph("old").add(scale(2), compile=False)
    server.graph("uploaded-twice").add(scale(3), compile=False)
    with files_kept(server.data_dir):  # The backup gets the tombstone of a file that returns.
        session.delete("/graphs/uploaded-twice").raise_for_status()
        backups.back_up(server.data_dir, tmp_path / "backup")
    server.graph("uploaded-twice").add(scale(3), compile=False)
    server.graph("new").add(scale(4), compile=False)
    session.put("/variables/new", data=[5]).raise_for_status()
    server.process.kill()
    server.process.wait()
    all_files = server.stored_files()
    (newest := tmp_path / "newest").mkdir()
    for path in server.data_dir.glob("graphkiln.db*"):
        shutil.move(path, newest)

    async def list_graphs(services):
        return [graph.name for graph in services.catalog.graphs("default")]

    shutil.copy(tmp_path / "backup/graphkiln.db", database_path)
    for _ in range(2):
        caplog.clear()
        assert run_services(server.data_dir, list_graphs) == ["old"]
        assert server.stored_files() == all_files
        assert compute_digest(scale(4)) in caplog.text

    async def delete_old_graph(services):
        await services.graphs.delete("default", "old", force=False)
        return value_of(await services.variables.read("default", "new")).tolist()

    shutil.copytree(newest, server.data_dir, dirs_exist_ok=True)
    assert run_services(server.data_dir, delete_old_graph) == [5]
    assert server.stored_files() == all_files - {compute_digest(scale(2))}


def test_a_restart_collects_what_a_crash_left(start_server):
    server = start_server()
    for name, factor in (("kept", 2), ("shares-a-file", 2), ("deleted", 3)):
        server.graph(name).add(scale(factor), compile=False)
    with files_kept(server.data_dir):
        for name in ("shares-a-file", "deleted"):
            server.graph(name).delete().raise_for_status()
        server.process.kill()
        server.process.wait()
    with ExitStack() as resources:
        Store(server.data_dir).add([b"stored, but no row was committed"], resources)
    (server.data_dir / "files/notes.txt").touch()

    run_services(server.data_dir)
    assert server.stored_files() == {compute_digest(scale(2)), "notes.txt"}


def test_a_restored_backup_collects_files_that_its_snapshot_missed(tmp_path, monkeypatch, caplog):
    data_dir, backup_dir = tmp_path / "data", tmp_path / "backup"

    async def write_during_backup(services):
        loop = asyncio.get_running_loop()

        def write_after_snapshot(path):
            for name, value in (("stored-again", 1), ("new", 3)):
                asyncio.run_coroutine_threadsafe(set_variable(services, name, value), loop).result()
            return find_database_problem(path)

        monkeypatch.setattr(backups, "find_database_problem", write_after_snapshot)
        with files_kept(data_dir), ExitStack() as resources:
            await set_variable(services, "kept", 1)
            digest = await set_variable(services, "kept", 2)
            Store(data_dir).add([b"its row commits after the snapshot"], resources)
            await asyncio.to_thread(backups.back_up, data_dir, backup_dir)
        return digest

    kept_digest = run_services(data_dir, write_during_backup, wait_for_collection=False)
    assert len(list_stored_files(backup_dir)) == 4
    run_services(backup_dir)
    assert list_stored_files(backup_dir) == {kept_digest}
    assert "not in the database" not in caplog.text


def test_every_kind_of_reference_is_seen_and_leaves_a_tombstone(data_dir):
    def delete_everything(db):
        referenced = file_references.read_referenced_files(db)
        db.execute(delete(SessionRow))
        db.execute(update(JobRow).values(file=None))
        assert file_references.read_referenced_files(db) == set()
        return referenced, file_references.read_tombstones(db).keys()

    async def run_transaction(database):
        return await database.run(delete_everything)

    with closing(Database(data_dir / "graphkiln.db")) as database:
        referenced, tombstones = asyncio.run(run_transaction(database))
    assert referenced <= tombstones
    # The backup has the empty inputs of a finished verify job, which no row names any more.
    assert tombstones == list_stored_files(data_dir) - {compute_digest(msgspec.msgpack.encode([]))}
