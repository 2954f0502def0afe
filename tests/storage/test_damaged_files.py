"""A damaged stored file gives an error that names it, until the same content is stored again."""

import json
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from tests.flow import client as flows
from tests.folders.make import FUNCTIONS_DIRECTORY, SCALE_THEN_OFFSET, WEIGHTED
from tests.live_server import LiveServer, SessionClient, expect_problem
from tests.oracle import assert_close_with_cancellation, normal
from tests.small_models import layered, scale, with_external_weights
from tests.storage.directories import FORMAT_4, compute_digest, flip_bit, run_services


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    data_dir = tmp_path_factory.mktemp("damaged") / "data"
    with LiveServer(data_dir, functions_dir=FUNCTIONS_DIRECTORY) as live:
        yield live


def get_stored_path(server, content):
    return server.data_dir / "files" / compute_digest(content)


def expect_damage(response, content, *words):
    expect_problem(response, 500, "file_damaged", f"files/{compute_digest(content)}", *words)


@pytest.mark.parametrize("is_missing", [False, True])
def test_a_damaged_model_is_reported_until_it_is_uploaded_again(server, graph, is_missing):
    model = scale(20 + 2 * is_missing)
    graph.add(model, compile=False)
    if is_missing:
        get_stored_path(server, model).unlink()
    else:
        flip_bit(get_stored_path(server, model), model.index(b"{2") + 1)
    expect_damage(graph.try_run(x=[[1, 0]]), model, "the model")
    assert server.job(graph.post("/verify").json())["error"]["code"] == "file_damaged"

    graph.add(model, compile=False)
    response = graph.post("/run?version=1", json={"inputs": {"x": [[1, 0]]}})
    assert response.json() == {"outputs": {"y": [[20 + 2 * is_missing, 0]]}}


def test_damaged_external_data_is_neither_compiled_nor_exported(server, graph):
    model, data = with_external_weights([10, 20])
    files = {"model": model, "external_data": ("weights.data", data)}
    server.http.put(graph.path, files=files, params={"wait": True}).raise_for_status()
    flip_bit(get_stored_path(server, data))
    expect_damage(graph.get("/export"), data)
    graph.post("/unload").raise_for_status()
    shutil.rmtree(server.data_dir / "cache")
    expect_damage(graph.try_run(x=[1, 2]), data, "weights.data")

    server.http.put(graph.path, files=files, params={"compile": False}).raise_for_status()
    assert graph.run(x=[1, 2]) == {"y": [11, 22]}


@pytest.mark.parametrize("is_folded", [False, True])
def test_a_damaged_variable_is_reported_until_it_is_set_again(server, graph, is_folded):
    session, name, value = SessionClient(server), f"k-{is_folded}", [3.0, 5.0 + is_folded]
    content = np.float32(value).tobytes()
    session.put(f"/variables/{name}", data=value).raise_for_status()
    options = {"read_variables": {"k": name}, "fold_variables": [name] * is_folded}
    graph.add(WEIGHTED, options, compile=False)
    flip_bit(get_stored_path(server, content))
    expect_damage(session.get(f"/variables/{name}/data"), content, name)
    expect_damage(graph.try_run(x=[1, 1]), content, name)

    session.put(f"/variables/{name}", data=value).raise_for_status()
    assert graph.run(x=[1, 1]) == {"y": value}
    flip_bit(get_stored_path(server, content))
    assert graph.run(x=[1, 1]) == {"y": value}


def test_a_flow_works_again_once_its_damaged_files_are_uploaded_again(server):
    graph, flow = server.graph("scale"), flows.FlowClient(server.http, "offset")
    for _ in range(3):
        graph.add(scale(40), compile=False)
    form = [
        ("definition", ("flow.json", json.dumps(SCALE_THEN_OFFSET))),
        ("files", ("offset.txt", b"100")),
    ]

    def upload_flow(**params):
        server.http.put(flow.path, files=form, params=params).raise_for_status()

    def run_first_version():
        return flow.post("/run?version=1", json={"inputs": {"x": [[1, 2]]}})

    upload_flow(compile=False)
    flip_bit(get_stored_path(server, scale(40)))
    flip_bit(get_stored_path(server, b"100"))
    expect_damage(run_first_version(), scale(40))
    graph.add(scale(40), compile=False)
    expect_damage(run_first_version(), b"100", "offset_file")
    upload_flow(wait=True)
    assert run_first_version().json() == {"outputs": {"y": [[140, 180]]}}


def test_damaged_outputs_of_a_job_are_reported(server, graph):
    graph.add(scale(50))
    job = server.job(graph.post("/runs", json={"inputs": {"x": [[1, 2]]}}).json())
    output = np.float32([50, 100]).tobytes()
    (path,) = (path for path in server.data_dir.glob("files/*") if output in path.read_bytes())
    content = path.read_bytes()
    flip_bit(path, content.index(output))
    expect_damage(server.http.get(f"/api/v1/jobs/{job['id']}/outputs"), content, "outputs")


def test_a_queued_run_with_damaged_inputs_fails(tmp_path):
    data_dir = shutil.copytree(FORMAT_4, tmp_path / "data")
    with closing(sqlite3.connect(data_dir / "graphkiln.db")) as connection:
        query = "SELECT id, file FROM jobs WHERE finished_at IS NULL"
        ((job_id, digest),) = connection.execute(query)
    path = data_dir / "files" / digest
    flip_bit(path, path.read_bytes().index(np.float32([3, 4]).tobytes()))
    job = run_services(
        data_dir, lambda services: services.jobs.wait(job_id), wait_for_collection=False
    )
    assert job.error.code == "file_damaged"
    assert digest in job.error.detail


def test_any_damaged_file_of_the_cache_is_compiled_again(server, graph):
    (model, compute_expected), x = layered(1), normal(3, 32)
    shutil.rmtree(server.data_dir / "cache", ignore_errors=True)
    graph.add(model)
    paths = [path for path in server.data_dir.glob("cache/*/*") if path.parent.name != "schedulers"]
    assert {path.parent.name.partition("-")[0] for path in paths} == {"graphs", "slice", "weights"}
    for path in paths:
        flip_bit(path, path.stat().st_size // 2 + 3)
        y = np.float32(graph.run(x=x.tolist())["y"])
        assert_close_with_cancellation(y, compute_expected, x)
        graph.post("/unload").raise_for_status()
