"""One cluster, taken through its life. The steps build on each other, so they are one test."""

import io
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from tests.cluster.loopback import LoopbackCluster
from tests.flow.client import FLOAT_Y, FlowClient, definition, graph
from tests.live_server import LiveServer, SessionClient, eventually, expect_problem
from tests.oracle import assert_close_with_cancellation, normal
from tests.small_models import layered, text_model

WIDTH, ROWS = 32, 64
FLOAT_X = [{"name": "x", "dtype": "float32"}]
MODEL, LAYERS = layered(0, WIDTH)
HALVE = text_model(
    "halve (float[N, 32] x) => (float[N, 32] y) <float two = {2}> { y = Div(x, two) }"
)
TOTAL = text_model("total (float[1] x, float[1] h) => (float[1] y, float[1] next) "
                   "{ y = Add(x, h)  next = Identity(y) }")  # fmt: skip
THRIFT = {
    "OPENBLAS_NUM_THREADS": "1",  # Its threads spin in each of some fifty processes that start.
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
}


def step(name, source, **fields):
    return {"function": f"steps.{name}", "inputs": {"x": source}, "outputs": FLOAT_Y} | fields


def answer(model, x, output="y"):
    body = io.BytesIO()
    np.savez(body, x=x)
    response = model.post("/run", content=body.getvalue())
    assert response.status_code == 200, response.text
    return np.load(io.BytesIO(response.content))[output]


