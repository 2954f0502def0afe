import hashlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.live_server import eventually, expect_problem
from tests.small_models import UNKNOWN_OPERATOR, scale, text_model, with_external_weights


def test_a_graph_goes_through_its_states(graph):
    added = graph.add(scale(), compile=False)
    assert (added["state"], added["job"], added["needs_rebuild"]) == ("added", None, True)
    assert added["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["N", 2]}]
    expect_problem(graph.get("/summary"), 409, "not_compiled")
    for action, state in (
        ("unload", "added"),
        ("compile?wait=true", "compiled"),
        ("load", "loaded"),
        ("unload", "compiled"),
    ):
        for _ in range(2):
            assert graph.post(f"/{action}").status_code == 200
            assert graph.state == state
    assert graph.delete().status_code == 204
    expect_problem(graph.get(), 404, "graph_not_found")


def test_a_run_compiles_and_loads_when_needed(graph):
    graph.add(scale(), compile=False)
    assert graph.run(x=[[1, 2]]) == {"y": [[2, 4]]}
    assert graph.state == "loaded"


@pytest.mark.parametrize(
    ("model", "options", "code"),
    [
        (b"not a model", None, "invalid_model"),
        (with_external_weights([1, 2], "never-sent.data")[0], None, "invalid_model"),
        (scale(101), {"input_shapes": {"z": [1]}}, "invalid_option"),
        (scale(102), {"device": "cuda:0"}, "device_unavailable"),
    ],
)
def test_a_refused_upload_leaves_nothing_behind(server, graph, model, options, code):
    expect_problem(graph.put(model, options), 422, code)
    assert graph.get().status_code == 404
    assert not list((server.data_dir / "incoming").iterdir())
    eventually(lambda: hashlib.sha256(model).hexdigest() not in server.stored_files())


def test_a_failed_compile_is_reported_by_the_upload_the_graph_and_a_run(graph):
    expect_problem(graph.put(UNKNOWN_OPERATOR), 422, "invalid_model", "NoSuchOperator")
    assert graph.state == graph.get().json()["job"]["state"] == "failed"
    expect_problem(graph.try_run(x=[[1, 2]]), 422, "invalid_model", "NoSuchOperator")


@pytest.mark.parametrize("location", ["weights.data", "folder/weights.data"])
def test_external_data_comes_in_a_form_and_new_weights_give_new_answers(graph, location):
    for weight in (10, 20):
        model, data = with_external_weights([weight, 0], location)
        files = {"model": model, "external_data": ("weights.data", data)}
        assert graph.http.put(graph.path + "?wait=true", files=files).status_code == 201
        assert graph.run(x=[1, 2]) == {"y": [weight + 1, 2]}


def test_a_cut_off_form_is_refused(graph):
    body = b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\n' + scale()
    headers = {"content-type": "multipart/form-data; boundary=b"}
    expect_problem(graph.http.put(graph.path, content=body, headers=headers), 400, "cut_off")


def test_a_file_is_deleted_with_the_last_graph_that_uses_it(server, graph):
    model, twin = scale(103), server.graph(graph.name + "-twin")
    graph.add(model)
    twin.add(model, compile=False)
    graph.delete()
    assert twin.run(x=[[1, 0]]) == {"y": [[103, 0]]}
    twin.delete()
    eventually(lambda: hashlib.sha256(model).hexdigest() not in server.stored_files())


def test_old_code_serves_during_a_rebuild_that_cannot_change_its_answers(server, graph):
    graph.add(scale())
    with server.paused("compiler"):
        changed = graph.patch(gears=[1, 4]).json()
        assert (changed["needs_rebuild"], changed["state"]) == (True, "compiled")
        assert "gears" in changed["rebuild_reason"]
        assert graph.run(x=[[1, 2]]) == {"y": [[2, 4]]}
    assert server.job(changed["job"])["state"] == "succeeded"
    assert not graph.get().json()["needs_rebuild"]


def test_a_narrowed_range_holds_from_the_next_request(graph):
    graph.add(scale())
    graph.run(x=[[1, 2]] * 3)
    graph.patch(shape_ranges="[1~2,2]")
    expect_problem(graph.try_run(x=[[1, 2]] * 3), 400, "shape_out_of_range")
    assert graph.run(x=[[1, 2]]) == {"y": [[2, 4]]}


def test_an_input_of_unknown_rank_compiles_at_its_first_request(graph):
    graph.add(text_model("any (float[] x) => (float[] y) { y = Neg(x) }"))
    assert graph.run(x=[1, 2]) == {"y": [-1, -2]}
    assert graph.run(x=[[[3]]]) == {"y": [[[-3]]]}


def test_a_hot_shape_gets_a_variant_of_its_own_in_the_background(graph):
    def has_specialized_variant():
        for _ in range(20):
            assert graph.run(x=[[1, 2]]) == {"y": [[2, 4]]}
        (only_slice,) = graph.get("/summary").json()["slices"]
        return any(v["kind"] == "specialized" and v["hits"] for v in only_slice["variants"])

    graph.add(scale())
    eventually(has_specialized_variant)


def test_example_inputs_compile_what_only_a_request_can_show(graph):
    graph.add(text_model("g (float[] x) => (float[] y) { y = Softmax(x) }"))
    summary = graph.get("/summary").json()
    assert (summary["engines"], summary["kernel_count"]) == ({"cpu": 1, "host": 0}, 0)
    assert graph.post("/compile?wait=true", json={"inputs": {"x": [[1, 2]]}}).status_code == 200
    assert graph.get("/summary").json()["kernel_count"] > 0
    expect_problem(
        graph.post("/compile?wait=true", json={"inputs": {"z": 1}}), 400, "unknown_input"
    )


def test_concurrent_misses_with_different_values_compile_once(server, graph):
    graph.add(text_model("g (float[] x) => (float[] y) { y = Neg(x) }"))
    before = set(server.data_dir.glob("cache/slice-*/for-*"))
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda n: graph.run(x=[n] * n)["y"], range(1, 7)))
    assert answers == [[-n] * n for n in range(1, 7)]
    assert len(set(server.data_dir.glob("cache/slice-*/for-*")) - before) == 1


def test_what_may_not_be_folded_is_computed_at_load(graph):
    weights = ", ".join(map(str, range(100)))
    model = text_model(
        f"""g (float[N, 1] x) => (float[N, 100] y) <float[100] w = {{{weights}}}> {{
            zero = Constant<value = int64 {{0}}>() total = CumSum(w, zero) y = Add(x, total)
        }}"""
    )
    for limit, kernels_at_load in ((400, 0), (399, 1)):
        graph.add(model, {"max_fold_bytes": limit})
        assert graph.run(x=[[1]])["y"][0][-1] == 4951
        tasks = graph.get("/debug").json()["tasks"]
        assert sum(t["frame"] == "init" and t["kind"] == "kernel" for t in tasks) == kernels_at_load


def test_model_without_external_tensors_may_come_with_an_empty_data_file(graph):
    files = [("model", scale(2)), ("external_data", ("model.onnx.data", b""))]
    assert graph.http.put(graph.path, files=files).is_success
    assert graph.run(x=[[1, 2]]) == {"y": [[2, 4]]}
