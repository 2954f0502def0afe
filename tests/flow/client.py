"""Shorthands for writing flows and calling them."""

import json

from tests.live_server import GraphClient

ROWS = {"name": "x", "dtype": "float32", "shape": [-1, 2]}
FLOAT_Y = [{"name": "y", "dtype": "float32"}]


def graph(name, source="x", **fields):
    return {"graph": name, "inputs": {"x": source}} | fields


def function(name, source="x", **fields):
    return {"function": f"stages.{name}", "inputs": {"x": source}, "outputs": FLOAT_Y} | fields


def definition(inputs=("x",), fields=None, **nodes):
    """A flow whose output is its last node's `y`."""
    outputs = {"y": f"{list(nodes)[-1]}.y"}
    return {"inputs": list(inputs), "nodes": nodes, "outputs": outputs} | (fields or {})


class FlowClient(GraphClient):
    def __init__(self, http, name, session="default"):
        super().__init__(http, session, name)
        self.path = f"/api/v1/sessions/{session}/flows/{name}"

    def put(self, model, options=None, **params):
        return super().put(json.dumps(model), **params)

    def try_feed(self, inputs=None, **fields):
        return self.post("/feed", json={"inputs": inputs or {}} | fields)

    def feed(self, inputs=None, **fields):
        response = self.try_feed(inputs, **fields)
        assert response.status_code == 200, response.text
        return response.json()["transaction_id"]

    def fetch(self, **fields):
        response = self.post("/fetch", json=fields)
        assert response.status_code == 200, response.text
        return response.json()

    def drain(self):
        """End the stream, and fetch the `y` of all that comes."""
        self.feed(end_of_stream=True)
        results = [self.fetch()]
        while not results[-1]["end_of_stream"]:
            results.append(self.fetch())
        return [each["outputs"]["y"] for each in results if each["outputs"]]

    def summary(self):
        return self.get("/summary").json()

    def stage(self, name):
        return next(stage for stage in self.summary()["stages"] if stage["name"] == name)

    def queue(self, name):
        return next(queue for queue in self.summary()["queues"] if queue["stage"] == name)
