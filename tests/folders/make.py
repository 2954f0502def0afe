"""Writes a data folder with one of everything, to be kept as a release's format.

    python -m tests.folders.make tests/folders/format-N

A kept folder is never written again. A release that changes the format adds the next one.
"""

import json
import sys
import tempfile
from pathlib import Path

from app.services.backups import back_up
from tests.live_server import LiveServer
from tests.small_models import UNKNOWN_OPERATOR, layered, scale, text_model, with_external_weights

SESSION = "/api/v1/sessions/kept"
RUNNING_SUM = text_model("g (float[1] x, float[1] old) => (float[1] new) { new = Add(x, old) }")
PIXELS = text_model("g (float[N, 3, 1, 1] x) => (float[N, 3, 1, 1] y) { y = Identity(x) }")
TWICE = {
    "inputs": ["x"],
    "nodes": {
        "first": {"graph": "scale", "inputs": {"x": "x"}},
        "second": {"graph": "scale", "inputs": {"x": "first.y"}},
    },
    "outputs": {"y": "second.y"},
}
HISTORY_SESSION = "/api/v1/sessions/history"
FUNCTIONS_DIRECTORY = Path(__file__).parent / "functions"
WEIGHTED = text_model("g (float[2] x) => (float[2] y) <float[2] k = {1, 1}> { y = Mul(x, k) }")
SCALE_THEN_OFFSET = {
    "inputs": ["x"],
    "nodes": {
        "scale": {"graph": "scale", "version": 3, "inputs": {"x": "x"}},
        "offset": {
            "function": "offsets.add_offset",
            "files": {"offset_file": "offset.txt"},
            "inputs": {"x": "scale.y"},
            "outputs": [{"name": "y", "dtype": "float32"}],
        },
    },
    "outputs": {"y": "offset.y"},
}


def fill(server):
    def put(path, **body):
        server.http.put(
            SESSION + path, json=body, params={"wait": True} if "flows" in path else {}
        ).raise_for_status()

    def graph(name):
        return server.graph(name, "kept")

    session = {"name": "kept", "options": {"max_variants": 3}}
    server.http.post("/api/v1/sessions", json=session).raise_for_status()
    graph("scale").add(scale(2), {"gears": [1, 4], "precision": "strict"})
    graph("scale").add(scale(3))
    put("/graphs/scale/pin", version=1)

    model, data = with_external_weights([10, 20])
    files = {"model": model, "external_data": ("weights.data", data)}
    server.http.put(graph("shift").path, files=files, params={"wait": True}).raise_for_status()
    assert graph("broken").put(UNKNOWN_OPERATOR).status_code == 422
    steps = [{"op": "swap"}, {"op": "normalize", "scale": 0.5}]
    graph("pixels").add(PIXELS, {"image_inputs": {"x": {"steps": steps}}})

    put("/variables/sum", data=[5])
    wiring = {"read_variables": {"old": "sum"}, "write_variables": {"new": "sum"}}
    graph("sum").add(RUNNING_SUM, wiring | {"state": "shared"})
    graph("sum").run(x=[2])

    graph("layers").add(layered(0)[0], {"shape_ranges": "[1~8,32]", "load_at_start": True})
    put("/regions/scratch", bytes=1 << 16)
    put("/graphs/layers/memory-bases/refreshable", region="scratch", offset=128)
    put("/streams/ordered")
    put("/flows/twice", **TWICE)

    server.job(graph("scale").post("/runs", json={"inputs": {"x": [[1, 2]]}}).json())
    server.job(graph("scale").post("/verify").json())


def add_history(server):
    """Add what format 1 lacks: deleted versions, flow files and pins, and failed jobs."""

    def send(method, path, **request):
        server.http.request(method, HISTORY_SESSION + path, **request).raise_for_status()

    def queue_run(graph, x):
        return server.job(graph.post("/runs", json={"inputs": {"x": x}}).json())

    for name in ("history", "deleted"):
        server.http.post("/api/v1/sessions", json={"name": name}).raise_for_status()
    graph = server.graph("scale", "history")
    for factor in (4, 5, 6, 7):
        graph.add(scale(factor))
    for version_number in (1, 4):
        graph.delete(f"/versions/{version_number}", force=True).raise_for_status()
    assert queue_run(graph, [[1, 2, 3]])["state"] == "failed"

    for offset in (100, 200, 300, 400):
        files = [
            ("definition", ("flow.json", json.dumps(SCALE_THEN_OFFSET))),
            ("files", ("offset.txt", str(offset))),
        ]
        send("PUT", "/flows/offset", files=files, params={"wait": True})
    send("PUT", "/flows/offset/pin", json={"version": 2})
    send("DELETE", "/flows/offset/versions/4")

    send("PUT", "/variables/k", json={"data": [3, 5]})
    options = {"read_variables": {"k": "k"}, "fold_variables": ["k"]}
    server.graph("folded", "history").add(WEIGHTED, options)
    server.graph("uncompiled", "history").add(scale(8), compile=False)

    for graph in (server.graph("removed", "history"), server.graph("scale", "deleted")):
        graph.add(scale(9))
        assert queue_run(graph, [[len(graph.name), 0]])["state"] == "succeeded"
        graph.delete().raise_for_status()
    server.http.delete("/api/v1/sessions/deleted").raise_for_status()


def main(destination):
    with (
        tempfile.TemporaryDirectory() as directory,
        LiveServer(Path(directory) / "data", functions_dir=FUNCTIONS_DIRECTORY) as server,
    ):
        add_history(server)
        fill(server)
        with server.paused("executor"):
            inputs = json.dumps({"inputs": {"x": [[3, 4]]}})
            server.graph("scale", "kept").post("/runs", content=inputs).raise_for_status()
            back_up(server.data_dir, destination)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
