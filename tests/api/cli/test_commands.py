import socket

import numpy as np
import onnx
from PIL import Image

from tests.small_models import (
    SUM_AND_QUOTIENT,
    scale,
    text_model,
    with_external_weights,
)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def test_add_finds_external_data_and_names_the_graph_after_its_folder(cli, tmp_path):
    model, data = with_external_weights([10, 20], "parts/w.bin")
    write(tmp_path / "shifter/model.onnx", model)
    assert "parts/w.bin, which is missing" in cli("add", "shifter/model.onnx", code=1)
    write(tmp_path / "shifter/parts/w.bin", data)
    (added,) = cli("add", "shifter/model.onnx", "-O", "max_variants=3", "--json")
    assert (added["name"], added["own_options"]) == ("shifter", {"max_variants": 3})
    assert cli("run", "shifter", "x=[1, 2]", "--json") == {"outputs": {"y": [11, 22]}}
    assert "x float32[2]" in cli("list")
    cli("remove", "shifter")
    assert "no graph 'shifter'" in cli("summary", "shifter", code=4)


def test_run_reads_and_writes_each_kind_of_file(cli, graph, tmp_path):
    graph.add(SUM_AND_QUOTIENT)
    a, b = np.array([1, 6], np.float32), np.array([2, 3], np.float32)
    np.savez("both.npz", a=a, b=b)
    np.save("a.npy", a)
    write(tmp_path / "saved.json", b'\xef\xbb\xbf{"a": [1, 6],\r\n"b": [2, 3]}\r\n')
    request = '{"inputs": {"a": [1, 6], "b": [2, 3]}}'
    expected = {"outputs": {"sum": [3, 9], "quotient": [0.5, 2]}}
    for inputs in (["both.npz"], ["saved.json"], ["a=a.npy", "b=[2, 3]"], [request], ["-"]):
        assert cli("run", graph.name, *inputs, "--json", stdin=request) == expected
    cli("run", graph.name, "both.npz", "-o", "sum.npy", "--only", "sum")
    assert np.load("sum.npy").tolist() == [3, 9]
    assert "Add --only" in cli("run", graph.name, "both.npz", "-o", "sum.npy", code=2)
    assert "neither a file nor JSON" in cli("run", graph.name, "missing.npy", code=2)
    assert "quotient: float32[2]" in cli("run", graph.name, "both.npz")


def test_run_sends_an_image(cli, graph):
    model = "m (float[N, 3, H, W] x) => (float[N, 3, 1, 1] y) { y = GlobalMaxPool(x) }"
    graph.add(text_model(model))
    cli("compile", graph.name, "-O", 'image_inputs={"x": {}}')
    Image.new("RGB", (5, 4), (10, 20, 30)).save("flat.png")
    assert cli("run", graph.name, "flat.png", "--json")["outputs"]["y"] == [
        [[[10]], [[20]], [[30]]]
    ]


def test_reports_print_a_models_names_without_obeying_them(cli, graph):
    model = onnx.parser.parse_model(
        text_model("m (float[999] x) => (float[999] y) { e = Erf(x)  y = Neg(e) }").decode()
    )
    model.graph.node[0].input[0] = model.graph.input[0].name = "[red]\x1b[2Jx"
    graph.add(model.SerializeToString())
    assert r"[red]\x1b[2Jx float32[999]" in cli("summary", graph.name)
    assert "erf" in cli("profile", graph.name)
    dump = cli("debug", graph.name, "--flags", "tasks", "--json")
    assert (bool(dump["tasks"]), dump["plan"]) == (True, None)
    assert "differs is 'e'" in cli("verify", graph.name, "--tolerance", "0", code=6)


def test_bench_counts_the_requests_that_the_server_answered(cli, server, graph):
    graph.add(scale())
    timing = ("--seconds", "0.1", "--warm-up", "0", "--concurrency", "2")
    found = cli("bench", graph.name, *timing, "--json")
    (stats,) = server.http.get(f"/v2/models/{graph.name}/stats").json()["model_stats"]
    assert 2 <= found["requests"] < stats["inference_count"]
    assert found["latency_seconds"]["p50"] <= found["latency_seconds"]["max"]


def test_a_server_that_does_not_listen_has_an_exit_code_of_its_own(cli):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{unheard.getsockname()[1]}"
        assert "graphkiln serve" in cli("list", "--url", url, code=3)
