from tests.flow.client import FlowClient, definition, graph
from tests.live_server import expect_problem
from tests.small_models import scale


def test_stages_run_on_a_gpu_within_its_limit_beside_stages_on_the_cpu(start_server, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    server = start_server()
    server.graph("double").add(scale(2), compile=False)
    flow = FlowClient(server.http, "mixed")
    nodes = {"a": graph("double"), "b": graph("double", "a.y"), "c": graph("double", "b.y")}

    def deploy(**deployment):
        flow.add(definition(fields={"deployment": deployment}, **nodes))
        assert flow.run(x=[[1, 2]]) == {"y": [[8, 16]]}
        stages = flow.summary()["stages"]
        return [(each["engine"], each["running_on"], each["handed_over_by"]) for each in stages]

    assert deploy(stages={"c": {"devices": "0:1", "spares": "0:0"}})[0] == ("device", ["0:1"], None)
    assert deploy(stages={"c": "0:0"}, devices={"0:1": {"memory_bytes": 150_000}}) == [
        ("device", ["0:1"], None),
        ("device", ["0:1"], "a"),
        ("cpu", ["0:0"], None),
    ]
    assert flow.summary()["compiled_stages"] == []
    expect_problem(flow.try_run(x=[[1, 2]] * 20_000), 422, "memory_limit", "Stage 'a'")
