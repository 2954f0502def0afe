"""Starts a function's process, and says why one has ended."""

import asyncio
from collections.abc import Callable
from typing import Any

from app.errors import LimitError
from app.flow.plan import Stage
from app.workers import function_messages as messages
from app.workers.errors import DeviceDownError, WorkerError
from app.workers.function_messages import FromFunction, FunctionSpec, Holding
from app.workers.messages import DEFAULT_PRIORITY
from app.workers.nodes import Node
from app.workers.process import Worker


def spawn(
    stage: Stage,
    node: Node,
    instance: int,
    share: int | None,
    receive: Callable[[Any], None],
    holding: Holding,
) -> Worker:
    assert isinstance(stage.work, FunctionSpec)
    process = node.start_worker("app.workers.function_main", FromFunction, receive)
    niceness = max(0, (stage.node.priority or DEFAULT_PRIORITY) - DEFAULT_PRIORITY)
    process.send(messages.Start(stage.work, instance, niceness, share, holding))
    return process


def died(process: Worker, share: int | None) -> WorkerError | DeviceDownError:
    ending = process.ended.result()
    if process.lost:
        return DeviceDownError(f"the function's node is down ({ending}).")
    hint = f" Its share of memory_bytes was {share:,} bytes." if share else ""
    return WorkerError(f"the function's process died ({ending}).{hint}", "function_crashed")


def too_slow(seconds: float, what: str) -> LimitError:
    return LimitError(f"the function took over {seconds:g} s {what}.", "function_timeout")


async def check_function(stage: Stage, node: Node) -> int:
    """Start the function in a process that ends at once. Gives the bytes that it needed."""
    started: asyncio.Future[list[messages.Started]] = asyncio.Future()
    process, seconds = (
        spawn(stage, node, 0, None, started.set_result, Holding()),
        node.config.max_run_seconds,
    )
    try:
        either: list[asyncio.Future[Any]] = [started, process.ended]
        await asyncio.wait(either, timeout=seconds, return_when="FIRST_COMPLETED")
    finally:
        process.kill()
    if not started.done():
        raise died(process, None) if process.ended.done() else too_slow(seconds, "to start")
    outcome = started.result()[0]
    if outcome.fault:
        raise outcome.fault.error()
    return outcome.memory_bytes
