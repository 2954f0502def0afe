import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.live_server import SessionClient, eventually, expect_problem
from tests.oracle import assert_close, assert_close_with_cancellation, normal, parse
from tests.small_models import layered

BOUNDED = "[1~8,32]"
CONST, SCRATCH = 2 * 32 * 32 * 4, 8 * 32 * 4

WITH_INIT = parse(
    "g (float[1, 300] x) => (float[1, 300] y) { t = Mul(a, b) h = MatMul(x, t) y = MatMul(h, t) }",
    a=normal(300, 1),
    b=normal(1, 300),
).SerializeToString()


class Layers:
    def __init__(self, session, seed=0, width=32, add=True, **options):
        model, self._expected = layered(seed, width)
        self._width = width
        self.graph = session.graph(f"g{seed}", add and model, **options)

    def check(self, rows=8, seed=0):
        x, body = normal(rows, self._width, seed=seed), io.BytesIO()
        np.save(body, x)
        answer = self.graph.post("/run", content=body.getvalue())
        assert answer.status_code == 200, answer.text
        assert_close_with_cancellation(np.load(io.BytesIO(answer.content))["y"], self._expected, x)


def place(graph, kind, offset=0, region="r"):
    return graph.http.put(
        f"{graph.path}/memory-bases/{kind}", json={"region": region, "offset": offset}
    )


def content(session, offset, size):
    return session.get("/regions/r/data", offset=offset, bytes=size).content


def test_a_region_starts_as_zeros_and_keeps_what_is_written(session):
    assert session.put("/regions/r", bytes=200_000, device="cpu").status_code == 201
    assert session.send("PUT", "/regions/r/data", b"abc", offset=5).status_code == 204
    session.put("/regions/r", bytes=200_000)
    assert session.get("/regions/r/data").content == b"\0" * 5 + b"abc".ljust(199_995, b"\0")
    too_far = session.send("PUT", "/regions/r/data", b"abc", offset=199_998)
    expect_problem(too_far, 422, "out_of_range", "200,001", "200,000")
    assert session.delete("/regions/r").status_code == 204
    expect_problem(session.get("/regions/r"), 404, "region_not_found")


@pytest.mark.parametrize(
    ("document", "code"),
    [
        ({"bytes": 2**59}, "exceeds_budget"),
        ({"bytes": 0}, "invalid_request"),
        ({"bytes": 64, "device": "cuda:0"}, "device_unavailable"),
        ({"bytes": 64, "device": "disk"}, "invalid_option"),
    ],
)
def test_an_impossible_region_is_refused(session, document, code):
    expect_problem(session.put("/regions/r", **document), 422, code)


def test_kernels_use_the_bytes_of_the_bases_and_no_others(session):
    layers = Layers(session, shape_ranges=BOUNDED)
    summary = layers.graph.get("/summary").json()
    assert (summary["const_bytes"], summary["refreshable_feature_bytes"]) == (CONST, SCRATCH)
    size = 64 + CONST + 2 * SCRATCH
    session.put("/regions/r", bytes=size)
    session.send("PUT", "/regions/r/data", b"\xff" * size)
    assert place(layers.graph, "const", 64).json()["bytes"] == CONST
    place(layers.graph, "refreshable", 64 + CONST).raise_for_status()
    layers.check()
    used = np.isfinite(np.frombuffer(content(session, 0, size), np.float32))
    assert used.tolist() == [False] * 16 + [True] * ((CONST + SCRATCH) // 4) + [False] * (
        SCRATCH // 4
    )

    place(layers.graph, "refreshable", size - SCRATCH).raise_for_status()
    session.send("PUT", "/regions/r/data", bytes(SCRATCH), offset=64 + CONST).raise_for_status()
    layers.check()
    assert not any(content(session, 64 + CONST, SCRATCH))
    assert np.isfinite(np.frombuffer(content(session, size - SCRATCH, SCRATCH), np.float32)).all()


def test_each_rule_has_its_own_code_and_gives_the_numbers(session):
    session.put("/regions/r", bytes=4 * CONST)
    session.put("/regions/pinned", bytes=CONST, device="pinned").raise_for_status()
    graph, other = session.graph("g0"), Layers(session, 1, input_shapes="[8,32]").graph
    graph.add(layered(0)[0], compile=False)
    expect_problem(place(graph, "const"), 409, "not_compiled")
    graph.post("/compile?wait=true")
    expect_problem(place(graph, "const"), 409, "sizes_unbounded", "axis 0 of 'x'")
    graph.patch(gears=[2, 8])
    graph.post("/compile?wait=true")
    const = graph.get("/memory-bases").json()["needs"]["const"]
    assert graph.get("/memory-bases").json()["needs"]["feature"] == SCRATCH

    expect_problem(place(graph, "const", region="none"), 404, "region_not_found")
    expect_problem(place(graph, "const", 100), 422, "misaligned", "64", "100")
    expect_problem(place(graph, "feature", 4 * CONST - 64), 422, "out_of_range", "1,024", "32,768")
    expect_problem(place(graph, "feature", region="pinned"), 422, "wrong_memory_type")
    place(graph, "const").raise_for_status()
    place(graph, "feature", const).raise_for_status()
    for kind in ("fixed", "refreshable"):
        expect_problem(place(graph, kind, const + SCRATCH), 409, "base_excluded")
    expect_problem(place(other, "refreshable", const - 64), 409, "overlap", "g0", f"{const:,}")
    expect_problem(place(other, "const", const + 64), 409, "overlap", "feature")
    expect_problem(place(graph, "feature", 0), 409, "overlap", "const")
    place(other, "refreshable", const + 64).raise_for_status()

    graph.post("/load")
    expect_problem(place(graph, "const", 64), 409, "overlap")
    graph.delete("/memory-bases/feature").raise_for_status()
    other.delete("/memory-bases").raise_for_status()
    expect_problem(place(graph, "const", 64), 409, "graph_loaded")
    expect_problem(graph.delete("/memory-bases/const"), 409, "graph_loaded")
    place(graph, "const", 0).raise_for_status()
    expect_problem(session.send("PUT", "/regions/r/data", b"1"), 409, "range_in_use", "g0")
    expect_problem(session.delete("/regions/r"), 409, "region_in_use", "g0")
    expect_problem(session.put("/regions/r", bytes=64), 409, "region_in_use")
    session.delete("/regions/r", force=True).raise_for_status()
    assert graph.get("/memory-bases").json()["bases"] == []
    Layers(session, add=False).check()


