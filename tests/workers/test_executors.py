import asyncio
import itertools
from dataclasses import replace
from pathlib import Path

from app.compiler.options import CompileOptions
from app.compiler.source import ModelFiles
from app.runtime.jit import GraphSource
from app.workers import messages
from app.workers.executors import Executor
from app.workers.messages import CompileLimits, WorkerConfig
from app.workers.nodes import Node
from app.workers.wiring import Setup


class PoisonedNode(Node):
    def start_worker(self, _, *arguments):
        return super().start_worker("tests.workers.poisoned_executor", *arguments)

    def has(self, device):
        return True


def outcome_of_a_run(device, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))

    async def run():
        config = WorkerConfig(str(tmp_path), 2**30, 1, 2**30, 10, 9, CompileLimits(1, 9, 2**40))
        node = PoisonedNode(0, "here", config)
        executor = Executor("0:1", node, itertools.count(1).__next__, lambda: None)
        executor.start(replace(config, device=device))
        source = GraphSource(ModelFiles("", {}, ""), CompileOptions())
        executor.open(messages.Open(1, source, Setup(), False, None), print)
        try:
            reply = await executor.call(messages.Run(1, 1, [], None, 5))
            return reply.fault, executor.restarts, executor.failure
        finally:
            await executor.stop()

    return asyncio.run(run())


def test_a_lost_device_gets_a_new_executor_until_the_guilty_run_is_found(tmp_path, monkeypatch):
    fault, restarts, failure = outcome_of_a_run("cuda:0", tmp_path, monkeypatch)
    assert (fault.code, restarts, failure) == ("executor_crashed", 3, None)


def test_a_device_that_cannot_be_opened_is_down_and_says_why(tmp_path, monkeypatch):
    fault, _, failure = outcome_of_a_run("cuda:1", tmp_path, monkeypatch)
    assert fault == failure
    assert fault.code == "device_down" and "fallen off the bus" in fault.detail
