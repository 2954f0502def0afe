from concurrent.futures import ThreadPoolExecutor

from tests.flow.client import ROWS, definition, function, graph
from tests.live_server import expect_problem
from tests.small_models import text_model

SQUARE = text_model(
    """square (float[N, 2] x) => (float[1, 1] y) {
        across = Transpose(x)
        pairs = MatMul(x, across)
        again = MatMul(pairs, x)
        y = ReduceSum(again)
    }"""
)
"""Its activations take 4 N² bytes."""


def limit(size):
    return {"deployment": {"devices": {"0:0": {"memory_bytes": size}}}}


def test_a_function_is_refused_memory_past_its_share_and_lives_on(flow):
    flow.add(definition([ROWS], limit(1000), a=function("moody")))
    expect_problem(flow.post("/load"), 422, "memory_limit", "1,000", "'a' 1 x")
    flow.add(definition([ROWS], limit(400_000_000), a=function("moody", instances=2)))
    expect_problem(flow.try_run(x=[[-7, 0]]), 422, "memory_limit", "Stage 'a'", "MemoryError")
    assert (flow.run(x=[[1, 1]]), flow.stage("a")["restarts"]) == ({"y": [[2, 2]]}, 0)
    assert 0 <= 200_000_000 - flow.summary()["memory_shares"]["0:0"]["functions"]["a"] <= 1


def test_a_graphs_runs_stay_within_the_limit_alone_and_together(flow, flow_server):
    square = flow_server.graph("square")
    square.add(SQUARE, {"specialize": False})
    flow.add(definition(["x"], limit(25_000_000), a=graph("square")))
    too_large, over_half = [[1, 0]] * 2600, [[1, 0]] * 2048
    expect_problem(flow.try_run(x=too_large), 422, "memory_limit", "Stage 'a'", "25,000,000")

    def used():
        return flow_server.http.get("/api/v1/devices").json()["items"][0]["budget_used_bytes"]

    before = used()
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda _: flow.run(x=over_half), range(8)))
    assert answers == [{"y": [[2048**2]]}] * 8
    assert used() - before <= 25_000_000
    assert square.run(x=too_large) == {"y": [[2600**2]]}