class Story:
    def __init__(self, cluster, server):
        self.cluster, self.server, self.session = cluster, server, SessionClient(server)
        self.layers = self.session.graph("layers", MODEL, specialize=False)
        self.flow = FlowClient(server.http, "across")
        self.gate = cluster.folder / "gate"
        self.gate.touch()
        ids = {device["node_name"]: name for name, device in self.devices().items()}
        self.doomed, self.other = ids["a"], ids["b"]

    def devices(self):
        return {
            each["id"]: each for each in self.server.http.get("/api/v1/devices").json()["items"]
        }

    def runs(self, device):
        return sum(each["runs"] for each in self.devices()[device]["executors"])

    def check(self, seed):
        x = normal(ROWS, WIDTH, seed=seed)
        assert_close_with_cancellation(answer(self.layers, x), LAYERS, x)
        assert_close_with_cancellation(answer(self.flow, x), self.expected, x)

    @staticmethod
    def expected(x):
        return LAYERS((LAYERS(x) + 1) / 4)

    def a_graph_reaches_every_node_and_is_compiled_once(self):
        assert sorted(self.layers.post("/load").json()["devices"]) == ["0:0", "1:0", "2:0"]
        compiled = {path.name for path in (self.server.data_dir / "cache/weights").iterdir()}
        for name in ("a", "b"):
            folder = self.cluster.folder / name / "node"
            assert [path.read_bytes() for path in (folder / "files").iterdir()] == [MODEL]
            assert {path.name for path in (folder / "cache/weights").iterdir()} == compiled

    def a_flow_spans_the_nodes_and_its_tensors_pass_the_server_by(self):
        first = {"devices": self.doomed, "spares": "0:0"}
        stages = dict.fromkeys(("a", "shift", "batch"), first)
        stages |= dict.fromkeys(("shift/again", "wait", "b"), self.other)
        self.session.graph("halve", HALVE, specialize=False)
        cut = {"function": "split", "inputs": {"x": "x"}, "params": {"parts": 2}}
        inner = definition(FLOAT_X, cut=cut, halve=graph("halve", "cut.x", batch={"size": 2}))
        FlowClient(self.server.http, "inner").add(inner)
        keyed = {
            "instances": 2,
            "key": {"input": "x"},
            "outputs": [*FLOAT_Y, {"name": "routed", "dtype": "bool"}],
        }
        nodes = {
            "a": graph("layers"),
            "shift": step("shift", "a.y", invokes={"again": {"flow": "inner"}}),
            "batch": graph("halve", "shift.y", batch={"size": 3, "padding": True}),
            "wait": step("gated", "batch.y", params={"gate": str(self.gate)}, **keyed),
            "b": graph("layers", "wait.y"),
        }
        fields = {
            "deployment": {"stages": stages},
            "outputs": {"y": "b.y", "routed": "wait.routed"},
        }
        self.flow.add(definition(fields=fields, **nodes))
        self.check(0)
        assert self.flow.stage("shift")["running_on"] == [self.doomed]
        x, before = normal(1 << 13, WIDTH), self.traffic()
        assert_close_with_cancellation(answer(self.flow, x), self.expected, x)
        # The input goes out and the output comes back. Seven more tensors pass between stages.
        assert 2 <= (self.traffic() - before) / x.nbytes < 2.1

    def a_key_means_the_same_instance_wherever_its_bytes_are(self):
        """One row stays in its message. A batch may have both kinds."""
        inputs = [normal(rows, WIDTH, seed=seed) for seed in range(6) for rows in (1, ROWS)]
        with ThreadPoolExecutor(3) as pool:
            assert all(pool.map(lambda x: answer(self.flow, x, "routed"), inputs))
            for x, y in zip(inputs, pool.map(partial(answer, self.flow), inputs), strict=True):
                assert_close_with_cancellation(y, self.expected, x)

    def traffic(self):
        lines = self.server.http.get("/metrics").text.splitlines()
        return sum(
            float(line.split()[-1]) for line in lines if line.startswith("graphkiln_node_bytes")
        )

    def state_lies_on_the_doomed_node(self):
        self.session.put("/variables/h", dtype="float32", data=[0]).raise_for_status()
        bound = {"read_variables": {"h": "h"}, "write_variables": {"next": "h"}}
        self.total = self.session.graph("total", TOTAL, device=self.doomed, **bound)
        self.add_up(sequence_start=True)
        assert self.add_up().json()["outputs"] == {"y": [4]}
        self.session.put("/regions/r", bytes=64, device=self.doomed).raise_for_status()
        self.session.send("PUT", "/regions/r/data", b"kept").raise_for_status()
        assert self.session.get("/regions/r/data", bytes=4).content == b"kept"
        self.counter = FlowClient(self.server.http, "counter")
        placed = {"deployment": {"stages": {"n": {"devices": self.doomed, "spares": self.other}}}}
        self.counter.add(definition(FLOAT_X, placed, n=step("Total", "x")))
        assert [self.counter.run(x=2)["y"] for _ in range(2)] == [2, 4]

    def a_stream_draws_its_runs_to_the_device_of_the_first(self):
        assert self.session.put("/streams/s").json()["device_id"] is None
        self.add_up(stream="s").raise_for_status()
        assert self.the_stream_gets_its_runs() == self.doomed

    def the_stream_gets_its_runs(self):
        before = {device: self.runs(device) for device in self.devices()}
        for seed in range(4):
            x = normal(1, WIDTH, seed=seed)
            ran = self.layers.post("/run", json={"inputs": {"x": x.tolist()}, "stream": "s"})
            assert_close_with_cancellation(np.float32(ran.json()["outputs"]["y"]), LAYERS, x)
        home = self.session.get("/streams/s").json()["device_id"]
        assert {each: self.runs(each) - count for each, count in before.items()} == {
            each: 4 * (each == home) for each in before
        }
        return home

    def the_stream_moves(self):
        assert self.session.get("/streams/s").json()["device_id"] is None
        self.stream_home = self.the_stream_gets_its_runs()
        assert self.stream_home != self.doomed

    def the_counter_starts_afresh_on(self, device):
        eventually(lambda: self.counter.stage("n")["running_on"] == [device])
        assert self.counter.try_run(x=2).json()["code"] == "state_lost"
        assert self.counter.run(x=2) == {"y": 2}

    def add_up(self, **fields):
        return self.total.post("/run", json={"inputs": {"x": [2]}, "sequence_id": "s"} | fields)

    def a_node_dies_under_load(self):
        stop, seeds, done = threading.Event(), itertools.count(), []

        def load():
            while not stop.is_set():
                self.check(next(seeds))
                done.append(None)

        def has_done(count):
            return len(done) >= count or any(client.done() for client in clients)

        with ThreadPoolExecutor(12) as pool:
            clients = [pool.submit(load) for _ in range(12)]
            try:
                eventually(lambda: has_done(12))
                assert all(map(self.runs, self.devices()))
                # Beyond what the gated stage has in hand, results now wait on the doomed node.
                self.gate.unlink()
                eventually(lambda: self.flow.queue("wait")["length"] >= 3)
                self.cluster.nodes["a"].kill()
                self.gate.touch()
                enough = len(done) + 12
                eventually(lambda: has_done(enough))
            finally:
                self.gate.touch()
                stop.set()
        for client in clients:
            client.result()
        assert not self.devices()[self.doomed]["healthy"]
        assert self.flow.stage("a")["running_on"] == ["0:0"]

    def lost_state_is_reported(self):
        expect_problem(self.add_up(), 404, "sequence_lost")
        expect_problem(self.add_up(sequence_start=True), 503, "device_down", self.doomed)
        assert self.session.get("/regions/r").json()["lost"]
        self.the_counter_starts_afresh_on(self.other)

    def the_node_comes_back_under_its_id_and_gets_work(self):
        self.cluster.add("a")
        eventually(lambda: self.devices()[self.doomed]["healthy"])
        before = self.runs(self.doomed)
        eventually(lambda: self.check(1) or self.doomed in self.layers.get().json()["devices"])
        eventually(lambda: self.check(2) or self.runs(self.doomed) > before + 2)
        expect_problem(self.session.get("/regions/r/data"), 409, "region_lost")
        self.session.put("/regions/r", bytes=64, device=self.doomed).raise_for_status()
        assert self.session.get("/regions/r/data").content == bytes(64)
        self.the_counter_starts_afresh_on(self.doomed)
        assert self.session.get("/streams/s").json()["device_id"] == self.stream_home


def test_a_graph_and_a_flow_are_served_by_three_nodes_while_one_dies(tmp_path, monkeypatch):
    for name, value in THRIFT.items():
        monkeypatch.setenv(name, value)
    functions = Path(__file__).with_name("functions")
    with closing(LoopbackCluster(tmp_path)) as cluster, cluster.joined():
        cluster.add("a", "b", compile_workers=1)
        settings = {"ray_address": cluster.address, "functions_dir": functions}
        settings["compile_workers"] = 1
        with LiveServer(tmp_path / "data", **settings) as server:
            story = Story(cluster, server)
            story.a_graph_reaches_every_node_and_is_compiled_once()
            story.a_flow_spans_the_nodes_and_its_tensors_pass_the_server_by()
            story.a_key_means_the_same_instance_wherever_its_bytes_are()
            story.state_lies_on_the_doomed_node()
            story.a_stream_draws_its_runs_to_the_device_of_the_first()
            story.a_node_dies_under_load()
            story.lost_state_is_reported()
            story.the_stream_moves()
            story.the_node_comes_back_under_its_id_and_gets_work()
