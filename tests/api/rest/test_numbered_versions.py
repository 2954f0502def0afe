"""`PUT .../versions/N`, and the sources of uploads, for graphs and flows."""

import json

import pytest

from tests.flow.client import FlowClient, definition
from tests.flow.client import graph as graph_node
from tests.live_server import expect_problem
from tests.small_models import UNKNOWN_OPERATOR, scale, with_external_weights


class VersionedModel:
    """A graph or a flow, each of whose versions multiplies by a factor."""

    def __init__(self, session, kind):
        self._session, self._kind = session, kind
        is_flow = kind == "flow"
        self.client = (
            FlowClient(session.server.http, "m", session.name) if is_flow else session.graph("m")
        )

    def put(self, factor, version=None, **params):
        content = scale(factor)
        if self._kind == "flow":
            self._session.graph(f"times-{factor}", content)
            content = json.dumps(definition(a=graph_node(f"times-{factor}")))
        path = self.client.path + ("" if version is None else f"/versions/{version}")
        return self.client.http.put(path, content=content, params={"wait": True} | params)

    def get_factor(self, **params):
        response = self.client.post("/run", json={"inputs": {"x": [[1, 1]]}}, params=params)
        return response.json()["outputs"]["y"][0][0]

    def get_versions(self):
        return [item["version"] for item in self.client.get("/versions").json()["items"]]


@pytest.fixture(params=["graph", "flow"])
def model(request, session):
    return VersionedModel(session, request.param)


def test_versions_get_their_numbers_in_any_order_and_the_highest_serves(model):
    timestamp = 20260108143000
    for factor, version in ((7, 7), (2, timestamp), (3, 3), (5, 0)):
        assert model.put(factor, version).status_code == 201
    assert model.get_versions() == [0, 3, 7, timestamp]
    assert [model.get_factor(version=number) for number in (0, 3, 7)] == [5, 3, 7]
    assert model.get_factor() == 2
    assert model.put(4).json()["latest_version"] == timestamp + 1
    model.client.http.put(model.client.path + "/pin", json={"version": 0}).raise_for_status()
    assert model.client.post("/compile?wait=true").json()["version"] == 0
    assert model.get_factor() == 5


def test_same_content_changes_nothing_and_other_content_conflicts(model):
    created = model.put(2, version=7).json()
    repeated = model.put(2, version=7)
    assert (repeated.status_code, repeated.json()["job"]) == (200, None)
    assert repeated.json()["created_at"] == created["created_at"]
    expect_problem(model.put(3, version=7), 409, "version_exists", "Version 7")
    assert (model.get_versions(), model.get_factor()) == ([7], 2)


def test_deleted_number_can_be_given_new_content(model):
    model.put(2, version=1)
    model.put(3, version=2)
    assert model.get_factor(version=1) == 2
    model.client.delete("/versions/1").raise_for_status()
    assert model.put(4, version=1).status_code == 201
    assert model.get_factor(version=1) == 4


def test_upload_can_require_the_source_of_the_last_one(model):
    model.put(1)
    expect_problem(model.put(2, source="a", require_source="same"), 409, "source_mismatch")
    assert model.put(2, source="a", require_source="same_or_unknown").status_code == 201
    refused = model.put(3, source="b", require_source="same_or_unknown")
    expect_problem(refused, 409, "source_mismatch", "from a")
    assert model.put(3, source="a", require_source="same").status_code == 201
    assert model.get_versions() == [1, 2, 3]


def test_external_data_and_options_are_part_of_a_versions_content(graph):
    def put(weights, **options):
        content, data = with_external_weights(weights)
        files = {"model": content, "external_data": ("weights.data", data)}
        form = {"options": json.dumps(options)}
        return graph.http.put(graph.path + "/versions/4", files=files, data=form)

    assert put([1, 2], max_variants=3).status_code == 201
    assert put([1, 2], max_variants=3).status_code == 200
    expect_problem(put([1, 3], max_variants=3), 409, "version_exists", "other external data")
    expect_problem(put([1, 2], max_variants=4), 409, "version_exists", "other options")


def test_repeated_upload_of_a_failed_version_fails_again(graph):
    for _ in range(2):
        response = graph.http.put(graph.path + "/versions/2?wait=true", content=UNKNOWN_OPERATOR)
        assert (response.status_code, "NoSuchOperator" in response.text) == (422, True)


def test_flow_upload_with_a_file_that_no_node_takes_is_refused(session):
    session.graph("double", scale(2))
    files = {
        "definition": json.dumps(definition(a=graph_node("double"))),
        "files": ("new.json", b"{}"),
    }
    response = session.server.http.put(session.path + "/flows/f", files=files)
    expect_problem(response, 422, "invalid_flow", "'new.json'")
