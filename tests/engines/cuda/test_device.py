"""What the runtime does around the kernels: streams, graphs, memory, errors and the first load."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from app.compiler.options import CompileOptions
from app.compiler.plan import Action
from app.errors import InputError, LimitError, RunError
from app.runtime.accuracy import record_error
from app.runtime.jit import NeedsCompile
from app.runtime.placement import RunMemory
from tests.engines.cuda.models import transformer
from tests.engines.cuda.running import on_gpu
from tests.oracle import assert_close, normal, oracle, parse, single
from tests.runtime.shorthands import rows, two_layers
from tests.runtime.test_placement import UP_TO_20, WITH_INIT

HOT = 5


def graphs(graph):
    lane = graph.device.lanes.borrow()
    graph.device.lanes.give_back(lane)
    return list(lane.graphs.values())


def test_a_shape_is_captured_once_it_recurs_and_again_when_the_scratch_moves():
    expected = oracle(two_layers())
    with on_gpu(two_layers()) as graph:
        graph.run(rows(3))
        assert not graphs(graph)
        for seed in range(HOT):
            inputs = {"x": normal(3, 16, seed=seed)}
            assert_close(graph.run(inputs), expected(inputs))
        assert len(graphs(graph)) == 1
        graph.run(rows(1100))
        assert not graphs(graph)
        for _ in range(2):
            assert_close(graph.run(rows(3)), expected(rows(3)))
        assert len(graphs(graph)) == 1
        graph.program.unload()
        assert not graphs(graph) and graph.device.budget.used == 0


def test_init_computes_its_tables_and_captures_a_static_variant():
    inputs = {"x": normal(2, 300)}
    with on_gpu(WITH_INIT, CompileOptions("strict")) as graph:
        reference_for(graph)
        graph.program.load()
        captured = graphs(graph)
        assert_close(graph.run(inputs), oracle(WITH_INIT)(inputs))
        assert len(captured) == 1 and graphs(graph) == captured


def test_the_results_of_init_lie_in_a_fixed_base():
    inputs = {"x": normal(2, 300)}
    with on_gpu(WITH_INIT, CompileOptions("strict")) as graph:
        fixed = graph.device.allocate(graph.program.needs.fixed)
        graph.program.place(None, fixed)
        assert_close(graph.run(inputs), oracle(WITH_INIT)(inputs))
        fixed.write(np.zeros(len(fixed), np.uint8))
        assert not graph.run(inputs)["y"].any()


def test_memory_bases_are_the_devices_own_bytes_and_may_move():
    expected = oracle(two_layers())(rows(3))
    with on_gpu(two_layers(), UP_TO_20) as graph:
        needs, allocate = graph.program.needs, graph.device.allocate
        const, output = allocate(needs.const), allocate(expected["y"].nbytes)
        graph.program.place(const, None)
        for scratch in (allocate(needs.refreshable), allocate(needs.refreshable)):
            for _ in range(HOT):
                scratch.write(np.zeros(len(scratch), np.uint8))
                assert_close(graph.run(rows(3), RunMemory(scratch, {"y": output})), expected)
                assert scratch.read().any()
        assert_close(output.read().view(np.float32).reshape(3, -1), expected["y"])
        const.write(np.zeros(len(const), np.uint8))
        assert not graph.run(rows(3))["y"].any()


def test_branches_get_streams_and_the_copies_are_tasks():
    with on_gpu(transformer()[0]) as graph:
        summary, main = graph.program.summary(), graph.legs()[0].plan.main
    assert (summary.stream_count, summary.event_count) == (3, 3)
    assert [(task.stage, task.label) for task in main if not task.call] == [
        ("first", "borrow scratch"),
        ("first", "copy to the device: ids, mask"),
        ("last", "join streams"),
        ("last", "copy to the host: y"),
        ("last", "return scratch"),
    ]


def test_a_host_partition_lies_between_copies():
    model = parse("g (float[3, 3] x) => (y) { a = Tanh(x) d = Det(a) y = Exp(d) }")
    with on_gpu(model) as graph:
        assert_close(graph.run({"x": normal(3, 3)}), oracle(model)({"x": normal(3, 3)}))
        copies = (Action.COPY_IN, Action.COPY_OUT)
        labels = [t.label for leg in graph.legs() for t in leg.plan.main if t.action in copies]
    assert [label.partition(": ")[2] for label in labels] == ["x", "a", "d", "y"]


def test_a_bad_index_or_divisor_fails_one_request_and_names_its_node():
    model = parse(
        "g (int64[n] i, int64[n] by) => (y) { [pick] t = Gather(table, i) [share] y = Div(t, by) }",
        table=np.arange(10, 15),
    )
    with on_gpu(model) as graph:
        for _ in range(HOT):
            with pytest.raises(RunError, match=r"pick.*index -6 is outside an axis of size 5"):
                graph.run({"i": np.array([0, -6, 1]), "by": np.array([1, 1, 1])})
            with pytest.raises(RunError, match=r"share.*divided by zero"):
                graph.run({"i": np.array([0, 1, 2]), "by": np.array([1, 0, 1])})
            good = graph.run({"i": np.array([0, -1, 1]), "by": np.array([1, 2, -3])})
            assert good["y"].tolist() == [10, 7, -3]


def test_a_run_past_the_memory_or_the_reach_of_an_index_is_refused_and_the_next_is_not():
    model = parse("g (float[n, 1] x, float[m] z) => (y) { p = Mul(x, z) y = Relu(p) }")
    with on_gpu(model) as graph:
        with pytest.raises(InputError, match="would index 2,500,000,000 elements"):
            graph.run({"x": normal(50_000, 1), "z": normal(50_000)})
        graph.device.budget.limit = 1 << 20
        with pytest.raises(LimitError, match="budget"):
            graph.run({"x": normal(1000, 1), "z": normal(1000)})
        assert graph.run({"x": np.float32([[2]]), "z": np.float32([3])})["y"] == 6


def test_runs_in_flight_keep_to_their_own_memory():
    requests = [{"x": normal(2 + seed % 2, 16, seed=seed)} for seed in range(24)]
    with on_gpu(two_layers()) as graph, ThreadPoolExecutor(6) as pool:
        for inputs, outputs in zip(requests, pool.map(graph.run, requests), strict=True):
            assert_close(outputs, oracle(two_layers())(inputs))


def test_a_measurement_is_made_once(monkeypatch):
    model, inputs = single("MatMul", normal(20, 32), normal(32, 40), constant=[1])
    with on_gpu(model) as graph:
        first = graph.run(inputs)
        graph.program.unload()
        monkeypatch.delattr("app.runtime.cuda.tuning._measure")
        assert_close(graph.run(inputs), first, 0)


def reference_for(graph):
    record_error(graph.source, graph.device.cache, graph.device.target)


def test_the_first_load_is_checked_against_the_cpu_and_gives_a_precisions_error():
    with on_gpu(two_layers(), CompileOptions("bf16")) as graph:
        with pytest.raises(NeedsCompile):
            graph.program.load()
        reference_for(graph)
        graph.program.load()
        summary = graph.program.summary()
    assert 1e-4 < summary.precision_error < 2e-2
    assert [variant.hits for variant in summary.slices[0].variants] == [0]


def test_a_gpu_that_answers_otherwise_fails_the_load(monkeypatch):
    with on_gpu(two_layers()) as graph:
        reference_for(graph)
        weights = graph.device.read_weights
        spoiled = lambda file: np.roll(weights(file), 4)  # noqa: E731
        monkeypatch.setattr(graph.device, "read_weights", spoiled)
        with pytest.raises(RunError, match="the output 'y' is off by"):
            graph.program.load()
        monkeypatch.undo()
        graph.program.load()


def test_a_value_that_rounds_to_a_quantisers_next_step_does_not_fail_the_load(monkeypatch):
    model = parse(
        """g (float[n, 16] x) => (y) {
            h = MatMul(x, w)
            q, scale, zero = DynamicQuantizeLinear(h)
            y = DequantizeLinear(q, scale, zero)
        }""",
        w=normal(16, 64),
    )
    with on_gpu(model) as graph:
        reference_for(graph)
        weights = graph.device.read_weights

        def nudged(file):
            exact = weights(file).view(np.float32)
            return exact * (1 + normal(len(exact)) / 1000)

        monkeypatch.setattr(graph.device, "read_weights", nudged)
        graph.program.load()
        assert graph.device.cache.names_in("checked")


def test_a_random_output_does_not_fail_the_load():
    model = parse("g (float[n, 50] x) => (y, z) { y = RandomNormalLike(x) z = Relu(x) }")
    with on_gpu(model) as graph:
        reference_for(graph)
        graph.program.load()
        assert graph.run({"x": normal(1, 50)})["y"].shape == (1, 50)
