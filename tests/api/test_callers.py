import re

import httpx
import pytest

from tests.live_server import GraphClient, LiveServer, expect_problem
from tests.small_models import scale

INPUTS = {"inputs": {"x": [[1, 2]]}}
RUNNING_SUM = b"""<ir_version: 10, opset_import: ["" : 21]>
g (float[1] x, float[1] before) => (float[1] after, float[1] y) {
    after = Add(x, before)
    y = Identity(after)
}"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    data_dir = tmp_path_factory.mktemp("callers") / "data"
    with LiveServer(data_dir, token="main", run_tokens="first, second") as live:
        live.http.headers["authorization"] = "Bearer main"
        live.graph("g").add(scale())
        yield live


@pytest.fixture(scope="module")
def runners(server):
    def client(token):
        headers = {"authorization": f"Bearer {token}"}
        return httpx.Client(base_url=server.url, headers=headers, timeout=60, trust_env=False)

    with client("first") as first, client("second") as second:
        yield first, second


def test_a_run_token_reaches_only_runs_signatures_and_jobs(server, runners):
    paths = server.http.get("/openapi.json").json()["paths"]
    calls = [(method, path) for path in paths for method in paths[path]]
    calls += [("get", path) for path in ("/", "/jobs", "/openapi.json", "/v2/models/stats")]
    reached = {
        f"{method} {path.rpartition('/')[2]}"
        for method, path in calls
        if runners[0].request(method, re.sub(r"{\w+}", "1", path)).status_code != 403
    }
    assert reached == {
        *("get v2", "get live", "get ready", "get {model}", "get {version}", "get config"),
        *("get {graph}", "get {job}", "get events", "get outputs"),
        *("post infer", "post run", "post runs", "post cancel"),
    }
    assert runners[0].post("/login", data={"token": "first"}).status_code == 401


def test_a_run_token_runs_and_reads_only_its_own_results(server, runners):
    first, second = runners
    graph = GraphClient(first, "default", "g")
    assert graph.run(x=[[1, 2]]) == {"y": [[2, 4]]}
    own, foreign = (g.post("/runs", json=INPUTS).json()["id"] for g in (graph, server.graph("g")))
    for client in (first, server.http):
        outputs = client.get(f"/api/v1/jobs/{own}/outputs?wait=true")
        assert outputs.json() == {"outputs": {"y": [[2, 4]]}}
    for client, job in ((second, own), (first, foreign)):
        for method, suffix in (
            ("GET", ""),
            ("GET", "/outputs"),
            ("GET", "/events"),
            ("POST", "/cancel"),
        ):
            expect_problem(
                client.request(method, f"/api/v1/jobs/{job}{suffix}"), 404, "job_not_found"
            )


def test_a_run_token_cannot_use_shared_streams(runners):
    response = GraphClient(runners[0], "default", "g").post("/runs", json=INPUTS | {"stream": "s"})
    expect_problem(response, 403, "run_only", "streams")


def test_equal_sequence_ids_of_two_run_tokens_do_not_mix(server, runners):
    zero = {"dtype": "float32", "shape": [1], "data": [0]}
    assert server.http.put("/api/v1/sessions/default/variables/sum", json=zero).is_success
    options = {"read_variables": {"before": "sum"}, "write_variables": {"after": "sum"}}
    server.graph("sum").add(RUNNING_SUM, options)

    def add(client, amount, **flags):
        body = {"inputs": {"x": [amount]}, "sequence_id": "talk", **flags}
        return GraphClient(client, "default", "sum").post("/run", json=body).json()["outputs"]["y"]

    assert [add(client, n, sequence_start=True) for n, client in enumerate(runners, 1)] == [
        [1],
        [2],
    ]
    assert [add(client, 10) for client in runners] == [[11], [12]]