def test_feature_memory_with_fixed_bytes_moves_only_while_unloaded(session):
    graph, x = session.graph("g", WITH_INIT), normal(1, 300).tolist()
    expected, summary = graph.run(x=x), graph.get("/summary").json()
    assert summary["fixed_feature_bytes_by_type"] == {"host": 360_000}
    session.put("/regions/r", bytes=summary["feature_bytes"] + 64)
    expect_problem(place(graph, "feature"), 409, "graph_loaded")
    for offset in (0, 64):
        graph.post("/unload")
        place(graph, "feature", offset).raise_for_status()
        assert graph.run(x=x) == expected
        table = np.frombuffer(content(session, offset, 360_000), np.float32)
        assert_close(np.sort(table), np.sort((normal(300, 1) * normal(1, 300)).ravel()))


def test_bases_are_checked_again_when_a_recompile_changes_the_sizes(session):
    layers = Layers(session, shape_ranges=BOUNDED)
    graph = layers.graph
    session.put("/regions/r", bytes=2 * SCRATCH)
    place(graph, "refreshable")
    graph.patch(shape_ranges="[1~16,32]")
    layers.check(16)
    assert graph.get("/memory-bases").json()["bases"][0]["bytes"] == 2 * SCRATCH

    expect_problem(graph.put(layered(1)[0], {"shape_ranges": "[1~17,32]"}), 422, "out_of_range")
    layers.check(16)

    graph.patch(shape_ranges="[1~17,32]")
    expect_problem(graph.try_run(x=[[0] * 32]), 409, "out_of_range", "2,176", "2,048")
    assert graph.get("/memory-bases").json()["bases"][0]["error"]["code"] == "out_of_range"
    graph.delete("/memory-bases/refreshable")
    layers.check(17)


def test_a_new_version_takes_over_a_const_base_without_a_wrong_answer(session):
    layers = Layers(session, shape_ranges=BOUNDED)
    session.put("/regions/r", bytes=CONST)
    place(layers.graph, "const")
    x, (model, expected) = normal(8, 32), layered(1)
    answers = {layered(0)[1](x)[0, 0].round(2), expected(x)[0, 0].round(2)}
    with ThreadPoolExecutor(1) as pool:
        upload = pool.submit(layers.graph.add, model)
        while not upload.done():
            assert np.float32(layers.graph.run(x=x.tolist())["y"][0][0]).round(2) in answers
    assert_close_with_cancellation(np.float32(layers.graph.run(x=x.tolist())["y"]), expected, x)


def hammer(server, graphs, runs, rows):
    """The requests gather while the executor is frozen, so its threads surely run at once."""
    for each in graphs:
        each.check(1)
    with ThreadPoolExecutor(runs * len(graphs)) as pool:
        with server.paused("executor_main"):
            checks = [pool.submit(each.check, rows - n, n) for n in range(runs) for each in graphs]
            for each in graphs:
                server.await_waiting(each.graph, runs)
        for check in checks:
            check.result()


def test_graphs_that_share_scratch_give_only_right_answers_also_after_a_restart(start_server):
    server = start_server(threads=4)
    session = SessionClient(server)
    session.put("/regions/r", bytes=1 << 20)
    graphs = [Layers(session, seed, 256, shape_ranges="[1~400,256]") for seed in range(3)]
    for seed, each in enumerate(graphs):
        place(each.graph, "refreshable", 6400 * seed).raise_for_status()
    hammer(server, graphs, 10, 400)
    server.process.terminate()
    server.process.wait()

    server = start_server(threads=4)
    session = SessionClient(server)
    assert not any(content(session, 0, 1 << 20))
    hammer(server, [Layers(session, seed, 256, add=False) for seed in range(3)], 10, 400)
    assert any(content(session, 0, 6400))


def test_the_budget_unloads_the_least_recently_used_and_refuses_what_never_fits(start_server):
    server = start_server(memory_budget_bytes=5_500_000, threads=2)
    session = SessionClient(server)
    graphs = [Layers(session, seed, 512) for seed in range(3)]

    def loaded():
        return [each.graph.state == "loaded" for each in graphs]

    def used():
        return server.http.get("/api/v1/devices").json()["items"][0]["budget_used_bytes"]

    for number in (0, 1, 0, 2):
        graphs[number].check(1)
    assert loaded() == [True, False, True]
    giant = Layers(session, 3, 1024, precision="strict")
    expect_problem(giant.graph.post("/load"), 422, "exceeds_budget", "8,388,608", "5,500,000")
    assert loaded() == [True, False, True]
    hammer(server, graphs, 6, 20)
    assert used() <= 5_500_000

    session.put("/regions/r", bytes=4_000_000).raise_for_status()
    eventually(lambda: loaded() == [False] * 3)
    expect_problem(session.put("/regions/more", bytes=2_000_000), 422, "exceeds_budget")
    session.delete("/regions/r")
    graphs[0].check(1)
    graphs[0].graph.post("/unload")
    assert used() == 0
