"""Data folders that earlier releases wrote must open, whole, in this one."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.flow.client import FlowClient
from tests.folders.make import FUNCTIONS_DIRECTORY, SCALE_THEN_OFFSET, SESSION
from tests.live_server import LiveServer, eventually, expect_problem
from tests.oracle import assert_close_with_cancellation, normal
from tests.small_models import layered, scale

FOR_EVER = 10**10


@pytest.fixture(
    scope="module", params=sorted(Path(__file__).parent.glob("format-*")), ids=lambda p: p.name
)
def server(request, tmp_path_factory):
    data_dir = shutil.copytree(request.param, tmp_path_factory.mktemp("kept") / "data")
    retention = {"keep_results_seconds": FOR_EVER, "keep_jobs_seconds": FOR_EVER}
    with LiveServer(data_dir, functions_dir=FUNCTIONS_DIRECTORY, **retention) as live:
        live.format_name = request.param.name
        yield live


@pytest.fixture
def history_server(server):
    if server.format_name == "format-1":
        pytest.skip("format 1 was written without the session 'history'")
    return server


def list_jobs(server, **filters):
    return server.http.get("/api/v1/jobs", params=filters).json()["items"]


def get(server, path):
    return server.http.get(SESSION + path).raise_for_status().json()


def test_versions_keep_their_pin_options_and_weights(server):
    graph = server.graph("scale", "kept")
    assert graph.run(x=[[1, 2]]) == {"y": [[2, 4]]}
    newest = graph.post("/run?version=2", json={"inputs": {"x": [[1, 2]]}})
    assert newest.json() == {"outputs": {"y": [[3, 6]]}}
    options = graph.get().json()["options"]
    assert (options["gears"], options["precision"], options["max_variants"]) == (
        [1, 4],
        "strict",
        3,
    )
    assert server.graph("shift", "kept").run(x=[1, 2]) == {"y": [11, 22]}
    assert server.graph("pixels", "kept").run(x=[[[[2, 4, 6]]]]) == {"y": [[[[3]], [[2]], [[1]]]]}
    assert server.graph("broken", "kept").try_run(x=[[1, 2]]).is_client_error


def test_a_variable_keeps_what_runs_wrote(server):
    server.graph("sum", "kept").run(x=[1])
    assert get(server, "/variables/sum/data")["data"] == [5 + 2 + 1]


def test_regions_bases_and_streams_are_there(server):
    x = normal(3, 32)
    y = server.graph("layers", "kept").run(x=x.tolist())["y"]
    assert_close_with_cancellation(np.array(y, np.float32), layered(0)[1], x)
    (base,) = get(server, "/graphs/layers/memory-bases")["bases"]
    assert (base["region"], base["offset"], base["error"]) == ("scratch", 128, None)
    assert get(server, "/streams/ordered")["pending"] == 0


def test_a_flow_runs(server):
    response = server.http.post(f"{SESSION}/flows/twice/run", json={"inputs": {"x": [[1, 2]]}})
    assert response.json()["outputs"] == {"y": [[4, 8]]}


def test_results_are_kept_and_a_queued_run_runs(server):
    def jobs(kind):
        return list_jobs(server, session="kept", kind=kind)

    outputs = (server.http.get(f"/api/v1/jobs/{j['id']}/outputs?wait=true") for j in jobs("run"))
    assert [each.json()["outputs"]["y"] for each in outputs] == [[[6, 8]], [[2, 4]]]
    (verified,) = jobs("verify")
    assert server.http.get(f"/api/v1/jobs/{verified['id']}/verification").json()["matches"]


def list_version_numbers(client):
    return sorted(item["version"] for item in client.get("/versions").json()["items"])


def test_a_graph_does_not_reuse_the_number_of_a_deleted_version(history_server):
    graph = history_server.graph("scale", "history")
    assert list_version_numbers(graph) == [2, 3]
    assert graph.run(x=[[1, 2]]) == {"y": [[6, 12]]}
    graph.add(scale(10), compile=False)
    assert list_version_numbers(graph) == [2, 3, 5]


def test_a_flow_keeps_its_pin_history_and_files(history_server):
    flow = FlowClient(history_server.http, "offset", "history")
    assert flow.run(x=[[1, 2]]) == {"y": [[206, 212]]}
    first = flow.post("/run?version=1", json={"inputs": {"x": [[1, 2]]}})
    assert first.json()["outputs"] == {"y": [[106, 112]]}
    flow.add(SCALE_THEN_OFFSET)
    assert list_version_numbers(flow) == [1, 2, 3, 5]
    flow.delete("/pin").raise_for_status()
    assert flow.run(x=[[1, 2]]) == {"y": [[306, 312]]}


def test_folded_and_uncompiled_graphs_run(history_server):
    assert history_server.graph("folded", "history").run(x=[1, 2]) == {"y": [3, 10]}
    assert history_server.graph("uncompiled", "history").run(x=[[1, 2]]) == {"y": [[8, 16]]}


def test_a_failed_job_keeps_its_error(history_server):
    (job,) = list_jobs(history_server, session="history", graph="scale", kind="run")
    assert (job["state"], job["error"]["code"]) == ("failed", "invalid_shape")
    response = history_server.http.get(f"/api/v1/jobs/{job['id']}/outputs")
    expect_problem(response, 409, "no_outputs")


def test_the_job_of_a_deleted_graph_keeps_its_outputs(history_server):
    (job,) = list_jobs(history_server, session="history", graph="removed", kind="run")
    response = history_server.http.get(f"/api/v1/jobs/{job['id']}/outputs")
    assert response.json()["outputs"] == {"y": [[9 * len("removed"), 0]]}


def test_the_jobs_of_a_deleted_session_are_deleted_with_their_outputs(history_server):
    assert list_jobs(history_server, session="deleted") == []
    output = np.float32([9 * len("scale"), 0]).tobytes()
    original_files = Path(__file__).parent.glob(f"{history_server.format_name}/files/*")
    (digest,) = (path.name for path in original_files if output in path.read_bytes())
    eventually(lambda: digest not in history_server.stored_files())
