"""Collects a stage's messages into batches, by count or by timestamp."""

import asyncio
from collections.abc import Callable

from app.errors import InputError
from app.flow import arrays
from app.flow.definition import MOST_MESSAGES, BatchSpec
from app.flow.errors import at_stage
from app.flow.plan import Stage
from app.flow.split_batches import SplitBatchDispatcher
from app.flow.transactions import Values
from app.flow.work import Message, Outlet, Work
from app.workers.tensors import LARGEST_BYTES, is_container, size_of

_WAIT_OF_A_CALL_SECONDS = 0.01
"""The timeout of a batch that has none, once a caller is waiting for it."""


class Batcher:
    """A split batch answers each of its messages. A window answers only its newest."""

    def __init__(
        self,
        stage: Stage,
        spec: BatchSpec,
        outlet: Outlet,
        ready: Callable[[Work], None],
        wake: Callable[[], None],
    ) -> None:
        self._stage = stage
        self._spec = spec
        self._outlet = outlet
        self._ready = ready
        self._wake = wake
        self._dispatcher = SplitBatchDispatcher(stage, spec, outlet, ready) if spec.splits else None
        self._ports = [port for port, each in stage.node.connections.items() if each.batch]
        self._entries: list[Values] = []
        self._unanswered: list[Message] = []
        self._bytes = 0
        self._window: int | None = None
        self._timer: asyncio.TimerHandle | None = None
        self.overdue = False

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, message: Message) -> None:
        spec = self._spec
        try:
            entry = self._entry(message.parts[0])
            if spec.window_seconds:
                self._enter_window(message.transaction.timestamp, spec.window_seconds)
            self._make_fit(entry)
            self._count_bytes(entry)
        except ValueError as error:
            message.transaction.fail(at_stage(self._stage.name, InputError(f"{error}.")))
            self._outlet.finish(message, None)
            return
        if not spec.splits:
            self._pass_over()
        self._entries.append(entry)
        self._unanswered.append(message)
        waiting = None if message.transaction.fed else _WAIT_OF_A_CALL_SECONDS
        if len(self._entries) == spec.size:
            self._send(keep=self._entries[spec.stride :] if spec.stride else [])
        elif self._timer is None and (seconds := spec.timeout_seconds or waiting):
            self._timer = asyncio.get_running_loop().call_later(seconds, self._expire)

    def flush(self) -> None:
        """Send what there is. A sliding window starts again from empty."""
        self._send(keep=[])

    def end_stream(self) -> None:
        if self._spec.drop_remainder:
            self._pass_over()
        self.flush()
        self._window = None

    def _expire(self) -> None:
        self.overdue = True
        self._wake()

    def _entry(self, values: Values) -> Values:
        entry = {port: values[value] for port, value in self._stage.inputs.items()}
        for port in self._ports:
            if is_container(entry[port].dtype):
                raise ValueError(f"the input {port!r} is not a tensor, so it cannot be batched")
            if self._spec.mode == "stack":
                entry[port] = arrays.with_first_axis(entry[port])
            elif not entry[port].shape:
                raise ValueError(f'the input {port!r} is a scalar. Batch it with "mode": "stack"')
        if self._spec.splits and len({tensor.shape[0] for tensor in entry.values()}) > 1:
            raise ValueError("its inputs differ in their first size, so a batch cannot be split")
        return entry

    def _enter_window(self, timestamp: float, seconds: float) -> None:
        # In whole microseconds, since 0.3 // 0.1 is 2.
        window = round(timestamp * 1e6) // round(seconds * 1e6)
        if self._window is not None and window < self._window:
            raise ValueError(f"the timestamp {timestamp} lies in a window that has closed")
        if window != self._window:
            self.flush()
        elif len(self._entries) >= MOST_MESSAGES:
            raise ValueError(f"a window holds up to {MOST_MESSAGES:,} messages")
        self._window = window

    def _make_fit(self, entry: Values) -> None:
        """Unlike messages go in separate batches, but cannot share a window."""
        for port in self._ports if self._entries else ():
            old, new = self._entries[0][port], entry[port]
            if (old.dtype, old.shape[1:]) == (new.dtype, new.shape[1:]):
                continue
            if self._spec.splits:
                self.flush()
                return
            skip = self._spec.mode == "stack"
            raise ValueError(
                f"the input {port!r} is {new.dtype} {list(new.shape[skip:])}, but its window "
                f"began with {old.dtype} {list(old.shape[skip:])}"
            )

    def _count_bytes(self, entry: Values) -> None:
        """By count, a message must leave room for the others, or for its padding."""
        size, limit = size_of(list(entry.values())), min(self._outlet.max_bytes, LARGEST_BYTES)
        if (size * self._spec.size if self._spec.size else size + self._bytes) > limit:
            raise ValueError(f"its batch could take over {limit:,} bytes")
        self._bytes += size

    def _pass_over(self) -> None:
        while self._unanswered:
            self._outlet.finish(self._unanswered.pop(), None)

    def _send(self, keep: list[Values]) -> None:
        if self._timer:
            self._timer.cancel()
        entries, members, spec = self._entries, self._unanswered, self._spec
        self._entries, self._unanswered, self._bytes = keep, [], 0
        self._timer, self.overdue = None, False
        if not members:
            return
        if self._dispatcher:
            self._dispatcher.dispatch(members, entries)
            return
        values = dict(entries[-1])
        if spec.padding and spec.size:
            blank = {
                port: arrays.create_zero_rows(values[port], values[port].shape[0])
                for port in self._ports
            }
            entries = entries + [blank] * (spec.size - len(entries))
        for port in self._ports:
            values[port] = arrays.concatenated(port, [entry[port] for entry in entries])
        self._ready(Work(self._outlet, members, [values]))
