"""Puts one workload on the servers in turn, and checks what they answer."""

import json
import statistics
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks.cases import Case
from benchmarks.oracle import Oracle, Outputs, relative_error
from benchmarks.processes import wait_until_quiet
from benchmarks.serving.protocol import Message, decode, encode
from benchmarks.serving.servers import Server

MANY = 16
"""Connections of the throughput measurement."""

_SCRIPT = Path(__file__).with_name("post.lua")
_WARM_UP_SECONDS = 2


@dataclass(frozen=True)
class Workload:
    case: Case
    binary: bool

    @property
    def name(self) -> str:
        return f"{self.case.name}, {'binary' if self.binary else 'JSON'}"

    @property
    def route(self) -> str:
        return f"/v2/models/{self.case.model.name}/infer"

    def request(self, server: Server) -> Message:
        return encode("inputs", self.case.inputs(), self.binary and server.takes_binary)


@dataclass(frozen=True)
class Load:
    """What `wrk` saw."""

    per_second: float
    median_ms: float
    p99_ms: float
    failures: int


@dataclass(frozen=True)
class Outcome:
    many: Load
    one: Load
    error: float


def measure(
    workload: Workload, servers: Sequence[Server], rounds: int, seconds: int
) -> dict[str, Outcome]:
    """Each server's outcome, by its name."""
    expected = Oracle(workload.case.model.prepare()).run(workload.case.inputs())
    # The first load warms a server up; the second meets the code that it compiled meanwhile.
    errors = dict.fromkeys((server.name for server in servers), 0.0)
    for server in (*servers, *servers):
        pause(servers)
        errors[server.name] = max(errors[server.name], _check(server, workload, expected))

    loads: dict[tuple[str, int], list[Load]] = {}
    for _ in range(rounds):
        for connections in (MANY, 1):
            for server in servers:
                pause(servers)
                load = _wrk(server, workload, connections, seconds)
                loads.setdefault((server.name, connections), []).append(load)
    return {
        name: Outcome(_median(loads[name, MANY]), _median(loads[name, 1]), error)
        for name, error in errors.items()
    }


def pause(servers: Sequence[Server]) -> None:
    """Lets queued requests, spinning threads and background compiles end."""
    wait_until_quiet(lambda: sum(map(Server.cpu_seconds, servers)), window=0.25, patience=60)


def _check(server: Server, workload: Workload, expected: Outputs) -> float:
    """The worst error of a lone answer and of answers given under load, where batching sets in."""
    request = workload.request(server)

    def error() -> float:
        response = server.client.post(workload.route, content=request.body, headers=request.headers)
        server.require_success(response)
        return relative_error(decode("outputs", response.content, response.headers), expected)

    errors = [error()]
    with ThreadPoolExecutor(1) as pool:
        load = pool.submit(_wrk, server, workload, MANY, _WARM_UP_SECONDS)
        while not load.done():
            errors.append(error())
        load.result()
    return max(errors)


def _wrk(server: Server, workload: Workload, connections: int, seconds: int) -> Load:
    url = str(server.client.base_url.join(workload.route))
    return wrk(url, workload.request(server), connections, seconds)


def wrk(url: str, request: Message, connections: int, seconds: int) -> Load:
    with tempfile.NamedTemporaryFile() as body:
        body.write(request.body)
        body.flush()
        command = [
            *("wrk", "--threads=1", f"--connections={connections}", f"--duration={seconds}s"),
            *("--timeout=30s", f"--script={_SCRIPT}"),
            url,
            *("--", body.name, *(text for header in request.headers.items() for text in header)),
        ]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return Load(**json.loads(output.splitlines()[-1]))


def _median(loads: Sequence[Load]) -> Load:
    return Load(
        statistics.median(load.per_second for load in loads),
        statistics.median(load.median_ms for load in loads),
        statistics.median(load.p99_ms for load in loads),
        sum(load.failures for load in loads),
    )
