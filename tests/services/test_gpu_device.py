"""A server with a CPU and a GPU. Triton's interpreter stands in for the GPU."""

import numpy as np
import psutil
import pytest

from tests.api.rest.test_memory import Layers, place
from tests.live_server import LiveServer, SessionClient, eventually, expect_problem
from tests.small_models import scale, text_model


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        server = LiveServer(tmp_path_factory.mktemp("gpu") / "data")
    with server:
        yield SessionClient(server)


def devices(session):
    return {each["id"]: each for each in session.server.http.get("/api/v1/devices").json()["items"]}


def test_auto_takes_the_gpu_and_the_option_moves_a_graph(session):
    assert [each["name"] for each in devices(session).values()] == ["cpu", "cuda:0"]
    graph = session.graph("double", scale(2))
    for options, name, logical_id in (({}, "cuda:0", "0:1"), ({"device": "cpu"}, "cpu", "0:0")):
        graph.patch(**options).raise_for_status()
        assert graph.run(x=[[1, 2]]) == {"y": [[2, 4]]}
        assert graph.get("/summary").json()["device"] == name
        assert graph.get().json()["devices"] == [logical_id]
    expect_problem(graph.patch(precision="fp16"), 422, "invalid_option", "needs a GPU")
    expect_problem(graph.patch(device="cuda:1"), 422, "device_unavailable", "0:1 (cuda:0)")
    graph.patch(device="cuda", precision="tf32").raise_for_status()
    assert graph.run(x=[[1, 2]]) == {"y": [[2, 4]]}
    libraries = " ".join(m.path for m in psutil.Process(session.server.process.pid).memory_maps())
    assert [name for name in ("llvmlite", "torch", "triton", "/ray/") if name in libraries] == []


def test_memory_bases_lie_in_the_gpus_regions(session):
    layers = Layers(session, input_shapes="[8,32]")
    needs = layers.graph.get("/memory-bases").json()["needs"]
    session.put("/regions/host", bytes=1 << 16).raise_for_status()
    assert session.put("/regions/r", bytes=1 << 16, device="cuda:0").json()["device_id"] == "0:1"
    expect_problem(place(layers.graph, "const", region="host"), 422, "wrong_memory_type")
    place(layers.graph, "const").raise_for_status()
    place(layers.graph, "feature", needs["const"]).raise_for_status()
    layers.check()
    content = session.get("/regions/r/data").content
    assert any(content[: needs["const"]]) and any(content[needs["const"] :])
    assert not any(content[needs["const"] + needs["feature"] :])
    expect_problem(layers.graph.patch(device="cpu"), 422, "wrong_memory_type", "0:1")


def test_a_run_goes_to_its_regions_whose_content_is_lost_with_the_executor(session):
    graph = session.graph("triple", scale(3))
    session.put("/regions/in", bytes=64, device="0:1").raise_for_status()
    session.put("/regions/out", bytes=64, device="cuda:0").raise_for_status()
    session.put("/regions/near", bytes=64).raise_for_status()
    session.put("/streams/s").raise_for_status()
    session.send("PUT", "/regions/in/data", np.float32([1, 2]).tobytes()).raise_for_status()

    def run(output):
        places = {
            "inputs": {"x": {"region": "in", "shape": [1, 2]}},
            "output_regions": {"y": {"region": output}},
        }
        return graph.post("/run", json=places | {"stream": "s"})

    for output in ("out", "near"):
        run(output).raise_for_status()
        content = session.get(f"/regions/{output}/data", bytes=8).content
        assert np.frombuffer(content, np.float32).tolist() == [3, 6]
    psutil.Process(devices(session)["0:1"]["executors"][0]["pid"]).kill()
    eventually(lambda: session.get("/regions/in").json()["lost"])
    expect_problem(run("out"), 409, "region_lost", "'in'")
    session.send("POST", "/streams/s/synchronize")
    assert not session.get("/regions/near").json()["lost"]
    graph.patch(device="cpu").raise_for_status()
    expect_problem(run("out"), 409, "wrong_device", "0:1")


def test_a_sequence_keeps_its_state_on_the_gpu_and_other_devices_refuse_it(session):
    model = text_model(
        "total (float[1] x, float[1] h) => (float[1] y, float[1] next) "
        "{ y = Add(x, h)  next = Identity(y) }"
    )
    session.put("/variables/h", data=[10]).raise_for_status()
    bound = {"read_variables": {"h": "h"}, "write_variables": {"next": "h"}}
    on_gpu = session.graph("on-gpu", model, **bound)
    on_cpu = session.graph("on-cpu", model, device="cpu", **bound)
    step = {"inputs": {"x": [2]}, "sequence_id": "s"}
    on_gpu.post("/run", json=step | {"sequence_start": True}).raise_for_status()
    expect_problem(on_cpu.post("/run", json=step), 409, "wrong_device", "0:1")
    assert on_gpu.post("/run", json=step).json()["outputs"] == {"y": [14]}


def test_a_stream_stays_where_it_began_and_takes_graphs_of_any_device(session):
    graphs = {"0:0": session.graph("near", scale(2), device="cpu")}
    graphs["0:1"] = session.graph("far", scale(2))
    for first, second in (("0:0", "0:1"), ("0:1", "0:0")):
        assert session.put("/streams/mixed").json()["device_id"] is None
        for device in (first, second, first):
            ran = graphs[device].post("/run", json={"inputs": {"x": [[1, 2]]}, "stream": "mixed"})
            assert ran.json()["outputs"] == {"y": [[2, 4]]}
            assert graphs[device].get().json()["devices"] == [device]
            assert session.get("/streams/mixed").json()["device_id"] == first
        session.send("DELETE", "/streams/mixed").raise_for_status()
