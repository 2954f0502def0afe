import pytest

from tests.live_server import expect_problem
from tests.small_models import scale

SESSIONS = "/api/v1/sessions"


def test_a_session_is_created_from_json_as_curl_and_notepad_send_it(server):
    body = b'\xef\xbb\xbf{\r\n"name": "typed"\r\n}'
    headers = {"content-type": "application/x-www-form-urlencoded"}
    assert server.http.post(SESSIONS, content=body, headers=headers).status_code == 201
    assert {"default", "typed"} <= {s["name"] for s in server.http.get(SESSIONS).json()["items"]}
    assert len(server.http.get(SESSIONS, params={"limit": 1}).json()["items"]) == 1
    expect_problem(server.http.post(SESSIONS, content=body), 409, "session_exists")


@pytest.mark.parametrize("name", ["", "..", "a b", "a:b", "a\n", "é", "n" * 129])
def test_a_bad_name_is_refused(server, name):
    expect_problem(server.http.post(SESSIONS, json={"name": name}), 400, "invalid_name")


def test_graph_options_beat_session_options(server):
    options = {"max_variants": 3, "precision": "strict"}
    server.http.post(SESSIONS, json={"name": "layers", "options": options})
    graph = server.graph("g", "layers")
    added = graph.add(scale(), {"max_variants": 4}, compile=False)["options"]
    assert (added["max_variants"], added["precision"]) == (4, "strict")
    assert graph.patch(max_variants=None).json()["options"]["max_variants"] == 3

    misfit = server.http.patch(f"{SESSIONS}/layers", json={"options": {"input_shapes": "[1,9]"}})
    expect_problem(misfit, 422, "invalid_option", "graph 'g'")
    assert server.http.get(f"{SESSIONS}/layers").json()["options"] == options


def test_a_session_with_graphs_is_deleted_only_by_force(server):
    server.http.post(SESSIONS, json={"name": "full"})
    graph = server.graph("g", "full")
    graph.add(scale())
    expect_problem(server.http.delete(f"{SESSIONS}/full"), 409, "session_not_empty")
    assert server.http.delete(f"{SESSIONS}/full?force=true").status_code == 204
    expect_problem(graph.try_run(x=[[1, 2]]), 404, "session_not_found")
    expect_problem(server.http.delete(f"{SESSIONS}/default?force=true"), 409, "default_session")
