import os
import subprocess
import sys
from pathlib import Path

import pytest

from app.services.backups import BackupError, back_up
from app.services.database import Database
from app.store import Store, files_kept
from tests.live_server import LiveServer
from tests.small_models import scale


def test_a_backup_of_a_running_server_serves_its_graphs(server, graph, tmp_path):
    graph.add(scale(5))
    program = Path(sys.executable).parent / "graphkiln"
    subprocess.run(
        [program, "backup", tmp_path / "copy", "--data-dir", server.data_dir], check=True
    )
    assert not (tmp_path / "copy/cache").exists()
    with LiveServer(tmp_path / "copy") as restored:
        assert restored.graph(graph.name).run(x=[[1, 2]]) == {"y": [[5, 10]]}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data/files").mkdir(parents=True)
    Database(tmp_path / "data/graphkiln.db").close()
    (tmp_path / "data/files" / ("0" * 64)).write_text("not what its name says")
    return tmp_path / "data"


def test_a_damaged_file_fails_the_backup_and_leaves_no_copy(folder):
    with pytest.raises(BackupError, match="damaged"):
        back_up(folder, folder.parent / "copy")
    assert list(folder.parent.iterdir()) == [folder]


@pytest.mark.parametrize("size", [0, 8192])
def test_a_truncated_database_fails_the_backup(folder, size):
    os.truncate(folder / "graphkiln.db", size)
    with pytest.raises(BackupError, match=r"it is empty|malformed"):
        back_up(folder, folder.parent / "copy")


def test_a_backup_overwrites_nothing(folder):
    with pytest.raises(BackupError, match="in the way"):
        back_up(folder, folder.parent)


def test_no_file_is_swept_while_a_backup_reads(folder):
    store = Store(folder)
    with files_kept(folder):
        store.delete({"0" * 64})
    assert any((folder / "files").iterdir())
    store.delete({"0" * 64})
    assert not any((folder / "files").iterdir())
