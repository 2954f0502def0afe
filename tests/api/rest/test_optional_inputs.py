"""An input that has a default value, through each way into a server."""

import io
import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from tests.flow.client import FlowClient
from tests.live_server import LiveServer, expect_problem
from tests.small_models import text_model

SCALE = text_model("g (float[N] x, float[2] k = {10, 20}) => (float[N] y) { y = Mul(x, k) }")
INPUTS = {"x": [1, 2], "k": [3, 5]}
RESULT = {"outputs": {"y": [3, 10]}}
K_SPEC = {"name": "k", "dtype": "float32", "shape": [2]}


@pytest.fixture(scope="module")
def scale(server):
    graph = server.graph("optional-scale")
    graph.add(SCALE)
    return graph


def test_graph_lists_optional_inputs(scale, server):
    view = scale.get().json()
    assert ([spec["name"] for spec in view["inputs"]], view["optional_inputs"]) == (["x"], [K_SPEC])
    metadata = server.http.get(f"/v2/models/{scale.name}").json()
    assert metadata["optional_inputs"] == [{"name": "k", "datatype": "FP32", "shape": [2]}]
    expect_problem(scale.try_run(x=[1, 2], j=[1]), 400, "unknown_input", "optionally ['k']")
    expect_problem(scale.try_run(k=[1, 2]), 400, "missing_input", "'x'")


def test_json_npz_and_form_send_optional_input(scale):
    assert scale.run(x=[1, 2]) == {"y": [10, 40]}
    assert scale.run(**INPUTS) == RESULT["outputs"]
    archive = io.BytesIO()
    np.savez(archive, **{name: np.array(values, np.float32) for name, values in INPUTS.items()})
    headers = {"accept": "application/json"}
    assert scale.post("/run", content=archive.getvalue(), headers=headers).json() == RESULT
    fields = {name: (None, json.dumps(values)) for name, values in INPUTS.items()}
    assert scale.post("/run", files=fields).json() == RESULT


def test_inference_protocol_sends_optional_input(scale, server):
    inputs = [{"name": n, "datatype": "FP32", "shape": [2], "data": v} for n, v in INPUTS.items()]
    response = server.http.post(f"/v2/models/{scale.name}/infer", json={"inputs": inputs})
    assert response.json()["outputs"][0]["data"] == [3, 10]


def test_queued_run_and_verification_send_optional_input(scale, server):
    job = server.job(scale.post("/runs", json={"inputs": INPUTS}).json())
    assert server.http.get(f"/api/v1/jobs/{job['id']}/outputs").json() == RESULT
    job = server.job(scale.post("/verify", json={"inputs": INPUTS}).json())
    report = server.http.get(f"/api/v1/jobs/{job['id']}/verification").json()
    assert report["matches"]
    assert report["input_shapes"] == {"x": [2], "k": [2]}


def test_region_and_variable_supply_optional_input(session):
    graph = session.graph("scale", SCALE)
    session.put("/regions/r", bytes=64).raise_for_status()
    session.send("PUT", "/regions/r/data", np.float32([3, 5]).tobytes()).raise_for_status()
    assert graph.run(x=[1, 2], k={"region": "r"}) == RESULT["outputs"]
    session.put("/variables/factor", data=[7, 8]).raise_for_status()
    assert graph.patch(read_variables={"k": "factor"}).json()["optional_inputs"] == []
    assert graph.run(x=[1, 2]) == {"y": [7, 16]}
    expect_problem(graph.try_run(**INPUTS), 400, "unknown_input")


def test_waiting_requests_each_use_their_own_value(graph, server):
    graph.add(
        text_model("g (float[N, 1] x, float[1, 1] k = {10}) => (float[N, 1] y) { y = Mul(x, k) }")
    )
    assert graph.get("/summary").json()["batchable"]
    requests = [{"x": [[2]]} | ({"k": [[n]]} if n % 3 else {}) for n in range(12)]
    for inputs in requests:
        graph.run(**inputs)
    with ThreadPoolExecutor(len(requests)) as pool:
        with server.paused("executor"):
            futures = [pool.submit(graph.run, **inputs) for inputs in requests]
            server.await_waiting(graph, len(requests))
        results = [future.result()["y"] for future in futures]
    assert results == [[[2 * n if n % 3 else 20]] for n in range(12)]


@pytest.mark.parametrize(
    ("connections", "expected"), [({"x": "x"}, [10, 40]), ({"x": "x", "k": "x"}, [1, 4])]
)
def test_flow_stage_may_connect_optional_input(session, connections, expected):
    session.graph("scale", SCALE)
    flow = FlowClient(session.server.http, "flow", session.name)
    nodes = {"stage": {"graph": "scale", "inputs": connections}}
    flow.add({"inputs": ["x"], "nodes": nodes, "outputs": {"y": "stage.y"}})
    assert flow.run(x=[1, 2]) == {"y": expected}


def test_stored_signature_gains_optional_inputs_at_start(tmp_path):
    with LiveServer(tmp_path / "data") as server:
        server.graph("g").add(SCALE)
        server.graph("g").add(SCALE)
    with closing(sqlite3.connect(tmp_path / "data/graphkiln.db")) as database, database:
        statement = "UPDATE versions SET signature = json_remove(signature, '$.optional_inputs')"
        assert database.execute(statement).rowcount == 2
    with LiveServer(tmp_path / "data") as server:
        graph = server.graph("g")
        assert graph.get().json()["optional_inputs"] == [K_SPEC]
        assert graph.post("/run", params={"version": 1}, json={"inputs": INPUTS}).json() == RESULT
