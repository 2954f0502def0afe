import re

import pytest

from tests.api.dashboard.crowded import PAGES, TABS, crowded_server
from tests.small_models import UNKNOWN_OPERATOR, scale


@pytest.mark.parametrize("compile", [True, False])
def test_every_tab_of_a_graph_with_no_code_says_why(server, graph, compile):
    graph.put(UNKNOWN_OPERATOR if compile else scale(), compile=compile)
    for tab in TABS:
        response = server.http.get(graph.path.removeprefix("/api/v1") + tab)
        assert response.status_code == 200
        assert ("NoSuchOperator" if compile else ">added<") in response.text


def test_a_browser_gets_an_error_as_a_page(server):
    response = server.http.get("/sessions/nowhere", headers={"accept": "text/html"})
    assert response.status_code == 404
    assert response.headers["content-type"] == "text/html; charset=utf-8"
    assert "no session" in response.text


def test_each_page_answers_with_1000_graphs_and_100000_jobs(tmp_path):
    with crowded_server(tmp_path / "data") as server:
        assert "All 100,000" in server.http.get("/").text
        assert "of 1,000" in server.http.get("/").text
        assert [page for page in PAGES if server.http.get(page).status_code != 200] == []


def test_behind_a_prefix_every_link_and_redirect_has_it(start_server):
    server = start_server(path_prefix="/ml/kiln/", token="open-sesame")
    origin, http = server.url.removesuffix("/ml/kiln"), server.http
    login = http.post("/login", data={"token": "open-sesame", "destination": "/jobs"})
    assert login.headers["location"] == "/ml/kiln/jobs"
    graph = server.graph("g")
    graph.add(scale())
    assert graph.run(x=[[1, 2]]) == {"y": [[2, 4]]}
    assert http.get("/openapi.json").json()["servers"] == [{"url": "/ml/kiln"}]
    assert http.get(f"{origin}/v2/health/live").status_code == 200

    pending, seen = ["/ml/kiln"], set()
    while pending:
        response = http.get(origin + (path := pending.pop()))
        assert response.status_code == 200, path
        if "text/html" in response.headers["content-type"]:
            addresses = set(re.findall(r'[" ](/[^"\s]*)"', response.text))
            assert [each for each in addresses if not each.startswith("/ml/kiln")] == []
            links = set(re.findall(r'(?:href|src)="(/[^"#]*)', response.text))
            pending += links - seen
            seen |= links
    assert "/ml/kiln/sessions/default/graphs/g/picture" in seen
