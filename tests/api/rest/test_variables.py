import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.http as triton

from tests.live_server import SessionClient, eventually, expect_problem
from tests.small_models import scale, text_model

RUNNING_SUM = text_model(
    """g (float[1] x, float[1] sum, float[L] seen) => (float[1] y, float[1] next, float[M] all) {
        [grow] all = Concat<axis = 0>(seen, x)
        [keep] next = Add(sum, x)
        y = Identity(next)
    }"""
)
STATE = {
    "read_variables": {"sum": "sum", "seen": "seen"},
    "write_variables": {"next": "sum", "all": "seen"},
}


def summing(session, **options):
    session.put("/variables/sum", data=[100]).raise_for_status()
    session.put("/variables/seen", shape=[0]).raise_for_status()
    return session.graph("sums", RUNNING_SUM, **STATE, **options)


def step(graph, sequence, x, **fields):
    return graph.post("/run", json={"inputs": {"x": [x]}, "sequence_id": sequence, **fields})


def npy(array):
    content = io.BytesIO()
    np.save(content, array)
    return content.getvalue()


def test_a_variable_is_written_and_read_as_json_or_npy(session):
    created = session.put("/variables/v", dtype="int64", data=[[2**62, -1]])
    assert (created.status_code, created.json()["shape"], created.json()["bytes"]) == (
        201,
        [1, 2],
        16,
    )
    assert session.get("/variables/v/data").json()["data"] == [[2**62, -1]]
    value = np.asfortranarray(np.arange(6, dtype=">f2").reshape(2, 3))
    replaced = session.send("PUT", "/variables/v", npy(value))
    assert (replaced.status_code, replaced.json()["revision"]) == (200, 2)
    accept = {"accept": "application/octet-stream"}
    file = session.server.http.get(session.path + "/variables/v/data", headers=accept).content
    assert np.load(io.BytesIO(file)).tolist() == value.tolist()
    assert [each["dtype"] for each in session.get("/variables").json()["items"]] == ["float16"]
    assert session.delete("/variables/v").status_code == 204
    expect_problem(session.get("/variables/v"), 404, "variable_not_found")


@pytest.mark.parametrize(
    ("document", "status", "code"),
    [
        ({"dtype": "string", "data": ["a"]}, 400, "invalid_datatype"),
        ({"shape": [3], "data": [1]}, 400, "invalid_input"),
        ({"shape": [0, 2**61, 2**61]}, 400, "invalid_input"),
        ({}, 400, "invalid_input"),
        ({"shape": [2**40]}, 413, "too_large"),
        ({"value": 1}, 400, "invalid_body"),
    ],
)
def test_a_bad_value_is_refused(session, document, status, code):
    expect_problem(session.put("/variables/v", **document), status, code)
    assert session.get("/variables").json()["total"] == 0


def test_graphs_share_a_weight_that_is_swapped_without_a_rebuild(session):
    session.put("/variables/factor", data=3)
    graphs = [session.graph(f"g{k}", scale(k), read_variables={"k": "factor"}) for k in (1, 2)]
    assert [graph.run(x=[[1, 2]]) for graph in graphs] == [{"y": [[3, 6]]}] * 2
    assert session.put("/variables/factor", data=5).json()["used_by"] == ["g1", "g2"]
    assert not graphs[0].get().json()["needs_rebuild"]
    assert [graph.run(x=[[1, 2]]) for graph in graphs] == [{"y": [[5, 10]]}] * 2
    assert graphs[0].get("/summary").json()["batchable"]
    expect_problem(session.delete("/variables/factor"), 409, "variable_in_use", "g1")


@pytest.mark.parametrize(
    ("folded", "document", "reason", "answer"),
    [
        (["factor"], {"data": 4}, "the folded value of the variable 'factor' changed", [4, 8]),
        ([], {"data": [4, 5]}, "the shape of the variable 'factor' changed", [4, 10]),
        ([], {"dtype": "float16", "data": 4}, "the type of the variable 'factor' changed", [4, 8]),
    ],
)
def test_a_change_that_the_code_depends_on_rebuilds_it_and_the_old_code_never_answers(
    session, folded, document, reason, answer
):
    session.put("/variables/factor", data=3)
    graph = session.graph("g", scale(), read_variables={"k": "factor"}, fold_variables=folded)
    assert graph.run(x=[[1, 2]]) == {"y": [[3, 6]]}
    with ThreadPoolExecutor() as pool, session.server.paused("compiler_main"):
        session.put("/variables/factor", **document)
        assert graph.get().json()["rebuild_reason"] == reason
        waiting = pool.submit(graph.run, x=[[1, 2]])
        for worker in session.server.workers("compiler_main"):
            worker.resume()
    assert waiting.result() == {"y": [answer]}
    assert not graph.get().json()["needs_rebuild"]


