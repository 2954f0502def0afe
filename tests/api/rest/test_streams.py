import numpy as np
import pytest

from tests.live_server import SessionClient, eventually, expect_problem
from tests.small_models import LOOKUP, scale


def prepared(session):
    session.put("/regions/r", bytes=1024).raise_for_status()
    session.put("/streams/s").raise_for_status()
    session.send("PUT", "/regions/r/data", np.float32([1, 2]).tobytes())
    return session.graph("double", scale(2))


def hop(graph, start, end, route="/runs", **fields):
    """Run the graph from one offset of the region to another."""
    document = {
        "inputs": {"x": {"region": "r", "offset": start, "shape": [1, 2]}},
        "output_regions": {"y": {"region": "r", "offset": end}},
    }
    return graph.post(route, json=document | fields)


def floats_at(session, offset):
    content = session.get("/regions/r/data", offset=offset, bytes=8).content
    return np.frombuffer(content, np.float32).tolist()


def synchronize(session):
    return session.send("POST", "/streams/s/synchronize")


def test_a_stream_runs_in_order_across_graphs_whatever_the_priorities(session):
    graphs = [prepared(session), session.graph("triple", scale(3))]
    with session.server.paused("executor_main"):
        jobs = [
            hop(graphs[n % 2], 64 * n, 64 * n + 64, stream="s", priority=9 - n).json()
            for n in range(6)
        ]
        assert session.get("/streams/s").json()["pending"] == 6
        expect_problem(session.delete("/streams/s"), 409, "stream_in_use")
        expect_problem(session.delete("/regions/r"), 409, "region_in_use")
    assert synchronize(session).json()["pending"] == 0
    assert floats_at(session, 64 * 6) == [216, 432]
    outputs = session.server.http.get(f"/api/v1/jobs/{jobs[0]['id']}/outputs").json()["outputs"]
    assert outputs == {"y": {"region": "r", "offset": 64, "dtype": "float32", "shape": [1, 2]}}
    assert graphs[0].post("/load", json={"stream": "s"}).json()["state"] == "loaded"


def test_synchronize_reports_the_first_error_and_work_after_it_does_not_run(session):
    double, lookup = prepared(session), session.graph("lookup", LOOKUP)
    for index in (7, 8):
        lookup.post("/runs", json={"inputs": {"i": [index]}, "stream": "s"})
    skipped = hop(double, 0, 64, stream="s").json()
    expect_problem(synchronize(session), 409, "run_failed", "the index 7")
    assert session.server.job(skipped)["error"]["code"] == "stream_failed"
    assert floats_at(session, 64) == [0, 0]
    assert hop(double, 0, 64, "/run", stream="s").status_code == 200
    assert (synchronize(session).status_code, floats_at(session, 64)) == (200, [2, 4])


def test_cancelling_a_run_stops_the_stream_that_needs_its_result(session):
    double = prepared(session)
    with session.server.paused("executor_main"):
        jobs = [hop(double, 64 * n, 64 * n + 64, stream="s").json() for n in range(3)]
        session.server.http.post(f"/api/v1/jobs/{jobs[1]['id']}/cancel")
    expect_problem(synchronize(session), 409, "cancelled")
    assert [session.server.job(job)["state"] for job in jobs] == [
        "succeeded",
        "cancelled",
        "failed",
    ]


@pytest.mark.parametrize(
    ("start", "end", "fields", "status", "code"),
    [
        (4, 64, {}, 422, "misaligned"),
        (1024, 64, {}, 422, "out_of_range"),
        (0, 0, {}, 409, "overlap"),
        (0, 64, {"stream": "other"}, 404, "stream_not_found"),
        (64, 0, {"output_regions": {"y": {"region": "r", "bytes": 7}}}, 400, "output_too_large"),
        (0, 64, {"output_regions": {"z": {"region": "r"}}}, 400, "invalid_input"),
        (0, 64, {"inputs": {"x": {"region": "r"}}}, 400, "invalid_input"),
    ],
)
def test_a_misplaced_tensor_is_refused(session, start, end, fields, status, code):
    expect_problem(hop(prepared(session), start, end, "/run", **fields), status, code)


def test_tensors_and_memory_bases_keep_out_of_each_other(session):
    double, lookup = prepared(session), session.graph("lookup", LOOKUP, input_shapes="[1]")
    base = f"{lookup.path}/memory-bases/const"
    with session.server.paused("executor_main"):
        job = hop(double, 0, 64).json()
        expect_problem(session.server.http.put(base, json={"region": "r"}), 409, "overlap")
    session.server.job(job)
    session.server.http.put(base, json={"region": "r", "offset": 128}).raise_for_status()
    for start, end in ((128, 0), (0, 128)):
        expect_problem(hop(double, start, end), 409, "overlap", "const", "lookup")
    assert hop(double, 0, 64, "/run").status_code == 200


def test_regions_outlive_the_executor_and_a_restart_interrupts_only_runs_with_state(start_server):
    server = start_server()
    session = SessionClient(server)
    double = prepared(session)
    assert floats_at(session, 0) == [1, 2]
    server.workers("executor_main")[0].kill()
    hop(double, 0, 64, "/run").raise_for_status()
    assert floats_at(session, 64) == [2, 4]

    with server.paused("executor_main"):
        stateful = [hop(double, 0, 64).json(), hop(double, 0, 64, stream="s").json()]
        plain = double.post("/runs", json={"inputs": {"x": [[1, 2]]}}).json()
        server.process.kill()
        server.process.wait()
    server = start_server()
    assert server.job(plain)["state"] == "succeeded"
    assert [server.job(job)["error"]["code"] for job in stateful] == ["interrupted"] * 2
    eventually(lambda: SessionClient(server).get("/streams/s").json()["error"])
    expect_problem(synchronize(SessionClient(server)), 409, "interrupted")
