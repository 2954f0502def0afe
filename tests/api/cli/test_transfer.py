import json
import shutil
import zipfile

import numpy as np
import pytest
from typer.testing import CliRunner

from api.cli import main
from tests.live_server import SessionClient
from tests.small_models import with_external_weights


def command(server, *arguments):
    return CliRunner().invoke(main, [*map(str, arguments), "--url", server.url])


@pytest.fixture(scope="module")
def exported(server, tmp_path_factory):
    """y = x + w, with w in an external file, and x folded in from a variable."""
    session, file = SessionClient(server), tmp_path_factory.mktemp("export") / "shift.graphkiln"
    session.put("/variables/exported", dtype="bfloat16", data=[1, 2]).raise_for_status()
    model, weights = with_external_weights([10, 20], "parts/weights.data")
    options = {"read_variables": {"x": "exported"}, "fold_variables": ["exported"]}
    files = {"model": model, "external_data": ("parts/weights.data", weights)}
    graph = session.graph("shift")
    server.http.put(
        graph.path, files=files, data={"options": json.dumps(options)}
    ).raise_for_status()
    assert command(server, "export", "shift", file).exit_code == 0
    return file


def test_another_server_runs_an_imported_graph_without_compiling_it(exported, start_server):
    other = start_server()
    result = command(other, "import", exported, "--data-dir", other.data_dir)
    assert result.output == "shift: version 1 uses the exported code.\n"
    assert other.graph("shift").run() == {"y": [11, 22]}

    SessionClient(other).send("PUT", "/variables/exported", json.dumps({"data": [3, 4]}))
    result = command(other, "import", exported, "--data-dir", other.data_dir, "--name", "again")
    assert "keeps its value" in result.output
    assert other.graph("again").run() == {"y": [13, 24]}


def test_another_export_of_the_same_name_needs_a_name(exported, start_server, tmp_path):
    other, copy = start_server(), shutil.copy(exported, tmp_path / "copy.graphkiln")
    for file, exit_code in ((exported, 0), (copy, 2), (exported, 0)):
        result = command(other, "import", file, "--data-dir", other.data_dir)
        assert (result.exit_code, "--name" in result.output) == (exit_code, bool(exit_code))
    assert other.graph("shift").get("/versions").json()["total"] == 2


def test_a_graph_is_imported_into_a_new_folder_with_no_server_running(
    exported, start_server, tmp_path
):
    arguments = ["import", str(exported), "--data-dir", str(tmp_path / "data")]
    result = CliRunner(env={"GRAPHKILN_URL": None}).invoke(main, arguments)
    assert "version 1 uses the exported code" in result.output
    graph = start_server().graph("shift")
    assert graph.run() == {"y": [11, 22]}
    assert graph.get("/summary").json()["cache_hit"]


def test_a_file_that_is_not_a_sound_export_is_refused_and_writes_nothing(
    server, exported, tmp_path
):
    with zipfile.ZipFile(exported) as original, zipfile.ZipFile(tmp_path / "astray", "w") as copy:
        manifest = json.loads(original.read("manifest.json")) | {"cache": ["../outside"]}
        copy.writestr("manifest.json", json.dumps(manifest))
        copy.writestr("cache/../outside", "")
    (tmp_path / "cut").write_bytes(exported.read_bytes()[:200])
    np.savez(tmp_path / "tensors.npz", x=[1])
    for name, words in (("astray", "damaged"), ("cut", "not a whole"), ("tensors.npz", "not an")):
        result = command(server, "import", tmp_path / name, "--data-dir", server.data_dir)
        assert (result.exit_code, words in result.output) == (1, True), result.output
    assert not (server.data_dir / "outside").exists()
    assert command(server, "import", exported, "--data-dir", tmp_path).exit_code == 2


def test_a_failed_export_leaves_an_earlier_file_as_it_was(server, tmp_path):
    (tmp_path / "old").write_text("kept")
    assert command(server, "export", "no-such-graph", tmp_path / "old").exit_code == 4
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("old", "kept")]
