"""A message that cannot be transferred fails its own request, and nothing else."""

import asyncio
import contextlib
import io
import itertools
import os
import resource
from pathlib import Path

import numpy as np
import psutil
import pytest

from app.workers import messages
from app.workers.channel import Channel, socket_pair
from app.workers.executors import Executor
from app.workers.messages import CompileLimits, FromExecutor, WorkerConfig
from app.workers.nodes import Node
from app.workers.tensors import Tensor
from tests.flow.client import FlowClient, definition, function
from tests.live_server import LiveServer, expect_problem
from tests.small_models import text_model

LARGE_COUNT = 100_000
SUM_AND_FILL = text_model(
    """sum_and_fill (float[N] x, int64[1] count) => (float[M] y) {
        total = ReduceSum(x)
        y = Expand(total, count)
    }"""
)
UNENCODABLE = Tensor("text", "string", (1,), ["\ud800"])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    functions_directory = Path(__file__).parents[1] / "flow" / "functions"
    data_directory = tmp_path_factory.mktemp("undeliverable") / "data"
    with LiveServer(data_directory, functions_dir=functions_directory) as live:
        yield live


@contextlib.contextmanager
def limit_resource(pid, kind, soft_limit):
    previous = resource.prlimit(pid, kind)
    resource.prlimit(pid, kind, (soft_limit, previous[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, kind, previous)


def limit_descriptors(pid):
    """Let the process open no more files."""
    in_use = set(map(int, os.listdir(f"/proc/{pid}/fd")))  # noqa: PTH208
    lowest_free = next(number for number in itertools.count() if number not in in_use)
    return limit_resource(pid, resource.RLIMIT_NOFILE, lowest_free)


def limit_file_size(pid):
    """Let the process neither create nor fill a block for a large tensor."""
    return limit_resource(pid, resource.RLIMIT_FSIZE, 64 << 10)


def post_arrays(client, **arrays):
    np.savez(body := io.BytesIO(), **arrays)
    headers = {"content-type": "application/x-npz", "accept": "application/json"}
    return client.post("/run", content=body.getvalue(), headers=headers)


@pytest.mark.parametrize(
    ("process", "limit", "input_count", "output_count"),
    [
        ("server", limit_file_size, LARGE_COUNT, 1),
        ("server", limit_descriptors, LARGE_COUNT, 1),
        ("server", limit_descriptors, 1, LARGE_COUNT),
        ("executor", limit_file_size, 1, LARGE_COUNT),
        ("executor", limit_descriptors, 1, LARGE_COUNT),
        ("executor", limit_descriptors, LARGE_COUNT, 1),
    ],
)
def test_exhausted_resource_fails_only_the_large_request(
    server, process, limit, input_count, output_count
):
    graph = server.graph("sum-and-fill")
    if graph.get().status_code == 404:
        graph.add(SUM_AND_FILL, {"specialize": False})
    large = {"x": np.ones(input_count, np.float32), "count": np.array([output_count])}
    expected = {"outputs": {"y": [input_count] * output_count}}
    assert post_arrays(graph, **large).json() == expected
    assert graph.run(x=[1, 2], count=[2]) == {"y": [3, 3]}
    (executor,) = server.workers("executor")

    with limit(server.process.pid if process == "server" else executor.pid):
        expect_problem(post_arrays(graph, **large), 503, "transfer_failed")
        assert graph.run(x=[1, 2], count=[2]) == {"y": [3, 3]}

    assert post_arrays(graph, **large).json() == expected
    assert server.workers("executor") == [executor]


@pytest.mark.parametrize("process", ["server", "function"])
def test_exhausted_resource_fails_only_one_transaction_of_a_function(server, process):
    flow = FlowClient(server.http, f"limited-{process}")
    input_spec = {"name": "x", "dtype": "float32", "shape": [-1]}
    flow.add(definition([input_spec], add_one=function("moody")))
    assert flow.run(x=[1]) == {"y": [2]}
    (worker,) = server.workers("function_main")

    with limit_file_size(server.process.pid if process == "server" else worker.pid):
        response = post_arrays(flow, x=np.ones(LARGE_COUNT, np.float32))
        expect_problem(response, 503, "transfer_failed")
        assert flow.run(x=[2]) == {"y": [3]}

    assert server.workers("function_main") == [worker]
    flow.delete(force=True)
    psutil.wait_procs([worker], timeout=60)


def test_unencodable_call_does_not_fail_the_others_in_its_packet(tmp_path):
    async def send_calls():
        config = WorkerConfig(str(tmp_path), 2**30, 1, 2**30, 10, 9, CompileLimits(1, 9, 2**40))
        executor = Executor("0:0", Node(0, "local", config), lambda: 1, lambda: None)
        calls = [
            messages.DescribeDevice(1, 0),
            messages.Run(2, 1, [UNENCODABLE], None, 5),
            messages.DescribeDevice(3, 0),
        ]
        try:
            return await asyncio.gather(*map(executor.call, calls)), executor.restarts
        finally:
            await executor.stop()

    (first, second, third), restart_count = asyncio.run(send_calls())
    assert (first.value["threads"], third.value["threads"], restart_count) == (1, 1, 0)
    assert "UnicodeEncodeError" in second.fault.detail


def test_unencodable_reply_does_not_fail_the_others_in_its_packet():
    executor_end, server_end = socket_pair()
    with executor_end, server_end:
        replies = [messages.Ran(1, [UNENCODABLE], 1, 0, 0, 0, 0), messages.Answer(2, "ok")]
        Channel(executor_end, messages.ToExecutor).send(replies)
        receiver = Channel(server_end, FromExecutor)
        (failure,), (reply,) = receiver.receive(), receiver.receive()
    assert (failure.id, failure.fault.code) == (1, "internal_error")
    assert reply == messages.Answer(2, "ok")
