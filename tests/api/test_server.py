"""Starting, stopping and restarting."""

import shutil
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from tests.live_server import environment, eventually, expect_problem, serve_command
from tests.small_models import scale


def refusal(data_dir, **settings):
    ended = subprocess.run(
        serve_command(data_dir), env=environment(**settings), capture_output=True, text=True
    )
    assert ended.returncode == 1
    assert "Traceback" not in ended.stderr
    return ended.stderr


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_after_a_kill_nothing_is_lost_no_worker_is_left_and_jobs_run_again(start_server):
    server = start_server()
    server.http.post("/api/v1/sessions", json={"name": "s", "options": {"max_variants": 3}})
    server.graph("kept", "s").add(scale(2), {"load_at_start": True})
    server.graph("late").add(scale(3), compile=False)
    # An executor that is frozen while it imports has not yet tied its life to the server's.
    assert server.graph("kept", "s").run(x=[[1, 2]]) == {"y": [[2, 4]]}
    with server.paused("_main") as workers:
        compile_job = server.graph("late").post("/compile").json()
        run_job = server.graph("kept", "s").post("/runs", json={"inputs": {"x": [[1, 2]]}}).json()
        server.process.kill()
        eventually(lambda: all(map(has_ended, workers)))

    server = start_server()
    kept = server.graph("kept", "s")
    assert (kept.state, kept.get().json()["options"]["max_variants"]) == ("loaded", 3)
    assert kept.get("/summary").json()["cache_hit"]
    assert server.job(compile_job)["state"] == "succeeded"
    outputs = server.http.get(f"/api/v1/jobs/{run_job['id']}/outputs?wait=true")
    assert outputs.json() == {"outputs": {"y": [[2, 4]]}}


def test_a_stop_answers_the_requests_under_way_and_a_lost_cache_is_rebuilt(start_server):
    server = start_server()
    graph = server.graph("g")
    graph.add(scale())
    with ThreadPoolExecutor() as pool, server.paused("executor"):
        under_way = pool.submit(graph.run, x=[[1, 2]])
        server.await_waiting(graph, 1)
        server.process.terminate()
        own = psutil.Process(server.process.pid)
        eventually(lambda: all(c.status != psutil.CONN_LISTEN for c in own.net_connections()))
    assert under_way.result() == {"y": [[2, 4]]}
    assert server.process.wait() == 0

    shutil.rmtree(server.data_dir / "cache")
    graph = start_server().graph("g")
    assert graph.run(x=[[1, 2]]) == {"y": [[2, 4]]}
    assert not graph.get("/summary").json()["cache_hit"]


def test_a_graph_from_another_compiler_is_rebuilt_at_start(start_server):
    server = start_server()
    first = server.graph("g").add(scale())["job"]
    server.process.terminate()
    server.process.wait()
    with closing(sqlite3.connect(server.data_dir / "graphkiln.db")) as database, database:
        database.execute("UPDATE versions SET build = json_set(build, '$.compiler', 'older')")

    graph = start_server().graph("g")
    eventually(lambda: not graph.get().json()["needs_rebuild"])
    assert graph.get().json()["job"]["id"] != first["id"]


def test_old_outputs_and_jobs_are_cleared_away(start_server):
    server = start_server(keep_results_seconds=0.1, keep_jobs_seconds=2)
    graph = server.graph("g")
    graph.add(scale())
    model_only = server.stored_files()
    job = server.job(graph.post("/runs", json={"inputs": {"x": [[1, 2]]}}).json())
    eventually(lambda: server.stored_files() == model_only)
    assert server.http.get(f"/api/v1/jobs/{job['id']}/outputs").status_code == 404
    eventually(lambda: server.http.get("/api/v1/jobs").json()["total"] == 0)
    expect_problem(server.http.get(f"/api/v1/jobs/{job['id']}"), 404, "job_not_found")
    assert graph.run(x=[[1, 2]]) == {"y": [[2, 4]]}


def test_a_second_server_on_one_data_folder_is_refused(server):
    assert "Another server is using" in refusal(server.data_dir)


def test_a_folder_with_files_but_no_database_is_left_alone(tmp_path):
    (tmp_path / "files").mkdir()
    (tmp_path / "files/thesis").write_text("years of work")
    assert "no graphkiln.db" in refusal(tmp_path)
    assert (tmp_path / "files/thesis").exists()


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"host": "0.0.0.0"}, "needs a token"), ({"threads": "many"}, "GRAPHKILN_THREADS")],
)
def test_bad_settings_are_refused_before_anything_starts(tmp_path, settings, words):
    assert words in refusal(tmp_path / "data", **settings)
    assert not (tmp_path / "data").exists()
