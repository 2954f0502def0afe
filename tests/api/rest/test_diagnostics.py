import io

import numpy as np
import pytest

from tests.live_server import expect_problem
from tests.small_models import LOOKUP, scale, text_model, with_external_weights

PRODUCT_THEN_SOFTMAX = text_model(
    """g (float[N, 64] a, float[64, 32] b) => (float[N, 32] y) {
        [product] p = MatMul(a, b)
        y = Softmax(p)
    }"""
)


def report(server, job):
    assert job.status_code == 202, job.text
    return server.http.get(f"/api/v1/jobs/{job.json()['id']}/verification?wait=true")


def test_a_profile_counts_the_last_runs_operations_for_products_only(graph):
    graph.add(PRODUCT_THEN_SOFTMAX, {"precision": "strict"})
    graph.run(a=np.ones((24, 64)).tolist(), b=np.ones((64, 32)).tolist())
    profile = graph.post("/profile").json()
    kernels = {kernel["kind"]: kernel for kernel in profile["kernels"]}
    product = kernels["matmul"]
    assert product["gflops"] * 1e9 * product["seconds"] == pytest.approx(2 * 24 * 64 * 32)
    assert kernels["loops"]["gflops"] is None
    assert sum(kernel["share"] for kernel in profile["kernels"]) == pytest.approx(1)
    assert 0.1 < profile["ceilings"]["gflops"] / profile["ceilings"]["threads"] < 1000


def test_a_profile_has_the_host_nodes_among_its_kernels(graph):
    graph.add(text_model("g (float[N, 9, 9] x) => (float[N] y) { a = Relu(x) [d] y = Det(a) }"))
    profile = graph.post("/profile").json()
    (host,) = (kernel for kernel in profile["kernels"] if kernel["kind"] == "host")
    assert (host["nodes"], host["gflops"], profile["untimed_tasks"]) == (["d"], None, 0)


def test_sample_inputs_keep_to_the_ranges_and_run(graph):
    graph.add(PRODUCT_THEN_SOFTMAX, {"shape_ranges": {"a": [[3, 9], 64]}})
    sample = graph.get("/sample-inputs").content
    assert np.load(io.BytesIO(sample))["a"].shape == (3, 64)
    assert graph.post("/run", content=sample).status_code == 200


def test_a_model_with_external_data_is_verified_on_generated_inputs(server, graph):
    model, data = with_external_weights([1, 2])
    files = {"model": model, "external_data": ("weights.data", data)}
    server.http.put(graph.path, files=files)
    found = report(server, graph.post("/verify")).json()
    assert (found["matches"], found["generated_inputs"]) == (True, True)
    assert found["first_difference"] is None


def test_inputs_that_cannot_run_fail_the_verify_job_with_the_cause(server, graph):
    graph.add(LOOKUP)
    job = graph.post("/verify", json={"inputs": {"i": [7]}})
    expect_problem(report(server, job), 409, "no_outputs", "failed", "pick")
    expect_problem(graph.post("/verify", json={"inputs": {"j": [0]}}), 400, "unknown_input")


@pytest.mark.parametrize("route", ["/compile", "/verify"])
def test_example_is_refused_if_a_field_would_not_apply(graph, route):
    graph.add(scale(2))
    body = {"inputs": {"x": [[1, 2]]}}
    for fields, text in (
        ({"timeout_seconds": 1}, "timeout_seconds"),
        ({"sequence_id": 7}, "sequence '7'"),
        ({"stream": "s"}, "no stream"),
        ({"outputs": ["z"]}, "'z'"),
    ):
        expect_problem(graph.post(route, json=body | fields), 400, "invalid_input", text)
    first_step = {"outputs": ["y"], "sequence_id": 7, "sequence_start": True}
    assert graph.post(route, json=body | first_step).status_code == 202
