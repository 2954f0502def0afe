import json

from tests.small_models import scale


def test_an_answer_has_the_callers_id_or_else_a_new_one(server, graph):
    graph.add(scale())
    run = {"json": {"inputs": {"x": [[1, 2]]}}}
    assert (
        graph.post("/run", headers={"x-request-id": "a-1"}, **run).headers["x-request-id"] == "a-1"
    )
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}
    answers = [
        graph.get(),
        graph.post("/run", **run),
        graph.post("/run", **run),
        server.http.post(f"/v2/models/{graph.name}/infer", json={"inputs": [tensor]}),
        graph.try_run(z=1),
        graph.post("/load", headers={"x-request-id": "a b"}),
    ]
    ids = {answer.headers["x-request-id"] for answer in answers}
    assert len(ids) == len(answers)
    assert "a b" not in ids


def test_the_log_is_json_with_a_line_for_each_change_and_error(start_server):
    server = start_server(log_format="json")
    graph = server.graph("g")
    answers = [graph.put(scale()), graph.try_run(z=1), server.http.get("/new%0Aline")]
    graph.run(x=[[1, 2]])
    graph.get()
    log = (server.data_dir.parent / "server.log").read_text()
    requests = [line for line in map(json.loads, log.splitlines()) if line["message"] == "request"]
    assert [(line["request_id"], line["status"]) for line in requests] == [
        (answer.headers["x-request-id"], answer.status_code) for answer in answers
    ]
    assert requests[-1]["path"] == "/new\nline"