def test_a_graph_waits_for_a_variable_that_is_missing_or_does_not_fit(session):
    graph = session.graph("g")
    refused = graph.put(scale(), {"read_variables": {"k": "late"}})
    expect_problem(refused, 422, "variable_not_found", "late")
    session.put("/variables/late", dtype="int32", data=7)
    expect_problem(graph.try_run(x=[[1, 1]]), 422, "variable_mismatch", "int32", "float32")
    session.put("/variables/late", dtype="float32", data=7)
    eventually(lambda: graph.state == "compiled")
    assert graph.run(x=[[1, 1]]) == {"y": [[7, 7]]}
    session.delete("/variables/late", force=True)
    expect_problem(graph.try_run(x=[[1, 1]]), 422, "variable_not_found")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"read_variables": {"nothing": "v"}}, "neither an input nor an initializer"),
        ({"write_variables": {"nothing": "v"}}, "the model has ['y']"),
        ({"fold_variables": ["v"]}, "must read"),
    ],
)
def test_a_binding_that_does_not_fit_the_model_is_explained(session, options, words):
    session.put("/variables/v", data=1)
    expect_problem(session.graph("g").put(scale(), options), 422, "invalid_option", words)


def test_a_run_sees_all_of_an_update_or_none(session):
    def update(value):
        both = {"variables": {name: {"data": [value]} for name in "ab"}}
        session.server.http.patch(session.path + "/variables", json=both).raise_for_status()

    update(0)
    model = text_model("g (float[1] a, float[1] b) => (float[1] gap) { gap = Sub(a, b) }")
    graph = session.graph("g", model, read_variables={"a": "a", "b": "b"})
    with ThreadPoolExecutor(1) as pool:
        updates = [pool.submit(update, value) for value in range(1, 15)]
        while not updates[-1].done():
            assert graph.run() == {"gap": [0]}
    assert session.get("/variables/b/data").json()["data"] == [14]


def test_interleaved_sequences_keep_their_own_state_until_they_end(session):
    graph = summing(session)
    assert [spec["name"] for spec in graph.get().json()["inputs"]] == ["x"]
    assert "'grow' writes state" in graph.get("/summary").json()["not_batchable_reason"]
    answers = [
        step(graph, "ann", 1, sequence_start=True),
        step(graph, 7, 10, sequence_start=True),
        step(graph, "ann", 2),
        step(graph, "7", 20, sequence_end=True),
    ]
    assert [each.json()["outputs"] for each in answers] == [
        {"y": [y]} for y in (101, 110, 103, 130)
    ]
    expect_problem(step(graph, "ann", [1, 2]), 400, "invalid_shape")
    assert step(graph, "ann", 3, outputs=["all"]).json()["outputs"] == {"all": [1, 2, 3]}
    assert [(s["id"], s["runs"]) for s in session.get("/sequences").json()["items"]] == [("ann", 3)]
    assert session.get("/variables/sum/data").json()["data"] == [100]
    expect_problem(step(graph, 7, 1), 404, "sequence_not_found")
    expect_problem(graph.try_run(x=[1]), 400, "sequence_required")
    assert session.delete("/sequences/ann").status_code == 204
    expect_problem(step(graph, "ann", 1), 404, "sequence_not_found")


def test_queued_runs_of_a_sequence_keep_their_order_and_outlive_an_unload(session):
    graph = summing(session)
    step(graph, "s", 0, sequence_start=True)
    graph.post("/unload")
    for x in range(1, 9):
        graph.post("/runs", json={"inputs": {"x": [x]}, "sequence_id": "s"}).raise_for_status()
    assert step(graph, "s", 9, outputs=["all"]).json()["outputs"] == {"all": list(range(10))}


def test_tritons_client_drives_a_sequence(session):
    summing(session)
    x = triton.InferInput("x", [1], "FP32").set_data_from_numpy(np.float32([5]))
    with triton.InferenceServerClient(session.server.address) as client:
        answers = [
            client.infer(f"{session.name}:sums", [x], sequence_id=3, sequence_start=not n)
            for n in range(2)
        ]
    assert [answer.as_numpy("y").tolist() for answer in answers] == [[105], [110]]


def test_shared_state_loses_no_update_and_is_on_the_disk_before_the_answer(start_server):
    server = start_server()
    graph = summing(SessionClient(server), state="shared")
    expect_problem(step(graph, "s", 1, sequence_start=True), 400, "state_is_shared")
    with ThreadPoolExecutor(4) as pool:
        sums = sorted(pool.map(lambda _: graph.run(x=[1])["y"][0], range(12)))
    assert sums == list(range(101, 113))
    server.process.kill()
    server.process.wait()
    assert start_server().graph("sums").run(x=[1]) == {"y": [113]}


def test_a_sequence_that_may_have_lost_state_is_refused_and_never_starts_over(start_server):
    server = start_server(keep_sequences_seconds=2, max_sequences=2)
    session = SessionClient(server)
    graph = summing(session)
    for _ in range(2):
        step(graph, "warm", 1, sequence_start=True, sequence_end=True)

    step(graph, "late", 1, sequence_start=True)
    with server.paused("executor_main"):
        expect_problem(step(graph, "late", 1, timeout_seconds=0.05), 504, "deadline_exceeded")
    expect_problem(step(graph, "late", 1), 404, "sequence_not_found")

    step(graph, "crashed", 1, sequence_start=True)
    server.workers("executor_main")[0].kill()
    assert step(graph, "crashed", 1).json()["code"] in ("sequence_lost", "sequence_not_found")

    starts = [step(graph, name, 1, sequence_start=True) for name in ("a", "b", "c")]
    expect_problem(starts[-1], 429, "too_many_sequences")
    eventually(lambda: session.get("/sequences").json()["total"] == 0)
    expect_problem(step(graph, "a", 1), 404, "sequence_not_found")
