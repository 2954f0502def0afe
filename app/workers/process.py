"""A worker process: the server's handle on it, and the worker's own first steps."""

import asyncio
import logging
import os
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol, cast

import msgspec

from app import logs, system
from app.workers.channel import Channel, encode_packet, socket_pair
from app.workers.messages import DescribeDevice, Message, WorkerConfig
from app.workers.undeliverable import make_failure_message

logger = logging.getLogger("graphkiln")

_LINGER_SECONDS = 100e-6
_MOST_MISSES = 7
"""Each wait in vain doubles the sends before the next one, up to 2 to this power."""


class Worker(Protocol):
    """A worker on any node."""

    ended: asyncio.Future[str]
    """Resolves, once the process is gone, to how it ended."""
    lost: bool
    """Whether it ended because its node could no longer be reached."""
    pid: int
    """On its node; 0 until that is known."""

    @property
    def alive(self) -> bool: ...

    def send(self, message: Message) -> None: ...

    def kill(self) -> None: ...

    def resident_bytes(self, *, mapped_files: bool = True) -> int: ...


class StartWorker(Protocol):
    def __call__(
        self, module: str, incoming: Any, on_messages: Callable[[list[Any]], None]
    ) -> Worker: ...


class WorkerProcess[Incoming]:
    """Runs `module` in a child. All messages of one event-loop turn go in one packet."""

    def __init__(
        self,
        module: str,
        config: WorkerConfig,
        incoming: Any,
        on_messages: Callable[[list[Incoming]], None],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._incoming = incoming
        self._on_messages = on_messages
        self._outbox: list[Message] = []
        self._unsent: deque[list[Message]] = deque()
        self._open = True
        self._misses = self._sends_until_linger = 0
        self.ended: asyncio.Future[str] = self._loop.create_future()
        self.lost = False
        ours, theirs = socket_pair()
        arguments = [str(os.getpid()), str(theirs.fileno()), msgspec.json.encode(config).decode()]
        with theirs, ExitStack() as on_failure:
            on_failure.callback(ours.close)
            # -P keeps a foreign `app` in the current folder off the path. A session of its own
            # keeps Ctrl-C from the worker, so that the server can drain first.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
            on_failure.pop_all()
        self.pid = self._process.pid
        ours.setblocking(False)
        self._channel: Channel[Incoming] = Channel(ours, incoming)
        self._loop.add_reader(ours.fileno(), self._read)

    def send(self, message: Message) -> None:
        if not self._outbox:
            self._loop.call_soon(self._flush)
        self._outbox.append(message)

    def kill(self) -> None:
        if self._open:
            self._open = False
            self._loop.remove_reader(self._channel.socket.fileno())
            self._loop.remove_writer(self._channel.socket.fileno())
            self._channel.close()
            self._process.kill()
            waiting = self._loop.run_in_executor(None, self._process.wait)
            waiting.add_done_callback(lambda code: self.ended.set_result(_ending(code.result())))

    @property
    def alive(self) -> bool:
        return self._open

    def resident_bytes(self, *, mapped_files: bool = True) -> int:
        return system.resident_bytes(self.pid, mapped_files=mapped_files)

    def _flush(self) -> None:
        messages, self._outbox = self._outbox, []
        if self._open:
            self._unsent.append(messages)
            if len(self._unsent) == 1 and not self._write():
                self._loop.add_writer(self._channel.socket.fileno(), self._resume)
            elif len(messages) == 1 and self._open and type(messages[0]) is not DescribeDevice:
                self._await_quick_answer()

    def _await_quick_answer(self) -> None:
        """Going to sleep and waking up would take longer than a small model's run."""
        if self._sends_until_linger:
            self._sends_until_linger -= 1
        elif self._channel.linger(_LINGER_SECONDS):
            self._misses = 0
            self._read()
        else:
            self._sends_until_linger = 2**self._misses - 1
            self._misses = min(self._misses + 1, _MOST_MISSES)

    def _resume(self) -> None:
        if self._write() and self._open:
            self._loop.remove_writer(self._channel.socket.fileno())

    def _write(self) -> bool:
        """Send what waits; False if the socket is full."""
        while self._unsent and self._open:
            messages = self._unsent.popleft()
            try:
                self._channel.send_packet(encode_packet(messages))
            except BlockingIOError:
                self._unsent.appendleft(messages)
                return False
            except ConnectionError:
                self._unsent.clear()  # The reader takes the worker's last words, then sees it gone.
            except Exception as error:
                if len(messages) > 1:
                    self._unsent.extendleft([message] for message in reversed(messages))
                else:
                    self._fail_message(messages[0], error)
        return True

    def _fail_message(self, message: Message, error: Exception) -> None:
        """Fail the request of `message`. If it has none, the worker cannot go on without it."""
        try:
            failure = make_failure_message(message, error)
        except Exception:
            logger.exception("Cannot write to worker %d", self.pid)
            self.kill()
            return
        if isinstance(failure, self._incoming):
            self._loop.call_soon(self._on_messages, [cast(Incoming, failure)])
        else:
            self._unsent.appendleft([failure])

    def _read(self) -> None:
        try:
            messages = self._channel.receive()
        except BlockingIOError:
            return
        except EOFError:
            self.kill()
        except (OSError, msgspec.DecodeError):
            logger.exception("Cannot read from worker %d", self.pid)
            self.kill()
        else:
            self._on_messages(messages)


def _ending(code: int) -> str:
    return f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit status {code}"


def join_server(incoming: Any) -> tuple[Channel[Any], WorkerConfig]:
    """In the worker: tie its life to the server's, and take up the channel."""
    parent, descriptor, config = sys.argv[1:]
    system.die_with_parent(int(parent))
    logs.configure()
    connection = socket.socket(fileno=int(descriptor))
    return Channel(connection, incoming), msgspec.json.decode(config, type=WorkerConfig)
