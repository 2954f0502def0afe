"""Makes the example call of every operation in the OpenAPI document, and records the answers.

python -m tests.api.examples    # keeps each recorded answer that still fits its schema
"""

import json
import re
import shlex
import tempfile
from functools import partial
from pathlib import Path

from jsonschema import Draft202012Validator

from api.openapi_examples import ANSWERS, readable_answers
from tests.live_server import LiveServer, SessionClient
from tests.small_models import text_model

ROOT = Path(__file__).parents[2]
TINY = (ROOT / "examples/tiny.onnxtxt").read_bytes()
PHOTOS = text_model(
    "photos (float[N, 3, 8, 8] pixels) => (float[N, 3, 8, 8] y) { y = Relu(pixels) }"
)

_ITEMS, _LINES = 2, 8
"""How much of a list of objects, and of a text, an example shows."""


def operations(document):
    return {op["operationId"]: op for path in document["paths"].values() for op in path.values()}


def misfit(document, schema, value):
    """Why `value` does not fit `schema`; None if it does."""
    errors = Draft202012Validator(schema | {"components": document["components"]}).iter_errors(
        value
    )
    return next((f"{error.json_path}: {error.message}" for error in errors), None)


def _call_of(operation):
    """The method, path and body of the curl command in its description."""
    words = shlex.split(re.search(r"```sh\n(.*)\n```", operation["description"])[1])
    method, (address, *body) = (words[2], words[3:]) if "-X" in words else ("GET", words[1:])
    content = body[1].encode() if body else b""
    if body[:1] == ["-T"]:
        content = (ROOT / body[1]).read_bytes() if (ROOT / body[1]).exists() else bytes(64)
    return method, address.removeprefix("localhost:8000"), content


def _set_the_scene(server):
    """What the examples take for granted. Gives a job for each last part of a path under one."""
    session = SessionClient(server)
    tiny = session.graph("tiny", TINY, shape_ranges={"x": [[1, 8], 2]})
    resize = {"op": "resize", "width": 8, "height": 8}
    session.graph("photos", PHOTOS, image_inputs={"pixels": {"steps": [resize]}})
    node = {"graph": "tiny", "inputs": {"x": "x"}}
    flow = {"inputs": ["x"], "nodes": {"only": node}, "outputs": {"y": "only.y"}}
    server.http.put(f"{session.path}/flows/twice?wait=true", json=flow)
    session.put("/variables/total", data=[[0, 0]])
    stateful = session.graph(
        "talk", TINY, read_variables={"x": "total"}, write_variables={"y": "total"}
    )
    stateful.post(
        "/run", json={"inputs": {}, "sequence_id": "conversation-1", "sequence_start": True}
    )
    queue = partial(tiny.post, "/runs", json={"inputs": {"x": [[1, 2]]}})
    jobs = {"": server.job(queue().json()), "verification": server.job(tiny.post("/verify").json())}
    with server.paused("executor"):
        jobs["cancel"] = server.http.post(f"/api/v1/jobs/{queue().json()['id']}/cancel").json()
    tiny.post("/unload")
    return {part: job["id"] for part, job in jobs.items()}


_FIRST = ("add_graph", "roll_back", "create_region", "add_flow", "roll_back_flow")
_EARLY = ("run_graph", "feed_flow")
_LATE = ("unload_flow", "unload_graph", "unload_model", "unpin_flow", "unpin_version")


def _turn(name, method, path):
    """What makes something comes first, and what takes it away last, from the inside out."""
    if method == "DELETE" and name not in _LATE:
        return 5, "/flows/" not in path, -path.count("/")
    groups = (name in _FIRST, method == "PUT", name in _EARLY, name not in _LATE, True)
    return (groups.index(True),)


def answers(server, document):
    """Makes each call on a new server. Gives the responses by operation id."""
    jobs, responses = _set_the_scene(server), {}
    calls = [(name, *_call_of(operation)) for name, operation in operations(document).items()]
    for name, method, path, content in sorted(calls, key=lambda call: _turn(*call[:3])):
        job = jobs.get(path.rpartition("/")[2], jobs[""])
        path = re.sub(r"(?<=/jobs/)\w+", job, path)
        params = {"wait": True} if name in ("add_graph", "add_flow") else None
        responses[name] = server.http.request(method, path, content=content, params=params)
    return responses


def body_of(response):
    return response.json() if "json" in response.headers["content-type"] else response.text


def _shortened(value):
    if isinstance(value, dict):
        return {name: _shortened(each) for name, each in value.items()}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [_shortened(each) for each in value[:_ITEMS]]
    if isinstance(value, str):
        return "".join(value.splitlines(keepends=True)[:_LINES])
    return float(f"{value:.4g}") if isinstance(value, float) else value


def record():
    with tempfile.TemporaryDirectory() as folder, LiveServer(Path(folder) / "data") as server:
        document = server.http.get("/openapi.json").json()
        responses = answers(server, document)
    lines = []
    for name, operation in sorted(operations(document).items()):
        for content in readable_answers(operation)[:1]:
            example = content.get("example")
            if example is None or misfit(document, content["schema"], example):
                assert responses[name].is_success, f"{name}: {responses[name].text}"
                example = _shortened(body_of(responses[name]))
                print("Recorded", name)
            lines.append(f'"{name}": {json.dumps(example)}')
    ANSWERS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record()
