"""Kills a server at random moments while it is being changed, and checks what it had acknowledged.

python -m tests.endurance.crashes --kills 30
"""

import argparse
import contextlib
import itertools
import random
import tempfile
import threading
from pathlib import Path

import httpx
import psutil

from tests.live_server import LiveServer, eventually
from tests.small_models import scale

SESSION = "/api/v1/sessions/default"
GRAPHS = ("a", "b", "c")
DEFAULT_VARIANTS = 10


class Ledger:
    """For each setting: its acknowledged value, and that of a write which got no answer."""

    def __init__(self):
        self.allowed = {(kind, name): {None} for name in GRAPHS for kind in ("factor", "option")}
        self.allowed["variable", "v"] = {None}
        self.writes = 0

    @contextlib.contextmanager
    def writing(self, changes):
        for key, value in changes.items():
            self.allowed[key].add(value)
        yield
        self.allowed |= {key: {value} for key, value in changes.items()}
        self.writes += 1

    def check(self, server):
        for key, value in _read_back(server).items():
            assert value in self.allowed[key], f"{key} is {value}, not {self.allowed[key]}"
            self.allowed[key] = {value}


def _read_back(server):
    variable = server.http.get(f"{SESSION}/variables/v/data")
    found = {("variable", "v"): None if variable.status_code == 404 else variable.json()["data"][0]}
    eventually(lambda: not _unfinished(server))
    for name in GRAPHS:
        graph = server.graph(name)
        exists = graph.get().status_code != 404
        found["factor", name] = graph.run(x=[[1, 1]])["y"][0][0] if exists else None
        variants = graph.get().json()["options"]["max_variants"] if exists else DEFAULT_VARIANTS
        found["option", name] = None if variants == DEFAULT_VARIANTS else variants
    return found


def _unfinished(server):
    pages = (server.http.get("/api/v1/jobs", params={"state": s}) for s in ("queued", "running"))
    return sum(page.json()["total"] for page in pages)


def _change(server, ledger, chance, number):
    name = chance.choice(GRAPHS)
    graph, exists = server.graph(name), ledger.allowed["factor", name] != {None}
    match chance.choice(["upload", "upload", "variable", *["option", "option", "delete"] * exists]):
        case "upload":
            with ledger.writing({("factor", name): number}):
                graph.put(scale(number), wait=chance.random() < 0.05).raise_for_status()
        case "option":
            with ledger.writing({("option", name): 11 + number % 80}):
                graph.patch(max_variants=11 + number % 80).raise_for_status()
        case "delete":
            with ledger.writing({("factor", name): None, ("option", name): None}):
                graph.delete().raise_for_status()
        case "variable":
            with ledger.writing({("variable", "v"): number}):
                value = {"dtype": "int64", "shape": [1], "data": [number]}
                server.http.put(f"{SESSION}/variables/v", json=value).raise_for_status()


def _has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def survive(data_dir, kills, seed=0):
    """Returns the number of acknowledged writes."""
    ledger, chance, numbers = Ledger(), random.Random(seed), itertools.count(2)
    for _ in range(kills):
        with LiveServer(data_dir) as server:
            ledger.check(server)
            workers = []

            def kill(server=server, workers=workers):
                workers += server.workers()
                server.process.kill()

            _change(server, ledger, chance, next(numbers))
            timer = threading.Timer(chance.uniform(0, 2.5), kill)
            timer.start()
            with contextlib.suppress(httpx.TransportError):
                for number in numbers:
                    _change(server, ledger, chance, number)
            timer.join()
            eventually(lambda workers=workers: all(map(_has_ended, workers)))
    with LiveServer(data_dir) as server:
        ledger.check(server)
    return ledger.writes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    kills = parser.parse_args().kills
    with tempfile.TemporaryDirectory() as folder:
        writes = survive(Path(folder) / "data", kills, seed=1)
    print(f"{kills} kills, {writes} acknowledged writes, none lost, and no worker left behind")
