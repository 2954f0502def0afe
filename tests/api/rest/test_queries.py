import pytest

from tests.live_server import expect_problem
from tests.small_models import LOOKUP, scale


def test_a_node_leads_to_its_task_and_back(graph):
    graph.add(LOOKUP.replace(b"[pick]", b'["/a/pick it"]'))
    node = graph.get("/nodes//a/pick it").json()
    assert node["op_type"] == "Gather"
    assert graph.get(f"/nodes/{node['id']}").json() == node
    assert "/a/pick it" in graph.get(f"/tasks/{node['tasks'][0]}").json()["nodes"]
    assert graph.get("/nodes/other").status_code == graph.get("/tasks/999").status_code == 404


def test_the_debug_dump_has_the_parts_that_were_asked_for(graph):
    graph.add(scale())
    dump = graph.get("/debug", flags="tasks,profile").json()
    assert {part for part in dump if dump[part]} == {"traceEvents", "tasks", "profile"}
    assert graph.get("/debug").json()["kernels"][0]["code"] is None
    assert "fmul" in graph.get("/debug", flags="code").json()["kernels"][0]["code"]
    expect_problem(graph.get("/debug", flags="all"), 400, "invalid_request", "kernels")


def test_gears_are_listed_with_the_one_last_used_and_can_be_the_only_shapes(graph):
    graph.add(scale(), {"gears": [1, 3], "gears_only": True})
    graph.run(x=[[1, 2]] * 3)
    gears = graph.get("/gears").json()
    assert (gears["kind"], gears["input_order"], gears["last_used"]) == ("batch_size", ["x"], 1)
    assert gears["gears"][1]["inputs"] == {"x": [3, 2]}
    assert gears["gears"][1]["outputs"][0]["shape"] == [3, 2]
    assert graph.try_run(x=[[1, 2]] * 2).status_code == 400


@pytest.mark.parametrize("options", [{"batching": False}, {"shape_ranges": "[2~8,2]"}])
def test_the_summary_names_the_option_that_prevents_batching(graph, options):
    graph.add(scale(), options)
    assert next(iter(options)) in graph.get("/summary").json()["not_batchable_reason"]


def test_metrics_count_requests_by_outcome(server, graph):
    graph.add(scale())
    graph.run(x=[[1, 2]])
    graph.try_run(x=[1])
    text = server.http.get("/metrics").text
    for outcome in ("success", "failure"):
        assert (
            f'{{graph="{graph.name}",outcome="{outcome}",session="default",version="1"}} 1.0'
            in text
        )
