import gzip
import io
import re

import numpy as np
import pytest

from api.access import HEALTH_PATHS, Access
from api.problems import ForbiddenError, UnauthorizedError
from app.settings import Settings
from tests.live_server import LiveServer, expect_problem
from tests.small_models import scale

TOKEN = {"authorization": "Bearer s3cret"}
HTML = {"accept": "text/html"}


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    data_dir = tmp_path_factory.mktemp("guarded") / "data"
    limits = {"max_upload_bytes": "10kB", "max_request_bytes": "10kB"}
    with LiveServer(data_dir, token="s3cret", **limits) as live:
        yield live


@pytest.fixture
def authorized(guarded):
    guarded.http.headers.update(TOKEN)
    yield guarded
    del guarded.http.headers["authorization"]


def test_every_route_but_the_health_probes_needs_the_token(guarded):
    paths = guarded.http.get("/openapi.json", headers=TOKEN).json()["paths"]
    calls = [(method, re.sub(r"{\w+}", "1", path)) for path in paths for method in paths[path]]
    calls += [("get", path) for path in ("/", "/jobs", "/openapi.json", "/static/dashboard.css")]
    for headers in (
        {},
        {"authorization": "Bearer wrong"},
        {"cookie": "graphkiln_login=9.é".encode()},
    ):
        open_paths = {
            p for m, p in calls if guarded.http.request(m, p, headers=headers).status_code != 401
        }
        assert open_paths == HEALTH_PATHS


def test_the_login_form_trades_the_token_for_a_cookie(guarded):
    http = guarded.http
    assert 'name="token"' in http.get("/jobs", headers=HTML).text
    assert http.post("/login", data={"token": "wrong"}).status_code == 401
    response = http.post("/login", data={"token": "s3cret", "destination": "//elsewhere.test"})
    assert response.headers["location"] == "/"
    assert "HttpOnly" in response.headers["set-cookie"]
    assert "s3cret" not in response.headers["set-cookie"]
    assert http.get("/jobs").status_code == 200
    http.post("/logout")
    assert http.get("/jobs").status_code == 401


def test_a_login_expires(monkeypatch):
    access = Access(Settings(token="s3cret"))
    headers = {b"cookie": f"graphkiln_login={access.new_cookie()}".encode()}
    monkeypatch.setattr("time.time", lambda: 2.0**40)
    with pytest.raises(UnauthorizedError):
        access.check("GET", "/", headers)


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"host": "rebound.test"}, "host_not_allowed"),
        ({"host": "localhost.rebound.test"}, "host_not_allowed"),
        ({"origin": "http://other.test"}, "cross_origin"),
        ({"origin": "http://127.0.0.1:1"}, "cross_origin"),
        ({"origin": "null"}, "cross_origin"),
        ({"sec-fetch-site": "cross-site"}, "cross_origin"),
    ],
)
def test_a_page_from_elsewhere_cannot_drive_a_local_server(server, graph, headers, code):
    expect_problem(server.http.get("/api/v1/sessions", headers=headers), 403, code)
    expect_problem(graph.post("/run", headers=headers), 403, code)


def test_the_servers_own_pages_and_links_to_them_are_let_in(server):
    assert server.http.get("/api/v1/sessions", headers={"origin": server.url}).is_success
    link = {"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"}
    assert server.http.get("/", headers=link).is_success


def test_an_allowed_host_may_be_the_host_or_the_origin_behind_a_proxy():
    access = Access(Settings(allowed_hosts="Models.test, other.test"))
    access.check("POST", "/", {b"host": b"models.test:443"})
    access.check("POST", "/", {b"host": b"127.0.0.1:8000", b"origin": b"https://models.test"})
    with pytest.raises(ForbiddenError):
        access.check("POST", "/", {b"host": b"models.test", b"origin": b"http://models.test:81"})


def test_an_upload_past_the_limit_is_refused_with_or_without_a_length(authorized):
    for body in (bytes(20_000), iter([bytes(20_000)])):
        expect_problem(authorized.graph("big").put(body), 413, "too_large", "MAX_UPLOAD_BYTES")


def test_the_request_limit_counts_bytes_after_decompression(authorized):
    graph = authorized.graph("g")
    graph.add(scale(), compile=False)
    archive = io.BytesIO()
    np.savez_compressed(archive, x=np.zeros((5000, 2), np.float32))
    for request in (
        {"content": b" " * 20_000},
        {"content": gzip.compress(b" " * 20_000), "headers": {"content-encoding": "gzip"}},
        {"content": archive.getvalue()},
    ):
        expect_problem(graph.post("/run", **request), 413, "too_large", "MAX_REQUEST_BYTES")
