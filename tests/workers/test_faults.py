"""Workers that die, hang or overrun, seen through a server."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.live_server import LiveServer, eventually, expect_problem
from tests.small_models import COUNT_TO, scale


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    data_dir = tmp_path_factory.mktemp("faults") / "data"
    with LiveServer(data_dir, max_run_seconds=2, max_queued_runs=3, threads=2) as live:
        yield live


def test_requests_outlive_their_executor(server, graph):
    graph.add(scale())
    graph.run(x=[[0, 0]])
    with ThreadPoolExecutor() as pool, server.paused("executor") as (executor,):
        answers = [pool.submit(graph.run, x=[[n, 1]]) for n in range(3)]
        server.await_waiting(graph, 3)
        executor.kill()
    assert [answer.result() for answer in answers] == [{"y": [[2 * n, 2]]} for n in range(3)]
    (device,) = server.http.get("/api/v1/devices").json()["items"]
    assert device["executors"][0]["pid"] == server.workers("executor")[0].pid != executor.pid


def test_a_graph_under_whose_requests_every_executor_dies_is_set_aside(server, graph):
    graph.add(COUNT_TO)
    killed = []
    for _ in range(3):
        with ThreadPoolExecutor() as pool:
            doomed = pool.submit(graph.try_run, n=2**60)
            server.await_waiting(graph, 1)
            for _ in range(3):
                killed.extend(eventually(lambda: set(server.workers("executor")) - set(killed)))
                killed[-1].kill()
        expect_problem(doomed.result(), 500, "executor_crashed", "signal 9")
    expect_problem(graph.try_run(n=3), 409, "graph_set_aside")
    graph.post("/load")
    assert graph.run(n=3) == {"y": 3}


def test_an_endless_run_is_ended_and_holds_nobody_up(server, graph):
    graph.add(COUNT_TO)
    for _ in range(5):
        graph.run(n=1)
    with ThreadPoolExecutor() as pool:
        endless = pool.submit(graph.try_run, n=2**60)
        server.await_waiting(graph, 1)
        assert graph.run(n=4) == {"y": 4}
        assert not endless.done()
    expect_problem(endless.result(), 422, "run_timeout", "GRAPHKILN_MAX_RUN_SECONDS")
    assert graph.run(n=5) == {"y": 5}


def test_a_full_queue_refuses_with_retry_after(server, graph):
    graph.add(scale())
    with ThreadPoolExecutor() as pool, server.paused("executor"):
        waiting = [pool.submit(graph.run, x=[[1, 1]]) for _ in range(3)]
        server.await_waiting(graph, 3)
        refused = [graph.post(path, json={"inputs": {"x": [[1, 1]]}}) for path in ("/run", "/runs")]
    for response in refused:
        expect_problem(response, 429, "queue_full")
        assert response.headers["retry-after"] == "1"
    assert [each.result() for each in waiting] == [{"y": [[2, 2]]}] * 3


def test_a_timeout_is_answered_while_the_request_still_waits(server, graph):
    graph.add(scale())
    with server.paused("executor"):
        response = graph.post("/run", json={"inputs": {"x": [[1, 1]]}, "timeout_seconds": 0.01})
    expect_problem(response, 504, "deadline_exceeded")
    assert graph.run(x=[[1, 1]]) == {"y": [[2, 2]]}


def test_deleting_a_graph_lets_its_running_requests_finish(server, graph):
    graph.add(scale(7))
    with ThreadPoolExecutor() as pool, server.paused("executor"):
        running = pool.submit(graph.run, x=[[1, 1]])
        server.await_waiting(graph, 1)
        assert graph.delete().status_code == 204
        expect_problem(graph.try_run(x=[[1, 1]]), 404, "graph_not_found")
    assert running.result() == {"y": [[7, 7]]}


def test_a_crashed_compile_fails_one_job_and_can_be_tried_again(server, graph):
    graph.add(scale(), compile=False)
    with server.paused("compiler") as compilers:
        job = graph.post("/compile").json()
        eventually(lambda: server.job(job, wait=False)["state"] == "running")
        for compiler in compilers:
            compiler.kill()
    assert server.job(job)["error"]["code"] == "compiler_crashed"
    assert graph.state == "failed"
    assert graph.post("/compile?wait=true").status_code == 200
    assert graph.run(x=[[1, 1]]) == {"y": [[2, 2]]}
