"""A stage's `batch` gives each message the result that it would get alone."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.flow.client import FlowClient, definition, function, graph
from tests.live_server import expect_problem
from tests.small_models import text_model
from tests.text.tokenizer_files import write_tokenizer

FOUR = {"size": 4}
PADDED = {"size": 4, "padding": True}
NUMBERS = [[1], [10], [100], [1000]]
VECTOR = {"name": "x", "dtype": "float32", "shape": [-1]}
CUMULATIVE_SUM = "y = CumSum(x, zero)"


def create_model(body, rows="N", dtype="float", output=None):
    constants = "<int64 zero = {0}, int64[1] four = {4}, int64[3] table = {5, 6, 7}>"
    output = output or f"{dtype}[{rows}]"
    return text_model(f"g ({dtype}[{rows}] x) => ({output} y) {constants} {{ {body} }}")


@pytest.fixture
def add_graph(flow, flow_server):
    """Adds a version of this test's graph, and returns the graph's name."""

    def add(model, options=None):
        flow_server.graph(f"{flow.name}-graph").add(model, options)
        return f"{flow.name}-graph"

    return add


def feed_all(flow, values):
    """Return each value's `y` or error. Feeding fixes which values share a batch."""
    transaction_ids = [flow.feed({"x": value}) for value in values]
    flow.feed(end_of_stream=True)
    results = [flow.fetch(transaction_id=name) for name in transaction_ids]
    assert flow.fetch()["end_of_stream"]
    return [r["error"]["detail"] if "error" in r else r["outputs"]["y"] for r in results]


def test_concurrent_runs_get_their_own_sums(flow, add_graph):
    name = add_graph(create_model(CUMULATIVE_SUM))
    flow.add(definition(a=graph(name, batch=FOUR | {"timeout_seconds": 100})))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda x: flow.run(x=x)["y"], NUMBERS)) == NUMBERS
    assert flow.stage("a")["failures"] == 0


@pytest.mark.parametrize("batch", [FOUR, PADDED, PADDED | {"mode": "stack"}])
def test_neither_other_rows_nor_padding_change_a_result(flow, add_graph, batch):
    name = add_graph(create_model("y = Softmax<axis=0>(x)"))
    flow.add(definition(a=graph(name, batch=batch)))
    if "mode" in batch:
        assert feed_all(flow, [1, 2, 3]) == [1, 1, 1]
    else:
        assert feed_all(flow, [[1], [2, 2], [3]]) == [[1], [0.5, 0.5], [1]]


@pytest.mark.parametrize("rows", ["N", 4])
def test_proved_graph_runs_a_batch_at_once(flow, add_graph, rows):
    flow.add(definition(a=graph(add_graph(create_model("y = Neg(x)", rows)), batch=PADDED)))
    assert feed_all(flow, NUMBERS) == [[-1], [-10], [-100], [-1000]]
    assert flow.stage("a")["runs"] == 1


@pytest.mark.parametrize(
    ("rows", "options", "batch"),
    [
        (4, None, FOUR),
        (4, None, PADDED),
        ("N", {"input_shapes": {"x": [4]}}, FOUR),
        ("N", {"shape_ranges": {"x": [[3, 8]]}}, FOUR),
        ("N", {"gears": [2, 4], "gears_only": True}, FOUR),
    ],
)
def test_single_message_is_padded_to_a_size_that_the_graph_accepts(
    flow, add_graph, rows, options, batch
):
    name = add_graph(create_model(CUMULATIVE_SUM, rows), options)
    flow.add(definition(a=graph(name, batch=batch)))
    assert feed_all(flow, NUMBERS) == NUMBERS


def test_graph_that_needs_a_full_batch_without_declaring_it_answers(flow, add_graph):
    flow.add(definition(a=graph(add_graph(create_model("y = Reshape(x, four)")), batch=PADDED)))
    assert feed_all(flow, [*NUMBERS, [7]]) == [*NUMBERS, [7]]


def test_padding_with_zeros_does_not_fail_a_division(flow, add_graph):
    name = add_graph(create_model("y = Div(four, x)", 4, "int64"))
    flow.add(definition(a=graph(name, batch=PADDED)))
    assert feed_all(flow, [[1], [2]]) == [[4], [2]]


def test_graph_with_a_fallback_node_gives_each_message_its_own_result(flow, add_graph):
    name = add_graph(create_model("y = Unique(x)", output="float[M]"))
    flow.add(definition(a=graph(name, batch=FOUR)))
    assert feed_all(flow, [[4], [3, 3], [2], [1]]) == [[4], [3], [2], [1]]


def test_output_without_a_batch_axis_is_returned_whole(flow, add_graph):
    name = add_graph(create_model("y = Add(table, x)", dtype="int64", output="int64[3]"))
    flow.add(definition(a=graph(name, batch={"size": 3})))
    assert feed_all(flow, [[0], [10], [20]]) == [[5, 6, 7], [15, 16, 17], [25, 26, 27]]


def test_new_version_that_mixes_rows_is_not_batched(flow, add_graph):
    flow.add(definition(a=graph(add_graph(create_model("y = Identity(x)")), batch=FOUR)))
    assert feed_all(flow, NUMBERS) == NUMBERS
    add_graph(create_model("s = CumSum(x, zero)  y = Neg(s)"))
    assert feed_all(flow, NUMBERS) == [[-1], [-10], [-100], [-1000]]


