import io
import json

import httpx
import numpy as np
import pytest

from tests.flow.client import ROWS, definition, function, graph
from tests.live_server import eventually, expect_problem
from tests.small_models import text_model

ADD = {"graph": "add", "inputs": {"a": "a", "b": "b"}}


def test_fetch_takes_the_next_result_or_a_given_transactions(flow):
    flow.add(definition(a=graph("same")))
    for number in range(3):
        flow.feed({"x": [number]}, transaction_id=number)
    expect_problem(flow.try_feed({"x": [0]}, transaction_id=1), 409, "transaction_exists")
    assert flow.fetch(transaction_id=1)["outputs"] == {"y": [1]}
    assert [flow.fetch()["transaction_id"] for _ in range(2)] == ["0", "2"]
    expect_problem(flow.post("/fetch?timeout_seconds=0"), 504, "deadline_exceeded")


def test_npz_goes_both_ways_with_the_fields_beside_it(flow):
    flow.add(definition(a=graph("same")))
    np.savez(body := io.BytesIO(), x=np.arange(50_000, dtype="f4"))
    flow.post("/feed?transaction_id=big", content=body.getvalue())
    reply = flow.post("/fetch", headers={"accept": "application/x-npz"})
    assert json.loads(reply.headers["graphkiln-result"])["transaction_id"] == "big"
    assert np.array_equal(np.load(io.BytesIO(reply.content))["y"], np.arange(50_000))


def test_a_fetch_whose_caller_has_left_takes_nothing(flow):
    flow.add(definition(a=graph("same")))
    with pytest.raises(httpx.ReadTimeout):
        flow.post("/fetch", timeout=0.1)
    flow.feed({"x": [1]})
    assert flow.fetch(timeout_seconds=10)["outputs"] == {"y": [1]}


def test_a_feed_of_several_ports_is_all_or_nothing(flow):
    flow.add(definition(["a", "b"], {"results": {"depth": 1}}, sum=ADD))
    expect_problem(flow.try_feed({"a": [[1, 1]]}), 400, "missing_input", "'b'")
    expect_problem(flow.try_feed({"a": [[1, 1]], "b": [1]}), 400, "invalid_shape", "'b'")
    flow.feed({"a": [[1, 1]], "b": [[2, 2]]})
    eventually(lambda: flow.summary()["results"]["length"])
    refused = flow.try_feed({"a": [[5, 5]], "b": [[5, 5]]}, timeout_seconds=0.01)
    expect_problem(refused, 429, "queue_full", "nothing was fed")
    assert flow.drain() == [[[3, 3]]]


def test_ports_that_are_fed_apart_join_on_the_transaction(flow):
    flow.add(definition(["a", "b"], sum=ADD))
    for name, port, value in [("p", "a", 1), ("q", "b", 20), ("r", "a", 0), ("q", "a", 2)]:
        flow.feed({port: [[value, 0]]}, transaction_id=name, partial=True)
    flow.feed({"b": [[10, 0]]}, transaction_id="p")
    assert [flow.fetch(transaction_id=name)["outputs"]["y"][0][0] for name in "pq"] == [11, 22]
    flow.feed(end_of_stream=True)
    assert flow.fetch(transaction_id="r")["error"]["code"] == "missing_input"


def test_a_full_queue_blocks_the_feed(flow, flow_server):
    flow.add(definition(a=graph("same", queue={"depth": 2})))
    flow.post("/load")
    with flow_server.paused("executor_main"):
        fed = 0
        while flow.try_feed({"x": [fed]}, timeout_seconds=0.05).is_success:
            fed += 1
        assert flow.queue("a")["length"] == 2
    assert flow.drain() == [[number] for number in range(fed)]


def test_an_overwriting_queue_drops_the_oldest_and_counts_them(flow, tmp_path):
    queue = {"depth": 2, "policy": "overwrite"}
    gated = function("gated", params={"gate": str(tmp_path / "open")}, queue=queue)
    flow.add(definition([ROWS | {"shape": [1]}], a=gated))
    names = [flow.feed({"x": [number]}) for number in range(7)]
    assert flow.queue("a")["dropped"] == 4
    flow.feed(end_of_stream=True, transaction_id="end")
    (tmp_path / "open").touch()
    assert flow.fetch(transaction_id="end")["end_of_stream"]
    assert [flow.fetch()["outputs"]["y"] for _ in range(3)] == [[0], [5], [6]]
    assert flow.fetch(transaction_id=names[2])["error"]["code"] == "message_dropped"


@pytest.mark.parametrize(
    ("batch", "expected"),
    [
        ({"size": 2}, [[1], [2], [3], [4], [5]]),
        ({"size": 2, "split": False}, [[1, 2], [3, 4], [5]]),
        ({"size": 3, "split": False, "padding": True}, [[1, 2, 3], [4, 5, 0]]),
        ({"size": 3, "stride": 1}, [[1, 2, 3], [2, 3, 4], [3, 4, 5]]),
        ({"size": 4, "stride": 2}, [[1, 2, 3, 4], [3, 4, 5]]),
        ({"window_seconds": 0.3}, [[1, 2], [3, 4, 5]]),
        ({"window_seconds": 0.2, "drop_remainder": True}, [[1], [2, 3]]),
    ],
)
def test_batches_by_count_and_by_time(flow, batch, expected):
    flow.add(definition(a={"graph": "same", "inputs": {"x": {"from": "x", "batch": batch}}}))
    for number in range(1, 6):
        flow.feed({"x": [number]}, timestamp=number / 10)
    assert flow.drain() == expected


def test_a_padded_batch_fills_a_static_graph_and_each_caller_gets_its_own_row(flow, flow_server):
    static = text_model("four (float[4, 2] x) => (float[4, 2] y) { y = Neg(x) }")
    flow_server.graph("four").add(static)
    batch = {"size": 4, "padding": True, "mode": "stack", "timeout_seconds": 0.02}
    assert flow.add(definition(a=graph("four", batch=batch)))["inputs"][0]["shape"] == [2]
    assert flow.run(x=[1, 2]) == {"y": [-1, -2]}
    flow.feed({"x": [3, 4]})
    assert flow.fetch()["outputs"] == {"y": [-3, -4]}


def test_a_window_is_not_for_runs_and_refuses_a_late_message(flow):
    flow.add(definition(a=graph("same", batch={"window_seconds": 1})))
    expect_problem(flow.try_run(x=[1]), 409, "stream_only", "'a'")
    flow.feed({"x": [1]}, timestamp=5)
    flow.feed({"x": [2]}, timestamp=3)
    flow.post("/unload")
    assert flow.fetch()["outputs"] == {"y": [1]}
    assert "has closed" in flow.fetch()["error"]["detail"]


def test_a_batch_whose_padding_would_not_fit_in_memory_is_refused(flow):
    flow.add(definition(a=graph("same", batch={"size": 65_536, "padding": True})))
    expect_problem(flow.try_run(x=[0] * 100_000), 400, "invalid_input", "Stage 'a'", "bytes")
