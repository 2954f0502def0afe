"""A region keeps the bytes that still fit. Triton's interpreter stands in for a GPU."""

import resource
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from tests.live_server import LiveServer, SessionClient, eventually, expect_problem
from tests.small_models import scale

MIB = 1 << 20
BUDGET = 24 * MIB
CONTENT = np.random.default_rng(0).bytes(9 * MIB + 5)


@pytest.fixture(scope="module")
def gpu_server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        server = LiveServer(tmp_path_factory.mktemp("regions") / "data", memory_budget_bytes=BUDGET)
    with server:
        yield server


@pytest.fixture
def session(gpu_server):
    client = SessionClient(gpu_server)
    yield client
    client.delete("/regions/r", force=True).raise_for_status()


def put_region(session, size, device="cpu"):
    return session.put("/regions/r", bytes=size, device=device).raise_for_status().json()


def create_region(session, content, device="cpu"):
    put_region(session, len(content), device)
    session.send("PUT", "/regions/r/data", content).raise_for_status()


def read_region(session):
    return session.get("/regions/r/data").raise_for_status().content


def get_gpu(session):
    return session.server.http.get("/api/v1/devices").json()["items"][1]


@pytest.mark.parametrize("source", ["cpu", "cuda:0"])
@pytest.mark.parametrize("target", ["cpu", "cuda:0"])
def test_growing_and_shrinking_keep_the_bytes_that_fit(session, source, target):
    create_region(session, CONTENT, source)
    assert put_region(session, len(CONTENT) + 100, target)["device"] == target
    assert read_region(session) == CONTENT + bytes(100)
    kept = 5 * MIB + 1
    put_region(session, kept, source)
    assert read_region(session) == CONTENT[:kept]
    put_region(session, kept + 100, target)
    assert read_region(session) == CONTENT[:kept] + bytes(100)


def test_run_reads_a_tensor_that_was_moved(session):
    graph = session.graph("triple", scale(3), device="cpu")
    create_region(session, np.float32([1, 2]).tobytes(), "cuda:0")
    for device in ("cpu", "pinned", "cpu"):
        put_region(session, 128, device)
        assert graph.run(x={"region": "r", "shape": [1, 2]}) == {"y": [[3, 6]]}


def test_host_region_needs_no_budget_for_both_sizes(session):
    create_region(session, CONTENT)
    for size in (BUDGET - MIB, BUDGET, BUDGET - MIB):
        put_region(session, size)
    assert read_region(session).rstrip(b"\0") == CONTENT.rstrip(b"\0")


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_refused_resize_loses_nothing(session, device):
    create_region(session, b"kept", device)
    expect_problem(session.put("/regions/r", bytes=1 << 50, device=device), 422, "exceeds_budget")
    expect_problem(session.put("/regions/r", bytes=8, device="cuda:7"), 422, "device_unavailable")
    if device != "cpu":
        response = session.put("/regions/r", bytes=get_gpu(session)["budget_bytes"], device=device)
        expect_problem(response, 422, "exceeds_budget", "the old size")
    assert read_region(session) == b"kept"


def test_failed_allocation_loses_nothing(session):
    create_region(session, CONTENT)
    process = psutil.Process(session.server.process.pid)
    limits = process.rlimit(resource.RLIMIT_FSIZE)
    process.rlimit(resource.RLIMIT_FSIZE, (MIB, limits[1]))
    try:
        responses = [session.put("/regions/r", bytes=size * MIB) for size in (2, 12)]
    finally:
        process.rlimit(resource.RLIMIT_FSIZE, limits)
    for response in responses:
        expect_problem(response, 422, "out_of_memory", "File too large")
    assert read_region(session) == CONTENT


def test_resize_and_runs_exclude_each_other_and_a_write_waits(session):
    graph = session.graph("double", scale(2), device="cpu")
    create_region(session, np.float32([1, 2]).tobytes())
    request = {"inputs": {"x": {"region": "r", "shape": [1, 2]}}}
    with session.server.paused("executor_main"):
        job = graph.post("/runs", json=request).raise_for_status().json()
        expect_problem(session.put("/regions/r", bytes=64), 409, "region_in_use")
    assert session.server.job(job)["state"] == "succeeded"

    session.put("/streams/s").raise_for_status()

    def try_move():
        return session.put("/regions/r", bytes=12, device="cuda:0").is_success

    def is_run_refused():
        return graph.post("/run", json=request | {"timeout_seconds": 0.01}).status_code == 409

    with ThreadPoolExecutor(2) as pool, session.server.paused("executor_main"):
        moved = pool.submit(eventually, try_move)
        eventually(is_run_refused)
        refused = graph.post("/run", json=request | {"stream": "s"})
        expect_problem(refused, 409, "region_in_use", "resized or moved")
        written = pool.submit(session.send, "PUT", "/regions/r/data", b"last", offset=8)
    assert moved.result()
    written.result().raise_for_status()
    assert read_region(session) == np.float32([1, 2]).tobytes() + b"last"
    assert session.get("/streams/s").json()["pending"] == 0


def test_lost_region_is_resized_to_zeros(session):
    create_region(session, b"lost", "cuda:0")
    psutil.Process(get_gpu(session)["executors"][0]["pid"]).kill()
    eventually(lambda: session.get("/regions/r").json()["lost"])
    assert not put_region(session, 8, "cuda:0")["lost"]
    assert read_region(session) == bytes(8)
