"""Several graphs under one sequence id: start and end touch only the variables that each writes."""

import pytest

from tests.live_server import SessionClient, eventually, expect_problem
from tests.small_models import text_model

START, END = {"sequence_start": True}, {"sequence_end": True}


def add_counter(session, writes, reads=""):
    """Adds x to each variable of `writes`. Its `y` has their new values, then those of `reads`."""
    for name in writes + reads:
        session.put(f"/variables/{name}", data=[0]).raise_for_status()
    inputs = "".join(f", float[1] {name}" for name in writes + reads)
    outputs = "".join(f", float[1] new_{name}" for name in writes)
    sums = "".join(f"new_{name} = Add({name}, x) " for name in writes)
    parts = ", ".join([*(f"new_{name}" for name in writes), *reads])
    model = f"""g (float[1] x{inputs}) => (float[N] y{outputs})
        {{ {sums} y = Concat<axis = 0>({parts}) }}"""
    return session.graph(
        f"counter-{writes or 'none'}",
        text_model(model),
        read_variables={name: name for name in writes + reads},
        write_variables={f"new_{name}": name for name in writes},
    )


def try_step(graph, x=(1,), route="/run", **fields):
    return graph.post(route, json={"inputs": {"x": x}, "sequence_id": 1} | fields)


def run_step(graph, **fields):
    return try_step(graph, **fields).raise_for_status().json()["outputs"]["y"]


def expect_closed(graph, *words):
    expect_problem(try_step(graph), 404, "sequence_not_found", *words)


def list_sequences(session):
    return [(item["id"], item["runs"]) for item in session.get("/sequences").json()["items"]]


@pytest.fixture
def counters(session):
    return add_counter(session, "a"), add_counter(session, "b")


def test_graphs_with_separate_variables_are_independent(session, counters):
    a, b = counters
    assert [run_step(a, **START), run_step(a), run_step(a)] == [[1], [2], [3]]
    expect_closed(b, "['b']")
    assert [run_step(b, **START), run_step(a), run_step(b, **END), run_step(a)] == [
        [1],
        [4],
        [2],
        [5],
    ]
    expect_closed(b)
    assert list_sequences(session) == [("1", 7)]
    assert run_step(a, **END) == [6]
    assert list_sequences(session) == []

    run_step(a, **START)
    run_step(b, **START)
    session.delete("/sequences/1").raise_for_status()
    expect_closed(a)
    expect_closed(b)


def test_overlapping_graphs_share_only_their_common_variable(session):
    first, second = add_counter(session, "as"), add_counter(session, "bs")
    shared = add_counter(session, "s")
    assert [run_step(first, **START), run_step(shared), run_step(first)] == [[1, 1], [2], [2, 3]]
    expect_closed(second, "['b']")
    assert [run_step(second, **START), run_step(first), run_step(second, **END)] == [
        [1, 1],
        [3, 2],
        [2, 3],
    ]
    expect_closed(first, "['s']")
    assert [run_step(shared, **START), run_step(first)] == [[1], [4, 2]]


def test_reading_a_variable_neither_starts_nor_ends_it(session, counters):
    a, b = counters
    reader, dependent = add_counter(session, "", "a"), add_counter(session, "c", "a")
    run_step(b, **START)
    expect_closed(reader, "['a']")
    run_step(a, **START)
    assert [run_step(reader), run_step(reader, **START), run_step(reader, **END)] == [[1], [1], [1]]
    assert [run_step(dependent, **START), run_step(a), run_step(dependent, **END)] == [
        [1, 1],
        [2],
        [2, 2],
    ]
    assert run_step(a, **END) == [3]
    expect_closed(reader)
    assert [run_step(reader, **START), run_step(reader), run_step(reader, **END)] == [[0], [0], [0]]
    expect_closed(reader)


def test_failed_start_closes_only_its_own_variables(counters):
    a, b = counters
    run_step(a, **START)
    run_step(b, **START)
    expect_problem(try_step(b, x=[1, 2], **START), 400, "invalid_shape")
    expect_closed(b)
    assert run_step(a) == [2]


def test_queued_runs_and_the_inference_protocol_share_the_state(session, counters):
    a, b = counters
    for graph, fields in ((a, START), (a, {}), (b, START | END)):
        try_step(graph, route="/runs", **fields).raise_for_status()
    body = {
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}],
        "parameters": {"sequence_id": 1},
    }
    responses = [
        session.server.http.post(f"/v2/models/{session.name}:{graph.name}/infer", json=body)
        for graph in counters
    ]
    assert responses[0].json()["outputs"][0]["data"] == [3]
    assert responses[1].status_code == 404


def test_lost_variable_is_never_replaced_by_its_stored_value(start_server):
    server = start_server(max_sequences=1)
    session = SessionClient(server)
    a, b = add_counter(session, "a"), add_counter(session, "b")
    dependent = add_counter(session, "c", "a")
    for graph in (a, b, dependent):
        run_step(graph, **START)
    expect_problem(try_step(a, sequence_id=2, **START), 429, "too_many_sequences")

    with server.paused("executor_main"):
        expect_problem(try_step(a, timeout_seconds=0.05), 504, "deadline_exceeded")
    expect_closed(a)
    expect_closed(dependent, "['a']")
    assert run_step(b) == [2]

    (executor,) = server.workers("executor_main")
    executor.kill()
    eventually(lambda: not executor.is_running())
    assert run_step(a, **START) == [1]
    expect_problem(try_step(b), 404, "sequence_lost")
    assert run_step(a) == [2]
