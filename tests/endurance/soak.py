"""Runs mixed models and shapes on a server while graphs come and go, and checks every answer.

python -m tests.endurance.soak --seconds 600
"""

import argparse
import io
import itertools
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from app.compiler.options import CompileOptions
from app.runtime.slices import HOT_RUNS
from app.system import resident_bytes
from tests.live_server import LiveServer, eventually
from tests.oracle import (
    assert_close,
    assert_close_with_cancellation,
    estimate_magnitudes,
    normal,
    oracle,
    parse,
)
from tests.small_models import layered

CLIENTS = 6
CASES_PER_MODEL = 400
FAVOURITES, FASHION_SECONDS = 12, 10
HOT_SHAPES = 12

CONVOLUTIONS = parse(
    """g (float[n, 3, h, w] x) => (float[n, 16, 1, 1] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, first)
        b = Relu(a)
        c = Conv<pads = [1, 1, 1, 1]>(b, second)
        y = GlobalMaxPool(c)
    }""",
    first=normal(16, 3, 3, 3),
    second=normal(16, 16, 3, 3),
)
ATTENTION = parse(
    """g (float[n, t, 32] x) => (float[n, t, 32] y) {
        q = MatMul(x, w)
        k = Transpose<perm = [0, 2, 1]>(x)
        scores = MatMul(q, k)
        weights = Softmax(scores)
        mixed = MatMul(weights, x)
        y = LayerNormalization(mixed, scale)
    }""",
    w=normal(32, 32) / 16,
    scale=normal(32),
)
SELECTION = parse(
    """g (float[n] x) => (float[1, m] y) {
        chosen = Greater(x, one)
        places = NonZero(chosen)
        picked = Gather(x, places)
        y = Exp(picked)
    }""",
    one=np.float32(1),
)
MODELS = {
    "convolutions": (CONVOLUTIONS, lambda size: (size(3), 3, size(40), size(40))),
    "attention": (ATTENTION, lambda size: (size(4), size(100), 32)),
    "selection": (SELECTION, lambda size: (size(400),)),
}


def _cases(server):
    """Uploads the lasting graphs. Gives (graph, input, expected output) for many shapes."""
    chance, cases = random.Random(0), []
    for name, (model, shape) in MODELS.items():
        server.graph(name).add(model.SerializeToString())
        expected = oracle(model)
        for seed in range(CASES_PER_MODEL):
            x = normal(*shape(lambda most: chance.randint(1, most)), seed=seed)
            magnitude = estimate_magnitudes(expected, {"x": x})["y"]
            cases.append((server.graph(name), x, (expected({"x": x})["y"], magnitude)))
    return cases


def _run(graph, x):
    body = io.BytesIO()
    np.savez(body, x=x)
    response = graph.post("/run", content=body.getvalue())
    assert response.status_code == 200, response.text
    return np.load(io.BytesIO(response.content))["y"]


def _fill_caches(cases):
    """A graph remembers shapes and keeps variants up to its limits. Only growth past them leaks."""
    for graph, x, _ in cases:
        _run(graph, x)
    for graph, x, _ in (case for n, case in enumerate(cases) if n % CASES_PER_MODEL < HOT_SHAPES):
        for _ in range(HOT_RUNS):
            _run(graph, x)
    for graph, _, _ in cases[::CASES_PER_MODEL]:
        eventually(lambda graph=graph: _variants(graph) > CompileOptions.max_variants)


def _variants(graph):
    return max(len(each["variants"]) for each in graph.get("/summary").json()["slices"])


def _keep_running(cases, seed, deadline):
    """Half of the requests go to a few changing favourites, whose variants evict each other."""
    chance, runs = random.Random(seed), 0
    while time.monotonic() < deadline:
        fashion = random.Random(int(time.monotonic() / FASHION_SECONDS))
        favourites = fashion.sample(cases, FAVOURITES)
        graph, x, (expected, magnitude) = chance.choice(chance.choice([cases, favourites]))
        assert_close(_run(graph, x), expected, magnitude=magnitude)
        runs += 1
    return runs


def _keep_changing(server, deadline):
    for uploads in itertools.count(1):
        graph, (model, expected) = server.graph(f"passing-{uploads % 3}"), layered(uploads)
        graph.add(model)
        x = normal(1 + uploads % 9, 32)
        assert_close_with_cancellation(_run(graph, x), expected, x)
        change = graph.delete() if uploads % 2 else graph.post("/prune", json={"keep": 1})
        assert change.is_success, change.text
        if time.monotonic() > deadline:
            return uploads
    return None


def soak(data_dir, seconds, warm=False):
    """Returns the counts of runs and uploads, and the memory in MB over time, by process."""
    with LiveServer(data_dir) as server, ThreadPoolExecutor(CLIENTS + 1) as pool:
        cases = _cases(server)
        if warm:
            _fill_caches(cases)
        deadline = time.monotonic() + seconds
        pids = {"server": server.process.pid, "executor": server.workers("executor")[0].pid}
        clients = [pool.submit(_keep_running, cases, seed, deadline) for seed in range(CLIENTS)]
        changes = pool.submit(_keep_changing, server, deadline)
        memory = {name: [] for name in pids}
        while time.monotonic() < deadline:
            time.sleep(seconds / 200)
            for name, pid in pids.items():
                memory[name].append(resident_bytes(pid) / 1e6)
        assert server.workers("executor")[0].pid == pids["executor"]
        return sum(client.result() for client in clients), changes.result(), memory


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    with tempfile.TemporaryDirectory() as folder:
        runs, uploads, memory = soak(Path(folder) / "data", parser.parse_args().seconds, warm=True)
    print(f"{runs:,} runs and {uploads:,} uploads, every answer right, no error")
    for name, sizes in memory.items():
        tenths = (f"{statistics.median(part):.0f}" for part in np.array_split(sizes, 10))
        print(f"{name} memory in each tenth of the time:", *tenths, "MB")
