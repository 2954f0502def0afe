import json

from tests.live_server import expect_problem
from tests.small_models import scale

JOBS = "/api/v1/jobs"


def queue_run(graph, x):
    response = graph.post("/runs", json={"inputs": {"x": x}})
    assert response.status_code == 202
    return response.json()


def test_events_follow_a_compile_to_its_end(server, graph):
    graph.add(scale(201), compile=False)
    with server.paused("compiler"):
        job = graph.post("/compile").json()
        assert graph.post("/compile").json()["id"] == job["id"]
        assert graph.state == "compiling"
        stream = server.http.send(
            server.http.build_request("GET", f"{JOBS}/{job['id']}/events"), stream=True
        )
        lines = stream.iter_lines()
        first = next(lines)
    events = [json.loads(line[5:]) for line in (first, *lines) if line.startswith("data:")]
    assert (events[0]["state"], events[-1]["state"]) == ("running", "succeeded")
    progress = [event["progress"] for event in events]
    assert progress == sorted(progress)
    expect_problem(server.http.get(f"{JOBS}/nothing/events"), 404, "job_not_found")


def test_a_cancelled_compile_leaves_the_graph_as_it_was(server, graph):
    graph.add(scale(), compile=False)
    with server.paused("compiler"):
        job = graph.post("/compile").json()
        assert server.http.post(f"{JOBS}/{job['id']}/cancel").json()["state"] == "cancelled"
    assert graph.state == "added"
    done = graph.post("/compile?wait=true").json()
    expect_problem(server.http.post(f"{JOBS}/{done['id']}/cancel"), 409, "job_finished")


def test_deleting_a_graph_cancels_its_compile(server, graph):
    graph.add(scale(), compile=False)
    with server.paused("compiler"):
        job = graph.post("/compile").json()
        graph.delete()
        assert server.job(job)["state"] == "cancelled"


def test_a_queued_run_keeps_its_outputs_or_its_error(server, graph):
    graph.add(scale())
    good, bad = queue_run(graph, [[1, 2]]), queue_run(graph, [[1, 2, 3]])
    outputs = server.http.get(f"{JOBS}/{good['id']}/outputs?wait=true")
    assert outputs.json() == {"outputs": {"y": [[2, 4]]}}
    assert server.job(bad)["error"]["code"] == "invalid_shape"
    expect_problem(server.http.get(f"{JOBS}/{bad['id']}/outputs"), 409, "no_outputs")
    listed = server.http.get(JOBS, params={"graph": graph.name, "kind": "run"}).json()["items"]
    assert [job["id"] for job in listed] == [bad["id"], good["id"]]


def test_a_queued_run_can_be_cancelled(server, graph):
    graph.add(scale())
    with server.paused("executor"):
        job = queue_run(graph, [[1, 2]])
        assert server.http.post(f"{JOBS}/{job['id']}/cancel").json()["state"] == "cancelled"
    server.await_waiting(graph, 0)
