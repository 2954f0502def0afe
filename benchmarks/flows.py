"""Measures flows against a client that chains calls, and against their heaviest stage alone."""

import argparse
import asyncio
import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import uvloop

from benchmarks.arguments import positive
from benchmarks.cases import CASES, TOLERANCE, Case
from benchmarks.oracle import Oracle, Outputs, relative_error
from benchmarks.report import figure, finish, machine, ratio, table
from benchmarks.serving.load import MANY, pause
from benchmarks.serving.protocol import LENGTH_HEADER, Message, decode, encode
from benchmarks.serving.servers import Server, graphkiln
from benchmarks.zoo import handmade, inputs
from benchmarks.zoo.inputs import Inputs

_SESSION = "/api/v1/sessions/default"
_FUNCTIONS = Path(__file__).parents[1] / "examples/flows/functions"
_SMALL = ("first", "second", "third")
_WIDTH = 64


@dataclass(frozen=True)
class Contest:
    """A flow, and the models that a client calls in turn instead."""

    name: str
    flow: str
    calls: Sequence[str]
    inputs: Inputs
    expected: Outputs
    target: float


class _Caller(asyncio.Protocol):
    """Calls models in turn until a deadline, each with the bytes of the answer before."""

    def __init__(self, models: Sequence[str], request: Message, deadline: float) -> None:
        length = int(request.headers[LENGTH_HEADER])
        fields = (
            f"Host: localhost\r\nContent-Length: {len(request.body)}\r\n{LENGTH_HEADER}: {length}"
        )
        self._heads = [
            f"POST /v2/models/{model}/infer HTTP/1.1\r\n{fields}\r\n\r\n".encode()
            + request.body[:length]
            for model in models
        ]
        self._tensors = request.body[length:]
        self._deadline = deadline
        self._calls = 0
        self._received = bytearray()
        self.rounds: asyncio.Future[int] = asyncio.Future()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        transport.write(self._heads[0] + self._tensors)

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        head = received.find(b"\r\n\r\n") + 4
        if head < 4:
            return
        start = received.index(b"content-length:") + len(b"content-length:")
        if len(received) < head + int(received[start : received.index(b"\r", start)]):
            return
        if not received.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(received[:600].decode(errors="replace"))
        self._calls += 1
        step = self._calls % len(self._heads)
        if not step and time.monotonic() > self._deadline:
            self._transport.close()
        else:
            tensors = received[-len(self._tensors) :] if step else self._tensors
            self._transport.write(self._heads[step] + tensors)
        received.clear()

    def connection_lost(self, error: Exception | None) -> None:
        if error or time.monotonic() < self._deadline:
            self.rounds.set_exception(error or ConnectionError("The server hung up."))
        else:
            self.rounds.set_result(self._calls // len(self._heads))


async def _per_second(
    server: Server, models: Sequence[str], request: Message, connections: int, seconds: float
) -> float:
    url, started = server.client.base_url, time.monotonic()
    callers = [_Caller(models, request, started + seconds) for _ in range(connections)]
    for caller in callers:
        connect = asyncio.get_running_loop().create_connection
        await connect(lambda caller=caller: caller, url.host, url.port or 80)  # type: ignore[misc]
    return sum([await caller.rounds for caller in callers]) / (time.monotonic() - started)


def _put(server: Server, path: str, **body: Any) -> None:
    server.require_success(server.client.put(f"{_SESSION}/{path}?wait=true", **body))


def _add_layers(server: Server, name: str, path: Path, width: int, seed: int) -> Oracle:
    handmade.layers(path, width, seed)
    _put(server, f"graphs/{name}", content=path.read_bytes())
    return Oracle(path)


def _add_flow(server: Server, name: str, given: Inputs, nodes: dict[str, Any]) -> None:
    outputs = {"y": f"{list(nodes)[-1]}.y"}
    _put(server, f"flows/{name}", json={"inputs": list(given), "nodes": nodes, "outputs": outputs})


def _three_graphs(server: Server, folder: Path) -> Contest:
    given = inputs.rows(1, _WIDTH)
    nodes, source, value = {}, "x", given["x"]
    for seed, name in enumerate(_SMALL):
        oracle = _add_layers(server, name, folder / f"{name}.onnx", _WIDTH, seed)
        nodes[name] = {"graph": name, "inputs": {"x": source}}
        source, value = f"{name}.y", oracle.run({"x": value})["y"]
    _add_flow(server, "three", given, nodes)
    return Contest("Three small graphs", "three", _SMALL, given, {"y": value}, 2)


def _heavy_stage(case: Case) -> tuple[Inputs, dict[str, Any], str, np.ndarray]:
    given = case.inputs()
    name, value = next(iter(Oracle(case.model.prepare()).run(given).items()))
    node = {"graph": case.model.name, "inputs": {port: port for port in given}}
    return given, node, f"heavy.{name}", value


def _heavy_then_graph(server: Server, folder: Path, case: Case) -> Contest:
    given, heavy, source, value = _heavy_stage(case)
    oracle = _add_layers(server, "head", folder / "head.onnx", value.shape[1], 0)
    head = {"graph": "head", "inputs": {"x": source}}
    _add_flow(server, "classify", given, {"heavy": heavy, "head": head})
    name, expected = f"{case.name}, then a small graph", oracle.run({"x": value})
    return Contest(name, "classify", [case.model.name], given, expected, 0.9)


def _heavy_then_function(server: Server, case: Case) -> Contest:
    given, heavy, source, value = _heavy_stage(case)
    pool = {
        "function": "pooling.normalized_mean",
        "inputs": {"hidden": source, "mask": "attention_mask"},
        "outputs": [{"name": "y", "dtype": "float32"}],
    }
    _add_flow(server, "embed", given, {"heavy": heavy, "pool": pool})
    total = (value * given["attention_mask"][..., None].astype(np.float32)).sum(1)
    expected = {"y": total / np.sqrt(np.square(total).sum(1, keepdims=True))}
    return Contest(
        f"{case.name}, then a function", "embed", [case.model.name], given, expected, 0.9
    )


def _measure(
    server: Server, contest: Contest, connections: int, rounds: int, seconds: int
) -> tuple[float, float]:
    """Answers a second, of the flow and of the calls. The first two rounds only warm up."""
    request = encode("inputs", contest.inputs, binary=True)
    rates: tuple[list[float], list[float]] = [], []
    for length in (1, 1, *[seconds] * rounds):
        for models, found in zip(([contest.flow], contest.calls), rates, strict=True):
            pause([server])
            found.append(uvloop.run(_per_second(server, models, request, connections, length)))
    return statistics.median(rates[0][2:]), statistics.median(rates[1][2:])


def _error(server: Server, contest: Contest) -> float:
    request = encode("inputs", contest.inputs, binary=True)
    route = f"/v2/models/{contest.flow}/infer"
    response = server.client.post(route, content=request.body, headers=request.headers)
    server.require_success(response)
    return relative_error(decode("outputs", response.content, response.headers), contest.expected)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.flows", description=__doc__)
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--seconds", type=positive, default=2, help="the length of one load")
    arguments = parser.parse_args()
    os.environ["GRAPHKILN_FUNCTIONS_DIR"] = str(_FUNCTIONS)
    vision, text = CASES["resnet18-1"], CASES["minilm-1x128"]
    rows, faults = [], []
    with graphkiln([vision.model, text.model]) as server, tempfile.TemporaryDirectory() as folder:
        small = _three_graphs(server, Path(folder))
        for contest, connections in (
            (small, MANY),
            (small, 1),
            (_heavy_then_graph(server, Path(folder), vision), MANY),
            (_heavy_then_function(server, text), MANY),
        ):
            flow, calls = _measure(
                server, contest, connections, arguments.rounds, arguments.seconds
            )
            against = (
                f"{len(contest.calls)} chained calls" if contest is small else "the stage alone"
            )
            rates = figure(flow), against, figure(calls), ratio(flow / calls), ratio(contest.target)
            rows.append([contest.name, str(connections), *rates])
            if (error := _error(server, contest)) > TOLERANCE:
                faults.append(f"{contest.name}: the flow's answer is off by {error:.1e}.")
    header = ["Flow", "Connections", "Answers/s", "Against", "Answers/s", "Ratio", "Target"]
    finish([table(header, rows), machine("graphkiln")], faults)


if __name__ == "__main__":
    main()
