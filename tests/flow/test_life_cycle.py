import json

import numpy as np
import tritonclient.http as triton
from typer.testing import CliRunner

from api.cli import main
from tests.flow.client import ROWS, FlowClient, definition, function, graph
from tests.live_server import eventually, expect_problem
from tests.small_models import UNKNOWN_OPERATOR, identity, scale, text_model

SIXFOLD = definition(first=graph("double"), second=graph("triple", "first.y"))


def test_adjacent_graphs_hand_over_inside_the_executor(flow):
    added = flow.add(SIXFOLD)
    assert (added["state"], added["job"]["state"]) == ("compiled", "succeeded")
    assert added["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["N", 2]}]
    assert flow.run(x=[[1, 2]]) == {"y": [[6, 12]]}
    summary = flow.summary()
    assert [(s["handed_over_by"], s["runs"]) for s in summary["stages"]] == [
        (None, 1),
        ("first", 1),
    ]
    assert [(queue["stage"], queue["depth"]) for queue in summary["queues"]] == [("first", 128)]
    expect_problem(flow.try_run(x=[1, 2]), 400, "invalid_shape", "'x'")
    assert flow.post("/unload").json()["state"] == "compiled"


def test_a_graph_that_fails_is_named_even_in_the_middle_of_a_chain(flow, flow_server):
    flow_server.graph("ints").add(identity("int64"))
    lookup = {"graph": "lookup", "inputs": {"i": "a.y"}}
    flow.add(definition(a=graph("ints"), pick=lookup, b=graph("same", "pick.y")))
    expect_problem(flow.try_run(x=[7]), 400, "run_failed", "Stage 'pick'")
    flow.feed({"x": [7]})
    assert flow.fetch()["error"]["detail"].startswith("Stage 'pick'")
    assert flow.run(x=[2, 0]) == {"y": [30, 10]}


def test_tritons_client_sees_a_flow_as_a_model(flow, flow_server):
    flow.add(SIXFOLD)
    with triton.InferenceServerClient(flow_server.address) as client:
        assert client.is_model_ready(flow.name)
        assert client.get_model_metadata(flow.name)["inputs"][0]["shape"] == [-1, 2]
        assert client.get_model_config(flow.name)["output"][0]["data_type"] == "TYPE_FP32"
        x = triton.InferInput("x", [1, 2], "FP32").set_data_from_numpy(np.ones((1, 2), "f4"))
        assert client.infer(flow.name, [x], "1").as_numpy("y").tolist() == [[6, 6]]
        assert client.get_inference_statistics(flow.name)["model_stats"][0]["inference_count"] == 1
        client.unload_model(flow.name)
        index = {each["name"]: each["state"] for each in client.get_model_repository_index()}
        assert index[flow.name] == "UNAVAILABLE"
        client.load_model(flow.name)
        assert client.is_model_ready(flow.name)


def test_changing_one_stage_recompiles_one_and_changing_placement_none(flow):
    flow.add(SIXFOLD)
    ranged = graph("triple", "first.y", options={"shape_ranges": {"x": [[1, 2], 2]}})
    changed = definition(first=graph("double"), second=ranged)
    flow.add(changed)
    assert flow.summary()["compiled_stages"] == ["second"]
    expect_problem(flow.try_run(x=[[1, 1]] * 3), 400, "shape_out_of_range", "Stage 'second'")
    assert flow.add(changed | {"deployment": {"stages": {"first": "0:0"}}})["version"] == 3
    assert flow.summary()["compiled_stages"] == []
    on_gpu = definition(a=graph("double", options={"device": "cuda"}))
    expect_problem(flow.put(on_gpu), 422, "invalid_flow", "Stage 'a'", "no CUDA device")


def test_a_session_on_the_host_refuses_a_stage_that_asks_for_a_gpu(flow_server):
    flow_server.http.post("/api/v1/sessions", json={"name": "host", "options": {"device": "cpu"}})
    flow_server.graph("double", "host").add(scale(2))
    flow = FlowClient(flow_server.http, "f", "host")
    on_gpu = definition(a=graph("double", options={"device": "cuda:0"}))
    expect_problem(flow.put(on_gpu), 422, "invalid_flow", "Stage 'a'", "placed on the host")
    flow.add(definition(a=graph("double", options={"device": "auto"})))
    assert (flow.run(x=[[1, 2]]), flow.stage("a")["running_on"]) == ({"y": [[2, 4]]}, ["0:0"])


def test_a_failed_compile_reports_every_stage_and_the_old_version_serves(flow, flow_server):
    flow.add(SIXFOLD)
    flow_server.graph("odd").add(UNKNOWN_OPERATOR, compile=False)
    broken = definition(
        a=graph("odd"), b=function("Broken"), c=function("add"), d=function("getpid")
    )
    detail = flow.put(broken).json()["detail"]
    for words in (
        "'a'",
        "NoSuchOperator",
        "'b': OSError: no licence",
        "'c'",
        "defines no function",
    ):
        assert words in detail
    assert flow.run(x=[[1, 1]]) == {"y": [[6, 6]]}


def test_a_new_version_of_a_graph_marks_the_flows_that_use_it(flow, flow_server):
    used, inner = flow_server.graph("changing"), FlowClient(flow_server.http, "inner")
    used.add(scale(2))
    inner.add(definition(a=graph("changing")))
    flow.add(definition(outer={"flow": "inner", "inputs": {"x": "x"}}))
    assert flow.run(x=[[1, 1]]) == {"y": [[2, 2]]}

    used.add(scale(3))
    assert "the graph 'changing'" in flow.get().json()["rebuild_reason"]
    assert flow.run(x=[[1, 1]]) == {"y": [[3, 3]]}
    assert not flow.get().json()["needs_rebuild"]

    used.add(identity("int64").replace(b" x)", b" other)").replace(b"(x)", b"(other)"))
    assert "Stage 'outer/a', input 'x'" in flow.get().json()["error"]["detail"]
    assert flow.run(x=[[1, 1]]) == {"y": [[3, 3]]}

    expect_problem(used.delete(), 409, "graph_in_use", "inner")
    expect_problem(inner.delete(), 409, "flow_in_use", flow.name)
    assert used.delete(force=True).status_code == 204
    expect_problem(flow.try_run(x=[[1, 1]]), 422, "invalid_flow", "no graph 'changing'")


def test_graphs_and_flows_do_not_share_names(flow, flow_server):
    flow.add(SIXFOLD, compile=False)
    expect_problem(flow_server.graph(flow.name).put(scale()), 409, "name_taken")
    expect_problem(FlowClient(flow_server.http, "same").put(SIXFOLD), 409, "name_taken")
    assert flow.state == "added"
    assert flow.run(x=[[1, 1]]) == {"y": [[6, 6]]}


def test_a_stage_reads_its_graphs_variables(flow, flow_server):
    def set_offset(value):
        variable = {"dtype": "float32", "shape": [1, 2], "data": [value, value]}
        flow_server.http.put("/api/v1/sessions/default/variables/offset", json=variable)

    set_offset(1)
    options = {"read_variables": {"b": "offset"}}
    flow.add(definition(a={"graph": "add", "options": options, "inputs": {"a": "x"}}))
    assert flow.run(x=[[1, 2]]) == {"y": [[2, 3]]}
    set_offset(5)
    assert flow.run(x=[[1, 2]]) == {"y": [[6, 7]]}


def test_deleting_a_session_ends_its_flows_processes(flow_server):
    flow_server.http.post("/api/v1/sessions", json={"name": "brief"})
    flow = FlowClient(flow_server.http, "f", "brief")
    flow.add(definition([ROWS], a=function("moody")))
    flow.post("/load")
    (pid,) = flow.stage("a")["pids"]
    expect_problem(flow_server.http.delete("/api/v1/sessions/brief"), 409, "session_not_empty")
    flow_server.http.delete("/api/v1/sessions/brief?force=true")
    eventually(lambda: pid not in [worker.pid for worker in flow_server.workers()])
    expect_problem(flow.get(), 404, "session_not_found")


def test_the_dashboard_and_the_metrics_show_each_stage(flow, flow_server):
    flow.add(SIXFOLD | {"outputs": {"<y>": "second.y"}})
    flow.run(x=[[1, 2]])
    assert flow.name in flow_server.http.get("/flows").text
    page = flow_server.http.get(flow.path.removeprefix("/api/v1")).text
    for words in ("queue 0 of 128", "handed over in the executor", " bottleneck", "&lt;y&gt;"):
        assert words in page
    line = f'{{flow="{flow.name}",outcome="success",session="default",stage="second"}} 1.0'
    assert line in flow_server.http.get("/metrics").text


def test_the_commands_add_run_and_stream_a_flow(flow, flow_server, tmp_path):
    def command(*words):
        result = CliRunner().invoke(main, ["flow", *words, "--url", flow_server.url])
        assert result.exit_code == 0, result.output
        return result.stdout

    (file := tmp_path / f"{flow.name}.json").write_text(json.dumps(SIXFOLD))
    assert command("add", str(file)) == f"{flow.name}: version 1 is compiled.\n"
    assert command("compile", flow.name) == f"{flow.name}: version 1 is compiled.\n"
    assert json.loads(command("run", flow.name, "x=[[1,2]]", "--json"))["outputs"]["y"] == [[6, 12]]
    assert command("feed", flow.name, "x=[[2,2]]", "--id", "mine") == "mine\n"
    command("feed", flow.name, "--end")
    first, last = map(json.loads, command("fetch", flow.name, "--follow").splitlines())
    assert (first["outputs"], last["end_of_stream"]) == ({"y": [[12, 12]]}, True)
    assert "first.y" in command("summary", flow.name)
    assert flow.name in command("list")
    command("remove", flow.name)
    expect_problem(flow.get(), 404, "flow_not_found")


def test_a_flow_answers_after_its_executor_was_killed(flow, flow_server):
    flow.add(SIXFOLD)
    flow.post("/load")
    with flow_server.paused("executor_main") as (executor,):
        flow.feed({"x": [[1, 1]]})
        executor.kill()
    assert flow.fetch()["outputs"] == {"y": [[6, 6]]}


def test_a_chain_compiles_a_slice_that_only_a_run_can_size(flow, flow_server):
    flow_server.graph("kept").add(
        text_model(
            """kept (float[N] x) => (float[M] y) {
                on = Cast<to = 9>(x)
                some = Compress(x, on)
                y = Neg(some)
            }"""
        )
    )
    flow.add(definition(a=graph("same"), b=graph("kept", "a.y"), c=graph("same", "b.y")))
    flow.feed({"x": [0, 4]})
    assert flow.run(x=[1, 0, 2]) == {"y": [-1, -2]}
    assert flow.fetch()["outputs"] == {"y": [-4]}


def test_a_run_that_times_out_leaves_nothing_open(flow, flow_server):
    flow.add(SIXFOLD)
    flow.post("/load")
    with flow_server.paused("executor_main"):
        late = flow.post("/run", json={"inputs": {"x": [[1, 1]]}, "timeout_seconds": 0.01})
        expect_problem(late, 504, "deadline_exceeded")
    eventually(lambda: flow.summary()["open_transactions"] == 0)
