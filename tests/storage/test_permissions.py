"""No other user can read a data directory, whatever the umask."""

import os
import shutil
import stat

import pytest

from app.services.backups import back_up
from app.services.data_directory import lock_data_directory
from tests.small_models import layered
from tests.storage.directories import FORMAT_4


@pytest.fixture(autouse=True)
def permissive_umask():
    previous = os.umask(0o022)
    yield
    os.umask(previous)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def find_shared_paths(directory):
    return [path for path in (directory, *directory.rglob("*")) if get_mode(path) & 0o077]


def test_a_premade_directory_its_content_and_its_backup_are_private(start_server, tmp_path):
    (tmp_path / "data").mkdir()
    server = start_server()
    graph = server.graph("g")
    graph.add(layered(0)[0])
    server.job(graph.post("/runs", json={"inputs": {"x": [[0] * 32]}}).json())
    assert (server.data_dir / "graphkiln.db-wal").exists()
    assert find_shared_paths(server.data_dir) == []

    (tmp_path / "backup").mkdir()
    back_up(server.data_dir, tmp_path / "backup")
    assert find_shared_paths(tmp_path / "backup") == []


@pytest.fixture
def shared_directory(tmp_path):
    directory = shutil.copytree(FORMAT_4, tmp_path / "data")
    for path in (directory, *directory.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)
    return directory


def test_an_existing_directory_becomes_private(shared_directory):
    with lock_data_directory(shared_directory):
        assert find_shared_paths(shared_directory) == []


def test_other_files_and_their_directory_keep_their_modes(shared_directory, tmp_path):
    (notes := shared_directory / "notes.txt").touch()
    (outside := tmp_path / "outside.txt").touch()
    (link := shared_directory / "files/link").symlink_to(outside)
    with lock_data_directory(shared_directory):
        assert set(find_shared_paths(shared_directory)) == {shared_directory, notes, link}
    assert [get_mode(path) for path in (shared_directory, notes, outside)] == [0o755, 0o644, 0o644]


def test_another_users_directory_keeps_its_mode(shared_directory, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: shared_directory.stat().st_uid + 1)
    with lock_data_directory(shared_directory):
        assert find_shared_paths(shared_directory) == [shared_directory]
