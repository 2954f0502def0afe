"""On a full disk the server starts, reads and deletes, and deleting makes writes work again."""

import shutil

import numpy as np
import pytest

from tests.flow import client as flows
from tests.live_server import SessionClient, eventually, expect_problem
from tests.small_models import layered, scale, with_external_weights
from tests.storage.directories import FORMAT_4, read_tree
from tests.storage.small_disk import mount_small_disk

MIB = 1 << 20
WIDTH = 512
"""Of a `layered` model with 2 MiB of weights."""


@pytest.fixture
def disk(tmp_path):
    with mount_small_disk(tmp_path / "data", 32 * MIB) as small_disk:
        yield small_disk


def add_one_of_everything(session):
    for factor in range(2, 6):
        session.graph("versions").add(scale(factor), compile=factor == 5)
    flow = flows.FlowClient(session.server.http, "flow", session.name)
    for _ in range(4):
        flow.add(flows.definition(a=flows.graph("versions")))
    session.graph("layers", layered(0)[0], shape_ranges="[1~8,32]")
    for path, body in {
        "/graphs/versions/pin": {"version": 4},
        "/flows/flow/pin": {"version": 4},
        "/variables/v": {"data": [1, 2]},
        "/regions/r": {"bytes": 1 << 16},
        "/graphs/layers/memory-bases/refreshable": {"region": "r"},
        "/streams/s": {},
    }.items():
        session.put(path, **body).raise_for_status()


def test_every_deletion_works_on_a_full_disk_after_a_restart(disk):
    with disk.start_server() as server:
        server.http.post("/api/v1/sessions", json={"name": "s"}).raise_for_status()
        add_one_of_everything(SessionClient(server, "s"))
    disk.fill()

    with disk.start_server() as server:
        session = SessionClient(server, "s")
        assert session.graph("versions").run(x=[[1, 2]]) == {"y": [[5, 10]]}
        for index in range(3):
            disk.fill()
            response = server.http.post("/api/v1/sessions", json={"name": f"new-{index}"})
            expect_problem(response, 507, "disk_full")
        for owner in ("/flows/flow", "/graphs/versions"):
            for method, suffix, body in (
                ("DELETE", "/pin", None),
                ("DELETE", "/versions/1", None),
                ("POST", "/prune", '{"keep": 1}'),
                ("DELETE", "", None),
            ):
                disk.fill()
                session.send(method, owner + suffix, body).raise_for_status()
        base = "/graphs/layers/memory-bases/refreshable"
        for path in (base, "/regions/r", "/streams/s", "/variables/v"):
            disk.fill()
            session.delete(path).raise_for_status()
        disk.fill()
        session.delete("", force=True).raise_for_status()
        eventually(lambda: not any((disk.path / "files").iterdir()))


def test_deleting_a_graph_frees_its_files_and_code_even_after_a_crash(disk):
    model, data = with_external_weights(np.zeros(MIB))
    files = {"model": model, "external_data": ("weights.data", data)}
    with disk.start_server() as server:
        server.graph("large").add(layered(0, WIDTH)[0])
        server.process.kill()
    disk.fill()

    with disk.start_server() as server:
        server.graph("large").run(x=[[0] * WIDTH])
        disk.fill()
        expect_problem(server.graph("next").put(layered(1, WIDTH)[0]), 507, "disk_full")
        server.graph("large").delete().raise_for_status()
        eventually(lambda: disk.get_free_bytes() > 3.9 * MIB)  # The upload and the packed weights.

        for filler in disk.path.glob("filler-*"):
            filler.unlink()
        external = server.graph("external")
        server.http.put(external.path, files=files, params={"wait": True}).raise_for_status()
        disk.fill()
        external.delete().raise_for_status()
        eventually(lambda: disk.get_free_bytes() > 3.9 * MIB)
        server.graph("next").add(scale(7))
        assert server.graph("next").run(x=[[1, 2]]) == {"y": [[7, 14]]}


def test_a_stopped_servers_full_disk_can_be_backed_up(disk, tmp_path):
    shutil.copytree(FORMAT_4, disk.path, dirs_exist_ok=True)
    disk.fill()
    disk.back_up(tmp_path / "backup")
    assert read_tree(tmp_path / "backup/files") == read_tree(FORMAT_4 / "files")


def test_a_directory_without_a_reserve_gives_up_its_cache_to_start(disk):
    shutil.copytree(FORMAT_4, disk.path, dirs_exist_ok=True)
    (disk.path / "cache").mkdir()
    (disk.path / "cache/stale").write_bytes(bytes(MIB // 4))  # Too little to compile anything.
    disk.fill()
    with disk.start_server() as server:
        disk.fill()
        server.http.delete("/api/v1/sessions/history", params={"force": True}).raise_for_status()
        assert SessionClient(server, "kept").get("/variables/sum/data").json()["data"] == [7]
