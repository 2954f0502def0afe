"""Running a flow: one call, or a stream that is fed and fetched."""

import asyncio
from dataclasses import dataclass
from time import monotonic_ns, time

from app.errors import InputError
from app.flow.engine import Engine
from app.flow.mailbox import Fed, Result
from app.flow.transactions import Call, new_id
from app.services.errors import BusyError, ConflictError, DeadlineError, RequestError, TooLargeError
from app.services.flow_deployments import FlowDeployments, LiveFlow
from app.services.run_requests import RunRequest, check_outputs
from app.workers.messages import DEFAULT_PRIORITY, Ran
from app.workers.tensors import LARGEST_BYTES, Tensor, size_of


@dataclass(frozen=True)
class Feed:
    inputs: list[Tensor]
    transaction_id: str | None
    timestamp: float | None
    timeout_seconds: float
    partial: bool
    end_of_stream: bool


class FlowRuns:
    def __init__(self, deployments: FlowDeployments, max_open: int, max_bytes: int) -> None:
        self._deployments = deployments
        self._max_open = max_open
        self._max_bytes = max_bytes

    def _admit(self, live: LiveFlow, engine: Engine, size: int) -> None:
        held = live.unfed_bytes + engine.open_bytes
        if size > LARGEST_BYTES:
            raise TooLargeError(f"A request's tensors may take up to {LARGEST_BYTES:,} bytes.")
        if engine.open >= self._max_open:
            raise BusyError(
                f"The flow has {engine.open} open transactions "
                "(GRAPHKILN_MAX_FLOW_TRANSACTIONS). Try again shortly."
            )
        if held and held + size > self._max_bytes:
            raise BusyError(
                f"The flow's open transactions hold {held:,} bytes "
                "(GRAPHKILN_MAX_QUEUED_BYTES). Try again shortly."
            )

    async def run(self, live: LiveFlow, request: RunRequest) -> list[Tensor]:
        loaded = live.current or await self._deployments.ready(live)
        engine, stats, started = loaded.engine, live.stats, monotonic_ns()
        wanted, size = _wanted_outputs(engine, request), size_of(request.inputs)
        self._admit(live, engine, size)
        stats.waiting += 1
        try:
            if request.timeout_seconds is None:
                values = await engine.run(request.inputs, size, request.priority)
            else:
                async with asyncio.timeout(request.timeout_seconds):
                    values = await engine.call(Call(new_id(), request.priority), request.inputs)
        except Exception as error:
            stats.failed(monotonic_ns() - started)
            if isinstance(error, TimeoutError):
                seconds = request.timeout_seconds
                raise DeadlineError(f"The request's timeout of {seconds:g} s expired.") from None
            raise
        finally:
            stats.waiting -= 1
        ended = monotonic_ns()
        stats.succeeded(Ran(0, [], 1, 0, 0, ended - started, 0), started, ended)
        if request.outputs and (absent := [name for name in wanted if name not in values]):
            detail = f"No stage emitted the output {absent[0]!r} for this request."
            raise InputError(detail, "output_not_emitted")
        return [values[name] for name in wanted if name in values]

    async def feed(self, live: LiveFlow, feed: Feed) -> str:
        """The transaction's id, once all of its inputs are queued. On an error none is."""
        if feed.end_of_stream and (feed.inputs or feed.partial):
            raise RequestError("end_of_stream is a feed of its own, without inputs.")
        if feed.partial and feed.transaction_id is None:
            raise RequestError("A partial feed needs a transaction_id.")
        name, size = feed.transaction_id or new_id(), size_of(feed.inputs)
        if not feed.end_of_stream:
            self._admit(live, (await self._deployments.ready(live)).engine, size)
        live.unfed_bytes += size
        try:
            async with asyncio.timeout(feed.timeout_seconds), live.feeding:
                await self._feed(live, feed, name)
        except TimeoutError:
            raise BusyError(
                f"The flow had no room within {feed.timeout_seconds:g} s, so nothing was fed. "
                f"{len(live.mailbox)} results wait to be fetched."
            ) from None
        finally:
            live.unfed_bytes -= size
        return name

    async def _feed(self, live: LiveFlow, feed: Feed, name: str) -> None:
        if not feed.end_of_stream:
            await live.mailbox.room()
        engine = (await self._deployments.ready(live)).engine
        if live.mailbox.knows(name):
            raise ConflictError(
                f"The transaction {name!r} is under way, or has a result to fetch.",
                "transaction_exists",
            )
        inputs = None if feed.end_of_stream else _completed(live, engine, feed, name)
        if inputs is None and not feed.end_of_stream:
            return
        transaction = Fed(live.mailbox, name, DEFAULT_PRIORITY, feed.timestamp, engine.wake)
        transaction.ends_stream = feed.end_of_stream
        if inputs is not None:
            engine.check(inputs)
        live.mailbox.expect(transaction)
        was_open, live.stream_open = live.stream_open, not feed.end_of_stream
        engine.submit(transaction, inputs)
        try:
            await transaction.accepted
        except asyncio.CancelledError:
            if engine.withdraw(transaction):  # Otherwise it entered at the last moment.
                del live.mailbox.open[name]
                live.stream_open = was_open
                raise
        if feed.end_of_stream:
            _fail_partial_feeds(live)
        live.unfed_bytes -= size_of(live.partial_feeds.pop(name, []))

    async def fetch(self, live: LiveFlow, name: str | None, seconds: float) -> Result:
        try:
            async with asyncio.timeout(seconds):
                return await live.mailbox.fetch(name)
        except TimeoutError:
            what = "No result" if name is None else f"No result of the transaction {name!r}"
            raise DeadlineError(f"{what} came within {seconds:g} s.") from None


def _wanted_outputs(engine: Engine, request: RunRequest) -> list[str]:
    if request.is_wired or request.sequence_id is not None:
        raise RequestError("A flow takes no sequence_id, stream or regions.")
    if windowed := engine.plan.windowed_stage:
        raise ConflictError(
            f"The stage {windowed.name!r} makes windows of several transactions, so a run has "
            "no answer of its own. Use feed and fetch.",
            "stream_only",
        )
    if request.outputs is None:
        return list(engine.plan.outputs)
    check_outputs(engine.plan.signature, request.outputs)
    return request.outputs


def _completed(live: LiveFlow, engine: Engine, feed: Feed, name: str) -> list[Tensor] | None:
    """All the inputs of a transaction; None while a partial one still lacks some."""
    inputs = [*live.partial_feeds.get(name, ()), *feed.inputs]
    if len({tensor.name for tensor in inputs}) < len(inputs):
        raise InputError(f"The transaction {name!r} has been fed one of these inputs already.")
    if not feed.partial or len(inputs) >= len(engine.plan.signature.inputs):
        return inputs
    engine.check_some(inputs)
    if name not in live.partial_feeds and len(live.partial_feeds) >= live.mailbox.spec.depth:
        raise BusyError(f"{len(live.partial_feeds)} transactions still lack inputs.")
    live.partial_feeds[name] = inputs
    live.unfed_bytes += size_of(feed.inputs)
    return None


def _fail_partial_feeds(live: LiveFlow) -> None:
    error = InputError("The stream ended before all of its inputs were fed.", "missing_input")
    for name, inputs in live.partial_feeds.items():
        live.unfed_bytes -= size_of(inputs)
        live.mailbox.put(Result(name, time(), [], last=True, error=error))
    live.partial_feeds.clear()
