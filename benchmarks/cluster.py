"""What a Ray cluster adds to a request, and how many requests one server can dispatch to it."""

import argparse
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from benchmarks import report
from benchmarks.arguments import positive
from benchmarks.report import figure
from benchmarks.serving.load import Load, wrk
from benchmarks.serving.protocol import decode, encode
from tests.cluster.loopback import LoopbackCluster
from tests.live_server import LiveServer
from tests.small_models import text_model

_SIZES = {"256 B": 64, "600 kB": 150_000}
"""The float32 elements of a request. The model sums them, so nearly all time goes to dispatch."""
_CONNECTIONS = (1, 16, 256)
_MODEL = text_model(
    """sum (float[N, M] x) => (float[N, 1] y) <int64[1] axes = {1}> { y = ReduceSum(x, axes) }"""
)


@dataclass(frozen=True)
class Outcome:
    load: Load
    server_us: float
    """Processor time for each request in the server's process, Ray's threads included."""
    right: bool


def _measure(server: LiveServer, seconds: int) -> Iterator[tuple[tuple[str, int], Outcome]]:
    graph, process = server.graph("sum"), psutil.Process(server.process.pid)
    graph.add(_MODEL, {"specialize": False})
    graph.post("/load").raise_for_status()
    url = f"{server.url}/v2/models/sum/infer"
    for size, count in _SIZES.items():
        x = np.random.default_rng(0).integers(9, size=(1, count)).astype(np.float32)
        request = encode("inputs", {"x": x}, True)
        wrk(url, request, 16, 1)
        for connections in _CONNECTIONS:
            time.sleep(0.5)
            before = sum(process.cpu_times()[:2])
            load = wrk(url, request, connections, seconds)
            used = sum(process.cpu_times()[:2]) - before
            answer = server.http.post(url, content=request.body, headers=request.headers)
            right = decode("outputs", answer.content, answer.headers)["y"].item() == x.sum()
            yield (size, connections), Outcome(load, 1e6 * used / seconds / load.per_second, right)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cluster", description=__doc__)
    parser.add_argument("--seconds", type=positive, default=4, help="the length of one load")
    parser.add_argument("--nodes", type=positive, default=2, help="beside the server's")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="graphkiln-benchmark-") as name:
        folder = Path(name)
        with LiveServer(folder / "alone") as server:
            alone = dict(_measure(server, arguments.seconds))
        # With no processors of its own in Ray, the server's node leaves all runs to the others.
        with closing(LoopbackCluster(folder, head_cpus=0)) as cluster, cluster.joined():
            cluster.add(*(f"node-{number}" for number in range(arguments.nodes)))
            with LiveServer(folder / "head", ray_address=cluster.address) as server:
                joined = dict(_measure(server, arguments.seconds))
    header = (
        *("Request", "Connections", "Alone req/s", "Cluster req/s", "Alone median ms"),
        *("Cluster median ms", "Alone server µs", "Cluster server µs"),
    )
    rows = []
    for (size, connections), here in alone.items():
        pair = here, joined[size, connections]
        columns = (
            *(each.load.per_second for each in pair),
            *(each.load.median_ms for each in pair),
            *(each.server_us for each in pair),
        )
        rows.append([size, str(connections), *map(figure, columns)])
    small = next(iter(_SIZES))
    added = joined[small, 1].load.median_ms - alone[small, 1].load.median_ms
    most = max(each.load.per_second for each in joined.values())
    headline = f"Added latency: {figure(added)} ms. Most requests a second: {figure(most)}."
    faults = [
        f"{size} at {connections} connections had a failed or a wrong answer"
        for outcomes in (alone, joined)
        for (size, connections), each in outcomes.items()
        if each.load.failures or not each.right
    ]
    report.finish([report.machine("ray"), report.table(header, rows), headline], faults)


if __name__ == "__main__":
    main()
