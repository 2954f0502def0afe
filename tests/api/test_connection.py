"""A request that offers a protocol upgrade is served as HTTP/1.1, with its body."""

import json
import socket
import time
from contextlib import contextmanager
from http.client import parse_headers

import numpy as np
import pytest

from tests.live_server import PATIENCE_SECONDS
from tests.small_models import layered, scale

H2C = {
    "Connection": "Upgrade, HTTP2-Settings",
    "Upgrade": "h2c",
    "HTTP2-Settings": "AAMAAABkAAQAAQAAAAIAAAAA",
}
WEBSOCKET = {"Connection": "keep-alive, upgrade", "UPGRADE": "websocket"}


def encode_head(method, path, headers, version="1.1"):
    fields = [f"{name}: {value}" for name, value in ({"Host": "localhost"} | headers).items()]
    return "\r\n".join([f"{method} {path} HTTP/{version}", *fields, "", ""]).encode()


def encode_body(value):
    return json.dumps({"inputs": {"x": [[value, 0]]}}).encode()


def encode_run(graph, value, headers, chunked=False, version="1.1"):
    body = encode_body(value)
    framing = {"Transfer-Encoding": "chunked"} if chunked else {"Content-Length": len(body)}
    if chunked:
        body = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in (body[:7], body[7:], b""))
    return encode_head("POST", graph.path + "/run", headers | framing, version) + body


@contextmanager
def open_connection(server):
    host, port = server.address.rsplit(":", 1)
    with socket.create_connection((host, int(port)), PATIENCE_SECONDS) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with connection.makefile("rb") as reader:
            yield connection, reader


def read_response(reader):
    status = int(reader.readline().split()[1])
    return status, reader.read(int(parse_headers(reader).get("content-length", 0)))


def read_output(reader):
    status, body = read_response(reader)
    assert status == 200, body
    return json.loads(body)["outputs"]["y"][0][0]


@pytest.fixture(scope="module")
def doubler(server):
    graph = server.graph("upgrade-doubler")
    graph.add(scale(2))
    return graph


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("upgrade", [H2C, WEBSOCKET])
def test_upgrade_requests_keep_their_bodies_and_their_order_in_a_pipeline(
    server, doubler, upgrade, chunked
):
    offers = [upgrade, {}, upgrade, upgrade, {}]
    with open_connection(server) as (connection, reader):
        for _ in range(2):
            requests = [encode_run(doubler, n, offer, chunked) for n, offer in enumerate(offers)]
            connection.sendall(encode_head("GET", "/v2", upgrade) + b"".join(requests))
            assert read_response(reader)[0] == 200
            assert [read_output(reader) for _ in offers] == [0, 2, 4, 6, 8]


def test_upgrade_request_may_be_split_at_any_byte(server, doubler):
    request = encode_run(doubler, 4, H2C, chunked=True)
    with open_connection(server) as (connection, reader):
        for index in range(1, len(request)):
            connection.sendall(request[:index])
            time.sleep(0.001)  # Lets the server read the two parts separately.
            connection.sendall(request[index:])
            assert read_output(reader) == 8


@pytest.mark.parametrize(
    ("headers", "version"), [(H2C | {"Connection": "Upgrade, close"}, "1.1"), (H2C, "1.0")]
)
def test_upgrade_request_that_closes_the_connection_keeps_its_body(
    server, doubler, headers, version
):
    with open_connection(server) as (connection, reader):
        connection.sendall(encode_run(doubler, 3, headers, version=version))
        assert read_output(reader) == 6
        assert reader.read() == b""


def test_large_upload_with_upgrade_gets_100_continue(server, graph):
    model, compute_expected = layered(seed=1, width=512)
    headers = H2C | {"Expect": "100-continue", "Content-Length": len(model)}
    with open_connection(server) as (connection, reader):
        connection.sendall(encode_head("PUT", graph.path + "?wait=true", headers))
        assert read_response(reader) == (100, b"")
        connection.sendall(model)
        assert read_response(reader)[0] == 201
    x = np.eye(1, 512, dtype=np.float32)
    np.testing.assert_allclose(graph.run(x=x.tolist())["y"], compute_expected(x), atol=1e-3)


def test_prune_with_upgrade_reads_keep(server, graph):
    for factor in (1, 2, 3):
        graph.add(scale(factor), compile=False)
    server.http.post(graph.path + "/prune", json={"keep": 10}, headers=H2C).raise_for_status()
    assert graph.get("/versions").json()["total"] == 3


def test_connect_request_is_refused(server):
    with open_connection(server) as (connection, reader):
        connection.sendall(encode_head("CONNECT", server.address, {}))
        assert read_response(reader)[0] == 400
