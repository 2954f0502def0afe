"""Readiness follows whether the executors answer."""

import asyncio
import errno
import os
import signal

from app.workers import executors, messages
from app.workers.executors import Executor
from app.workers.messages import CompileLimits, WorkerConfig
from app.workers.nodes import Node
from tests.live_server import eventually
from tests.small_models import scale


class CpuNode(Node):
    def __init__(self, cache_directory):
        limits = CompileLimits(1, 9, 2**40)
        super().__init__(
            0, "local", WorkerConfig(str(cache_directory), 2**30, 1, 2**30, 0, 9, limits)
        )
        self.start_error = None

    def has(self, device):
        return True

    def start_worker(self, *arguments):
        if self.start_error:
            raise self.start_error
        return super().start_worker(*arguments)


def test_server_and_model_are_not_ready_while_the_executor_is_frozen(start_server):
    server = start_server()
    server.graph("double").add(scale(2))
    paths = ("/v2/health/ready", "/v2/models/double/ready")
    with server.paused("executor"):
        eventually(lambda: not server.http.get(paths[0]).is_success)
        for response in map(server.http.get, paths):
            assert response.status_code == 400
            assert "device 0:0 does not answer" in response.json()["error"]
        assert server.http.get("/v2/health/live").is_success
    eventually(lambda: all(server.http.get(path).is_success for path in paths))


def test_hung_executor_is_replaced_and_its_call_is_answered(tmp_path, monkeypatch):
    async def call_frozen_executor():
        executor = Executor("0:0", CpuNode(tmp_path), lambda: 1, lambda: None)
        try:
            await executor.ask(messages.DescribeDevice)
            process = executor.process
            os.kill(process.pid, signal.SIGSTOP)
            with monkeypatch.context() as patch:
                patch.setattr(executors, "_MIN_HUNG_SECONDS", 1)
                reply = executor.call(messages.DescribeDevice(2, 0))
                await process.ended
            return (await reply).value["threads"], executor.restarts
        finally:
            await executor.stop()

    assert asyncio.run(call_frozen_executor()) == (1, 1)


def test_call_fails_while_no_process_can_start_and_the_device_recovers(tmp_path):
    async def call_twice():
        node, health_changed = CpuNode(tmp_path), asyncio.Event()
        node.start_error = OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        executor = Executor("0:0", node, lambda: 1, health_changed.set)
        try:
            failed = await executor.call(messages.DescribeDevice(1, 0))
            node.start_error = None
            health_changed.clear()
            await health_changed.wait()
            return failed.fault, await executor.ask(messages.DescribeDevice)
        finally:
            await executor.stop()

    fault, report = asyncio.run(call_twice())
    assert fault.code == "device_down" and "Too many open files" in fault.detail
    assert report["threads"] == 1
