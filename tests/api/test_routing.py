"""Every route refuses the query parameters and bodies that it does not take."""

import re

import pytest

from tests.flow.client import FlowClient, definition
from tests.flow.client import graph as graph_node
from tests.live_server import expect_problem
from tests.small_models import scale

RUN = {"inputs": {"x": [[1, 1]]}}


@pytest.fixture(scope="module")
def operations(server):
    """The method, a path that names nothing that exists, and the description of each route."""
    paths = server.http.get("/openapi.json").json()["paths"]
    return [
        (method.upper(), re.sub(r"\{\w+\}", "404", path), operation)
        for path, methods in paths.items()
        for method, operation in methods.items()
    ]


@pytest.fixture(scope="module")
def versioned(server):
    graph = server.graph("routing-versions")
    for factor in (1, 2, 3):
        graph.add(scale(factor))
    return graph


def get_error(response):
    assert response.status_code == 422, (response.request, response.text)
    document = response.json()
    assert document["code"] == "invalid_request"
    return document["error" if response.url.path.startswith("/v2") else "detail"]


def get_query_parameters(operation):
    return [item for item in operation.get("parameters", ()) if item["in"] == "query"]


def test_unknown_query_parameter_is_refused_by_every_route(server, operations):
    for method, path, operation in operations:
        error = get_error(server.http.request(method, path + "?verison=1"))
        accepted = {parameter["name"] for parameter in get_query_parameters(operation)}
        assert "'verison'" in error
        assert set(re.search(r"takes (.*)\.", error)[1].split(", ")) == (accepted or {"none"})


def test_repeated_scalar_parameter_is_refused_by_every_route(server, operations):
    for method, path, operation in operations:
        for parameter in get_query_parameters(operation):
            if (name := parameter["name"]) not in ("outputs", "flags"):
                error = get_error(server.http.request(method, f"{path}?{name}=1&{name}=2"))
                assert f"'{name}' takes one value" in error


def test_body_is_refused_by_every_route_that_takes_none(server, operations):
    for method, path, operation in operations:
        if "requestBody" not in operation:
            response = server.http.request(method, path, json={"version": 2})
            assert "no request body" in get_error(response)


@pytest.mark.parametrize("path", ["/", "/jobs", "/sessions/default", "/login", "/openapi.json"])
def test_unknown_query_parameter_is_refused_by_pages(server, path):
    assert "'page'" in get_error(server.http.get(path + "?page=2"))


def test_refused_requests_change_nothing(versioned):
    http, path = versioned.http, versioned.path
    before = versioned.get().json()
    for response in (
        versioned.delete(version=2),
        http.request("DELETE", path, content=iter([b'{"version": 2}'])),
        http.request("DELETE", path, content=bytes(2 << 20)),
        versioned.post("/prune?keep=3"),
        versioned.post("/prune?keep"),
        versioned.post("/prune", json={"keep": True}),
        versioned.post("/rollback", json={"version": 1}),
        http.patch(path + "?version=1", json={"options": {"max_variants": 3}}),
        http.put(path + "/pin", json={"version": True}),
        http.put(path + "?precision=strict", content=scale(4)),
        http.post(f"/v2/repository/models/{versioned.name}/load", json={"version": 1}),
    ):
        get_error(response)
    assert "'kepp'; expected keep" in get_error(versioned.post("/prune", json={"kepp": 3}))
    expect_problem(versioned.post("/prune", content='{"keep": 3, "keep": 1}'), 400, "invalid_body")
    response = versioned.post("/load?version=1", json={"options": {"max_variants": 3}})
    expect_problem(response, 409, "version_not_serving", "version 3")
    assert versioned.get().json() == before
    assert versioned.get("/versions").json()["total"] == 3


def test_declared_parameters_and_empty_bodies_are_accepted(versioned):
    response = versioned.post("/run?version=1&priority=2&outputs=y", json=RUN)
    assert response.json() == {"outputs": {"y": [[1, 1]]}}
    assert versioned.get("/debug", flags=["tasks", "plan"]).status_code == 200
    for body in (b"{}", b"{ }\n", b"null", iter([b""])):
        assert versioned.post("/unload", content=body).status_code == 200


def test_feed_and_fetch_take_their_fields_as_query_parameters(server, versioned):
    flow = FlowClient(server.http, "routing-flow")
    flow.add(definition(a=graph_node(versioned.name)))
    assert "'inputs'" in get_error(flow.post("/feed?inputs=1", json=RUN))
    flow.post("/feed?transaction_id=a&timestamp=7", json=RUN).raise_for_status()
    result = flow.post("/fetch?transaction_id=a&timeout_seconds=60").json()
    assert (result["timestamp"], result["outputs"]) == (7, {"y": [[3, 3]]})
    flow.delete().raise_for_status()
