"""Deleting and pruning spare the versions that flows pin, and the last working ones."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.flow.client import ROWS, FlowClient, definition, function, graph
from tests.live_server import expect_problem
from tests.small_models import UNKNOWN_OPERATOR, scale


@pytest.fixture
def scaler(flow_server, flow):
    """A graph whose versions 1, 2 and 3 multiply by their number."""
    client = flow_server.graph(f"{flow.name}-scaler")
    for factor in (1, 2, 3):
        client.add(scale(factor))
    yield client
    client.delete(force=True)


@pytest.fixture
def inner(flow_server, flow):
    client = FlowClient(flow_server.http, f"{flow.name}-inner")
    yield client
    client.delete(force=True)


def get_versions(model):
    return [item["version"] for item in model.get("/versions").json()["items"]]


def get_factor(model):
    return model.run(x=[[1, 1]])["y"][0][0]


def prune_versions(model, keep):
    model.post("/prune", json={"keep": keep}).raise_for_status()
    return get_versions(model)


def define_nesting_flow(flow, version):
    return definition(a={"flow": flow.name, "version": version, "inputs": {"x": "x"}})


def test_pinned_graph_version_is_neither_deleted_nor_pruned(flow, scaler):
    flow.add(definition(a=graph(scaler.name, version=1)))
    expect_problem(scaler.delete("/versions/1"), 409, "version_in_use", flow.name)
    assert prune_versions(scaler, keep=1) == [1, 3]
    assert get_factor(flow) == 1
    assert scaler.delete("/versions/1", force=True).status_code == 204


def test_version_that_a_function_invokes_is_not_pruned(flow, scaler):
    invokes = {"model": {"graph": scaler.name, "version": 2}}
    flow.add(definition([ROWS], a=function("moody", invokes=invokes)), compile=False)
    assert prune_versions(scaler, keep=1) == [2, 3]


def test_pin_in_an_older_flow_version_holds_until_that_is_deleted(flow, scaler):
    flow.add(definition(a=graph(scaler.name, version=1)))
    flow.add(definition(a=graph("double")))
    expect_problem(scaler.delete(), 409, "graph_in_use", f"'{flow.name}' (version 1)")
    assert prune_versions(scaler, keep=1) == [1, 3]
    flow.post("/rollback").raise_for_status()
    assert get_factor(flow) == 1
    flow.delete("/versions/1", force=True).raise_for_status()
    assert prune_versions(scaler, keep=1) == [3]


def test_pinned_flow_version_and_the_graphs_that_it_uses_are_kept(flow, inner, scaler):
    for name in (scaler.name, "double", "double"):
        inner.add(definition(a=graph(name)))
    flow.add(define_nesting_flow(inner, version=1))
    expect_problem(inner.delete("/versions/1"), 409, "version_in_use", flow.name)
    expect_problem(scaler.delete(), 409, "graph_in_use", inner.name)
    assert prune_versions(inner, keep=1) == [1, 3]
    assert get_factor(flow) == 3


def test_flow_upload_that_races_a_delete_never_pins_a_deleted_version(flow, scaler):
    with ThreadPoolExecutor() as pool:
        for number in range(4, 14):
            scaler.add(scale(), compile=False)
            pinning = definition(a=graph(scaler.name, version=number))
            upload = pool.submit(flow.put, pinning, compile=False)
            deletion = pool.submit(scaler.delete, f"/versions/{number}")
            statuses = upload.result().status_code, deletion.result().status_code
            assert statuses in ((201, 409), (422, 204))


def test_failed_and_uncompiled_graph_versions_do_not_count_toward_keep(scaler):
    for _ in range(2):
        assert scaler.put(UNKNOWN_OPERATOR).status_code == 422
    for _ in range(3):
        scaler.add(scale(), compile=False)
    assert prune_versions(scaler, keep=2) == [2, 3, 7, 8]


def test_failed_and_uncompiled_flow_versions_do_not_count_toward_keep(flow_server, flow, scaler):
    for name in ("double", "double", "triple", scaler.name):
        flow.add(definition(a=graph(name)))
    scaler.delete(force=True)
    flow_server.graph(scaler.name).put(UNKNOWN_OPERATOR)
    assert flow.put(definition(a=graph(scaler.name))).status_code == 422
    flow.add(definition(a=graph("double")), compile=False)
    # Version 4 serves, although its graph no longer compiles.
    assert flow.post("/compile?version=4&wait=true").status_code == 422
    assert prune_versions(flow, keep=2) == [2, 3, 4, 6]


def test_compiling_versions_are_kept_and_do_not_count(flow_server, flow, scaler):
    flow.add(definition(a=graph("double")))
    with flow_server.paused("compiler"):
        for _ in range(2):
            flow.add(definition(a=graph(scaler.name)), wait=False)
        assert prune_versions(flow, keep=1) == [1, 2, 3]
