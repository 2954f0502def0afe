import pytest

from tests.live_server import SessionClient, expect_problem
from tests.small_models import scale


def test_the_cpu_is_listed_with_its_logical_id_and_why_there_is_no_gpu(server):
    (cpu,) = server.http.get("/api/v1/devices").json()["items"]
    assert (cpu["id"], cpu["name"], cpu["healthy"]) == ("0:0", "cpu", True)
    response = server.graph("on-a-gpu").put(scale(2), {"device": "cuda:0"})
    expect_problem(response, 422, "device_unavailable", cpu["why_no_gpu"].rstrip("."))


@pytest.mark.parametrize(
    ("options", "code", "words"),
    [
        ({"device": "cuda"}, "device_unavailable", "no CUDA device"),
        ({"device": "1:0"}, "device_unavailable", "It has 0:0 (cpu)"),
        ({"precision": "fp16"}, "invalid_option", "needs a GPU"),
        ({"precision": "tf32", "device": "cpu"}, "invalid_option", "is a CPU"),
    ],
)
def test_what_the_devices_cannot_do_is_refused_at_every_layer(server, graph, options, code, words):
    graph.add(scale(2))
    for response in (
        graph.put(scale(3), options),
        graph.patch(**options),
        server.http.patch(SessionClient(server).path, json={"options": options}),
        server.http.post("/api/v1/sessions", json={"name": "gpus", "options": options}),
    ):
        expect_problem(response, 422, code, words)
    assert graph.run(x=[[1, 2]]) == {"y": [[2, 4]]}


def test_a_change_of_device_marks_a_rebuild(server, graph):
    graph.add(scale(2))
    with server.paused("compiler_main"):
        assert graph.patch(device="0:0").json()["rebuild_reason"] == "options changed: device"
    assert graph.run(x=[[1, 2]]) == {"y": [[2, 4]]}
    assert graph.get().json()["devices"] == ["0:0"]
