"""The process of one instance of a flow's function. It takes one message at a time."""

import contextlib
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from app import system
from app.workers.channel import Channel
from app.workers.errors import Fault
from app.workers.function_loading import CONTEXT, Function, as_tensor, explained_failure
from app.workers.function_messages import (
    Applied,
    Apply,
    Emitted,
    Invoke,
    Invoked,
    Resume,
    Start,
    Started,
    ToFunction,
)
from app.workers.held import TENSOR_LOST, Held
from app.workers.process import join_server
from app.workers.tensors import Tensor, value_of

_EMITTED_BETWEEN_WAITS = 8
_TRIES_OF_AN_INVOKE = 3
"""Its batch is lost if another caller in it is lost with its node, through no fault of this one."""


class _Server:
    def __init__(self, channel: Channel[ToFunction]) -> None:
        self.send = channel.send
        self._channel = channel
        self._work: deque[Start | Apply] = deque()
        self._answers: deque[Resume | Invoked] = deque()
        self._asking = threading.Lock()

    def next_work(self) -> Start | Apply:
        while not self._work:
            self._receive()
        return self._work.popleft()

    def ask(self, question: Emitted | Invoke) -> Resume | Invoked:
        with self._asking:
            self.send([question])
            while not self._answers:
                self._receive()
            return self._answers.popleft()

    def _receive(self) -> None:
        for message in self._channel.receive():
            if isinstance(message, Start | Apply):
                self._work.append(message)
            else:
                self._answers.append(message)


class Context:
    """What a function gets if it has a parameter `context`."""

    def __init__(self, server: _Server, apply: Apply, instance: int) -> None:
        self._server = server
        self._open = True
        self.transaction_id = apply.transaction
        self.timestamp = apply.timestamp
        self.instance = instance

    def invoke(self, key: str, /, **inputs: Any) -> dict[str, Any]:
        """Run the graph or flow that the stage binds to `key`."""
        if not self._open:
            raise RuntimeError("a context can invoke only until its own call returns")
        tensors = [as_tensor(name, value) for name, value in inputs.items()]
        answer = self._ask(Invoke(str(key), tensors), _TRIES_OF_AN_INVOKE)
        if answer.fault:
            raise answer.fault.error()
        return {tensor.name: value_of(tensor) for tensor in answer.outputs}

    def _ask(self, invoke: Invoke, tries: int) -> Invoked:
        answer = self._server.ask(invoke)
        assert isinstance(answer, Invoked)
        unfetched = any(isinstance(tensor.data, Held) for tensor in answer.outputs)
        lost = unfetched or (answer.fault and answer.fault.code == TENSOR_LOST)
        return self._ask(invoke, tries - 1) if lost and tries > 1 else answer

    def close(self) -> None:
        self._open = False


class _Instance:
    def __init__(self, server: _Server, start: Start) -> None:
        self._server = server
        self._start = start
        self.function = Function(start.spec)
        self._held_back_ns = 0
        """Of the present call. That time belongs to the stage that is slow to take its messages."""

    def apply(self, apply: Apply) -> Applied:
        if apply.fault:
            return Applied([], apply.fault, 0)
        started, self._held_back_ns = time.monotonic_ns(), 0
        try:
            with contextlib.closing(Context(self._server, apply, self._start.instance)) as context:
                outputs, fault = self._call(apply, context), None
        except Exception as error:
            outputs, fault = [], Fault.of(explained_failure(error, self._start))
        return Applied(outputs, fault, time.monotonic_ns() - started - self._held_back_ns)

    def _call(self, apply: Apply, context: Context) -> list[Tensor]:
        function = self.function
        if apply.inputs is None:
            result = function.flush(context)
        else:
            arguments: dict[str, Any] = {CONTEXT: context} if function.takes_context else {}
            for tensor in apply.inputs:
                if self._start.spec.gathers:
                    arguments.setdefault(tensor.name, []).append(value_of(tensor))
                else:
                    arguments[tensor.name] = value_of(tensor)
            result = function.call(**arguments)
        if not isinstance(result, Iterator):
            return function.tensors(result)
        for count, message in enumerate(result, 1):
            emitted = Emitted(function.tensors(message), count % _EMITTED_BETWEEN_WAITS == 0)
            if not emitted.waits:
                self._server.send([emitted])
                continue
            asked = time.monotonic_ns()
            answer = self._server.ask(emitted)
            self._held_back_ns += time.monotonic_ns() - asked
            if answer == Resume(wanted=False):
                break
        return []


def main() -> None:
    channel, _ = join_server(ToFunction)
    channel.socket.set_inheritable(False)
    os.register_at_fork(after_in_child=channel.socket.close)  # Or a death would go unnoticed.
    sys.dont_write_bytecode = True
    server = _Server(channel)
    start = server.next_work()
    assert isinstance(start, Start)
    os.nice(start.niceness)
    untouched = system.reserved_bytes() - system.resident_bytes(os.getpid(), mapped_files=False)
    if start.memory_bytes:
        system.limit_reserved_bytes(start.memory_bytes + untouched)
    try:
        instance = _Instance(server, start)
    except Exception as error:
        server.send([Started(Fault.of(explained_failure(error, start)))])
        return
    needed = max(system.reserved_bytes() - untouched, system.peak_private_bytes())
    server.send([Started(None, instance.function.has_state, needed)])
    while isinstance(work := server.next_work(), Apply):
        server.send([instance.apply(work)])


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        main()