def test_graph_that_reads_a_variable_gives_each_message_its_own_result(flow, add_graph):
    variable = f"/api/v1/sessions/default/variables/{flow.name}"
    flow.http.put(variable, json={"data": [2]}).raise_for_status()
    model = """g (float[N] x, float[1] k) => (float[N] y) <int64 zero = {0}>
        { s = CumSum(x, zero)  y = Mul(s, k) }"""
    name = add_graph(text_model(model), {"read_variables": {"k": flow.name}})
    flow.add(definition(a=graph(name, batch=FOUR)))
    assert feed_all(flow, NUMBERS) == [[2], [20], [200], [2000]]


def test_nested_batch_and_following_chain_keep_messages_apart(flow, add_graph):
    name = add_graph(create_model(CUMULATIVE_SUM))
    inner = FlowClient(flow.http, f"{flow.name}-inner")
    inner.add(definition(a=graph(name, batch=FOUR)))
    nested = {"flow": inner.name, "inputs": {"x": "first.y"}}
    stages = {"first": graph("same", batch=FOUR), "b": graph("same", "nested.y")}
    flow.add(definition(nested=nested, **stages, c=graph(name, "b.y")))
    assert feed_all(flow, NUMBERS * 3) == NUMBERS * 3

    window = {"x": {"from": "x", "batch": {"size": 2, "split": False}}}
    response = flow.put(definition(a=nested | {"inputs": window}))
    expect_problem(response, 422, "invalid_flow", "nested flow cannot have a window")


@pytest.mark.parametrize("batch", [{"size": 2, "split": False}, {"window_seconds": 10**7}])
def test_window_still_aggregates(flow, add_graph, batch):
    flow.add(definition(a=graph(add_graph(create_model(CUMULATIVE_SUM)), batch=batch)))
    for value in NUMBERS[:2]:
        flow.feed({"x": value}, timestamp=1)
    assert flow.drain() == [[1, 11]]


@pytest.mark.parametrize("rows", ["N", 4])
def test_bad_input_of_a_graph_fails_only_its_message(flow, add_graph, rows):
    name = add_graph(create_model("y = Gather(table, x)", rows, "int64"))
    flow.add(definition(a=graph(name, batch=PADDED)))
    first, failed, *others = feed_all(flow, [[0], [9], [1], [2]])
    assert [first, *others] == [[5], [6], [7]]
    assert "Gather" in failed


@pytest.mark.parametrize(("bad_value", "detail"), [(-1, "minus one"), (-2, "signal 9")])
def test_bad_input_of_a_function_fails_only_its_message(flow, bad_value, detail):
    flow.add(definition([VECTOR], a=function("add_row_count", batch={"size": 2})))
    failed, *others = feed_all(flow, [[bad_value], [10], [20], [30]])
    assert others == [[11], [22], [32]]
    assert detail in failed


def test_retry_does_not_wait_behind_a_paused_generator(flow, flow_server):
    stage = function("repeat_rows", batch={"size": 2}, queue={"depth": 4})
    flow.add(definition([VECTOR], a=stage))
    flow.post("/load").raise_for_status()
    with flow_server.paused("function_main"):
        for value in (-1, 1, 2, 3):
            flow.feed({"x": [value]})
    assert "a negative number" in flow.fetch()["error"]["detail"]
    assert flow.drain() == np.repeat([[1], [2], [3]], 20, axis=0).tolist()


def fetch_by_transaction(flow, values):
    """Feed `values`, and return for each the `y` of its results, then any error's detail."""
    streams = {flow.feed({"x": [value]}): [] for value in values}
    flow.feed(end_of_stream=True)
    while not (result := flow.fetch())["end_of_stream"]:
        if "error" in result:
            streams[result["transaction_id"]].append(result["error"]["detail"])
        elif result["outputs"]:
            streams[result["transaction_id"]] += result["outputs"]["y"]
    return list(streams.values())


def test_generator_that_fails_after_yielding_fails_only_the_bad_message(flow):
    flow.add(definition([VECTOR], a=function("count_down", batch={"size": 3})))
    first, bad, last = fetch_by_transaction(flow, [10, 2, 20])
    assert (first, last) == ([9, 8, 7], [19, 18, 17])
    assert "a negative number" in bad[-1]


def test_generator_whose_retry_yields_other_values_is_not_continued(flow):
    stage = function("count_down", batch={"size": 2}, params={"adds_row_count": True})
    flow.add(definition([VECTOR], a=stage))
    *values, error = fetch_by_transaction(flow, [10, 2])[0]
    assert values == [11, 10]
    assert "yielded other values" in error


def test_tokenizer_does_not_pad_to_another_messages_text(flow, tmp_path):
    stage = {"function": "tokenizer", "files": {"tokenizer": "t.json"}, "inputs": {"text": "x"}}
    document = definition(a=stage | {"batch": {"size": 2}}) | {"outputs": {"y": "a.input_ids"}}
    content = write_tokenizer(tmp_path / "t.json", ["unknown", "a"]).read_bytes()
    form = {"definition": json.dumps(document), "files": ("t.json", content)}
    flow.http.put(flow.path, params={"wait": True}, files=form).raise_for_status()
    assert feed_all(flow, [["a"], ["a a a"]]) == [[[1]], [[1, 1, 1]]]
