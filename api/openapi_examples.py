"""An example for every operation of the OpenAPI document: a call, with its body and its answer.

They tell one story, about the model in examples/tiny.onnxtxt. The answers are a real server's,
which `python -m tests.api.examples` records.
"""

import json
import shlex
from pathlib import Path
from typing import Any

Json = dict[str, Any]

ANSWERS = Path(__file__).with_name("openapi_answers.json")

_PARAMETERS: Json = {
    "session": "default",
    "graph": "tiny",
    "model": "tiny",
    "flow": "twice",
    "version": 1,
    "job": "88ec3c89ac7147928ad00a43c8643942",
    "kind": "const",
    "task": 3,
    "sequence_id": "conversation-1",
}
_NAMES = {
    "regions": "arena",
    "variables": "state",
    "streams": "camera",
    "nodes": "MatMul_0",
    "image-inputs": "pixels",
}
"""For a parameter called `name`, by the part of the path before it."""
_OTHER_PARAMETERS: dict[str, Json] = {
    "add_flow_version": {"version": 7},
    "add_version": {"version": 7},
    "delete_session": {"session": "vision"},
    "get_image_input": {"graph": "photos"},
}
"""For an operation that the usual values do not suit."""

_RUN = {"inputs": {"x": [[1, 2]]}}
_BODIES: dict[str, Json] = {
    "Definition": {
        "inputs": ["x"],
        "nodes": {
            "first": {"graph": "tiny", "inputs": {"x": "x"}},
            "second": {"graph": "tiny", "inputs": {"x": "first.y"}},
        },
        "outputs": {"y": "second.y"},
    },
    "FeedBody": _RUN | {"transaction_id": 1},
    "FetchBody": {"transaction_id": 1, "timeout_seconds": 5},
    "IndexRequest": {"ready": True},
    "InferRequest": {
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}]
    },
    "Load": {"options": {"load_at_start": True}},
    "LoadRequest": {},
    "NewBase": {"region": "arena", "offset": 0},
    "NewRegion": {"bytes": 1048576},
    "NewSession": {"name": "vision", "options": {"precision": "strict"}},
    "OptionsUpdate": {"options": {"max_variants": 20}},
    "Pin": {"version": 1},
    "Problem": {
        "type": "about:blank",
        "title": "Not Found",
        "status": 404,
        "code": "graph_not_found",
        "detail": "The session 'default' has no graph 'tiny'. PUT a model to add it.",
    },
    "ProtocolError": {"error": "The model is not ready: unloaded.", "code": "not_ready"},
    "Prune": {"keep": 2},
    "RunBody": _RUN,
    "UnloadRequest": {},
    "VariableValue": {"dtype": "float32", "data": [[0, 0]]},
    "VariableValues": {"variables": {"state": {"dtype": "float32", "data": [[0, 0]]}}},
}
_FILES = dict.fromkeys(("add_graph", "add_version"), "examples/tiny.onnxtxt")
"""For an operation that takes no JSON."""


def add_examples(document: Json, base_url: str) -> None:
    answers = json.loads(ANSWERS.read_bytes())
    for name, schema in document["components"]["schemas"].items():
        if name in _BODIES:
            schema["examples"] = [_BODIES[name]]
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            address = base_url + _filled(path, operation)
            words = ["curl", *([] if method == "get" else ["-X", method.upper()]), address]
            if "requestBody" in operation:
                words += _body(operation)
            call = f"```sh\n{shlex.join(words)}\n```"
            operation["description"] = f"{operation.get('description', '')}\n\n{call}".strip()
            if operation["operationId"] in answers:
                for content in readable_answers(operation):
                    content["example"] = answers[operation["operationId"]]


def readable_answers(operation: Json) -> list[Json]:
    """The descriptions of what it answers when it succeeds, but for files."""
    successes = (body for status, body in operation["responses"].items() if status[0] == "2")
    contents = (content for body in successes for content in body.get("content", {}).values())
    return [content for content in contents if content["schema"].get("format") != "binary"]


def _filled(path: str, operation: Json) -> str:
    collection = path.partition("/{name}")[0].rpartition("/")[2]
    known = _PARAMETERS | {"name": _NAMES.get(collection)}
    known |= _OTHER_PARAMETERS.get(operation["operationId"], {})
    for parameter in operation.get("parameters", ()):
        value = known.get(parameter["name"])
        if parameter["in"] == "path" and value is not None:
            is_text = parameter["schema"].get("type") == "string"
            parameter["example"] = str(value) if is_text else value
            path = path.replace(f"{{{parameter['name']}}}", str(value))
    return path


def _body(operation: Json) -> list[str]:
    content = operation["requestBody"]["content"].get("application/json")
    if content is None:
        return ["-T", _FILES.get(operation["operationId"], "data.bin")]
    example = _BODIES.get(content["schema"].get("$ref", "").rpartition("/")[2])
    if example is None:
        return []
    content["example"] = example
    return ["-d", json.dumps(example)]
