from tests.flow.client import ROWS, FlowClient, definition, function, graph
from tests.live_server import eventually, expect_problem
from tests.small_models import scale


def versions(flow):
    return {each["version"]: each["serving"] for each in flow.get("/versions").json()["items"]}


def test_earlier_versions_can_be_named_rolled_back_to_and_pruned(flow, flow_server):
    http, one = flow_server.http, {"inputs": {"x": [[1, 1]]}}
    flow.add(definition(a=graph("double")))
    flow.add(definition(a=graph("triple")))
    assert versions(flow) == {1: False, 2: True}
    assert flow.post("/run?version=1", json=one).json()["outputs"] == {"y": [[2, 2]]}
    x = {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 1]}
    answer = http.post(f"/v2/models/{flow.name}/versions/1/infer", json={"inputs": [x]}).json()
    assert (answer["model_version"], answer["outputs"][0]["data"]) == ("1", [2, 2])
    assert flow.run(x=[[1, 1]]) == {"y": [[3, 3]]}
    expect_problem(flow.post("/run?version=9", json=one), 404, "version_not_found", "[1, 2]")

    assert flow.post("/rollback").json()["pinned_version"] == 1
    flow.add(definition(a=graph("double"), b=graph("triple", "a.y")))
    flow.post("/compile?wait=true")
    assert flow.run(x=[[1, 1]]) == {"y": [[2, 2]]}
    expect_problem(flow.post("/rollback"), 409, "no_earlier_version")
    expect_problem(http.delete(f"{flow.path}/versions/1"), 409, "version_in_use")
    assert "Unpin" in http.get(flow.path.removeprefix("/api/v1")).text

    flow.post("/prune")
    assert versions(flow) == {1: True, 3: False}
    http.delete(f"{flow.path}/pin")
    assert flow.run(x=[[1, 1]]) == {"y": [[6, 6]]}

    http.delete(f"{flow.path}/versions/3?force=true")
    assert flow.run(x=[[1, 1]]) == {"y": [[2, 2]]}
    assert flow.add(definition(a=graph("triple")))["version"] == 4


def test_a_stage_may_name_a_version_of_a_flow(flow, flow_server):
    inner = FlowClient(flow_server.http, "revised")
    inner.add(definition(a=graph("double")))
    inner.add(definition(a=graph("triple")))
    flow.add(definition(a={"flow": "revised", "version": 1, "inputs": {"x": "x"}}))
    assert flow.run(x=[[1, 1]]) == {"y": [[2, 2]]}


def test_a_graph_that_only_a_flows_history_names_can_be_deleted(flow, flow_server):
    flow_server.graph("outgrown").add(scale(2))
    flow.add(definition(a=graph("outgrown")))
    flow.add(definition(a=graph("triple")))
    assert flow_server.graph("outgrown").delete().status_code == 204
    expect_problem(flow.post("/rollback"), 422, "invalid_flow", "no graph 'outgrown'")
    assert flow.run(x=[[1, 1]]) == {"y": [[3, 3]]}


def test_a_loaded_version_serves_until_the_next_has_loaded(flow, tmp_path):
    flow.add(definition(a=graph("double")))
    flow.post("/load")
    too_small = {"deployment": {"devices": {"0:0": {"memory_bytes": 1}}}}
    expect_problem(
        flow.put(definition([ROWS], too_small, a=function("moody"))), 422, "memory_limit"
    )

    slow = function("SlowStart", params={"folder": str(tmp_path)})
    flow.put(definition([ROWS], a=slow), wait=False)
    eventually(lambda: len(list(tmp_path.iterdir())) == 2)
    assert flow.run(x=[[1, 1]]) == {"y": [[2, 2]]}
    (tmp_path / "open").touch()
    eventually(lambda: versions(flow)[3])
    assert flow.run(x=[[1, 1]]) == {"y": [[-1, -1]]}
    assert len(list(tmp_path.iterdir())) == 3


def test_a_rollback_to_a_version_that_cannot_load_is_refused(flow):
    too_small = {"deployment": {"devices": {"0:0": {"memory_bytes": 1}}}}
    flow.add(definition([ROWS], too_small, a=function("moody")))
    flow.add(definition(a=graph("double")))
    flow.post("/load")
    expect_problem(flow.post("/rollback"), 422, "memory_limit")
    assert (flow.run(x=[[1, 1]]), versions(flow)) == ({"y": [[2, 2]]}, {1: False, 2: True})


def test_run_of_a_version_that_starts_to_serve_by_its_compile_is_answered(flow):
    for name in ("double", "triple"):
        flow.put(definition(a=graph(name)), compile=False).raise_for_status()
    response = flow.post("/run", params={"version": 1}, json={"inputs": {"x": [[1, 2]]}})
    assert response.json() == {"outputs": {"y": [[2, 4]]}}
