from dataclasses import replace

import numpy as np
import pytest

from app.errors import NotFoundError, RunError
from app.runtime.local import LocalGraph
from app.runtime.reports import DebugFlag
from tests.oracle import compiled, parse
from tests.runtime.shorthands import rows, saved, two_layers, variants


def test_a_node_leads_to_its_task_and_the_task_back_to_its_nodes_and_buffers():
    with compiled(two_layers(batch=4)) as graph:
        node = graph.program.node("bend")
        assert graph.program.node(str(node.id)) == node
        (number,) = node.tasks
        task = graph.program.task(number)
    assert (node.op_type, node.engine, task.nodes) == ("Relu", "cpu", ("first", "bend"))
    assert node.kernels == (task.kernel,)
    assert [each.op_type for each in task.node_details] == ["MatMul", "Relu"]
    assert task.kernel_detail.code.lstrip().startswith("define")
    (written,) = task.writes
    assert (written.dtype, written.shape, written.bytes) == ("float32", ("4", "32"), 512)
    assert {buffer.memory for buffer in task.reads} == {"input", "const"}


def test_reports_take_the_engine_from_the_device_and_the_streams_from_the_plan(monkeypatch):
    monkeypatch.setattr("app.runtime.cpu.device.CpuDevice.engine", "other")
    with compiled(two_layers()) as graph:
        (leg,) = graph.legs()
        borrow, first, second, give_back = leg.plan.main
        main = (borrow, replace(first, stream=1), replace(second, after=(1,)), give_back)
        variant = replace(leg.variant, plan=replace(leg.plan, main=main))
        leg.entry.record = replace(leg.entry.record, variant=variant)
        summary, node = graph.program.summary(), graph.program.node("first")
        dump = graph.program.debug({DebugFlag.TASKS})
    assert (summary.stream_count, summary.event_count) == (2, 1)
    assert summary.engines == {"other": 3, "host": 0}
    assert {node.engine, *(task.engine for task in dump.tasks)} == {"other"}
    assert [task.id for task in dump.tasks if task.stream] == list(node.tasks)
    titles = {e["tid"]: e["args"]["name"] for e in dump.traceEvents if e["ph"] == "M"}
    tracks = {e["args"]["task"]: titles[e["tid"]] for e in dump.traceEvents if e["ph"] == "X"}
    assert [tracks[node.tasks[0] + n] for n in (0, 1)] == ["Main (stream 1)", "Main (stream 0)"]


def test_an_unknown_node_or_task_is_not_found():
    with compiled(two_layers()) as graph:
        with pytest.raises(NotFoundError, match="no node 'third'"):
            graph.program.node("third")
        with pytest.raises(NotFoundError, match="no task 99"):
            graph.program.task(99)


def test_an_unbounded_graph_is_sized_for_its_last_run():
    with compiled(two_layers()) as graph:
        graph.run(rows(10))
        summary = graph.program.summary()
    assert (summary.static, summary.sized_for, summary.feature_bytes) == (False, {"N": 10}, 1280)
    assert summary.outputs[0].shape == ("N", 8)


def test_a_profile_times_each_kernel_of_main():
    with compiled(two_layers()) as graph:
        dump = graph.program.debug(set(DebugFlag))
    kernels = [task.id for task in dump.tasks if task.kernel is not None]
    assert [entry.task for entry in dump.profile] == kernels
    assert all(entry.seconds > 0 for entry in dump.profile)


def test_a_trace_keeps_a_profiles_times_while_the_shapes_stay():
    def lengths(flags):
        return [event.get("dur") for event in graph.program.debug(flags).traceEvents]

    with compiled(two_layers()) as graph:
        graph.run(rows(3))
        untimed, timed = lengths(set()), lengths({DebugFlag.PROFILE})
        assert lengths(set()) == timed != untimed
        graph.run(rows(4))
        assert lengths(set()) == untimed


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        (
            "g (float[N, 9, 9] x) => (float[N] y) { a = Relu(x) d = Det(a) y = Neg(d) }",
            {"x": np.ones((5, 9, 9), np.float32)},
        ),
        (
            "g (float[N, 9, 9] x) => (float[N] y) { y = Det(x) }",
            {"x": np.ones((5, 9, 9), np.float32)},
        ),
        (
            "g (string[N] x) => (string[N] y) { y = StringConcat(x, x) }",
            {"x": np.array(["a", "b"], object)},
        ),
    ],
)
def test_a_profile_times_the_host_nodes_too(model, inputs, has_run):
    with compiled(model) as graph:
        if has_run:
            graph.run(inputs)
        dump = graph.program.debug(set(DebugFlag))
    (host,) = (task for task in dump.tasks if task.engine == "host")
    (timed,) = (entry for entry in dump.profile if entry.task == host.id)
    assert timed.seconds > 0
    assert timed.label == host.label


def test_a_host_node_that_refuses_made_up_values_leaves_the_kernels_their_times():
    model = "g (string[N] x) => (float[N] y) { f = Cast<to = 1>(x) y = Add(f, f) }"
    with compiled(model) as graph:
        assert [entry.label for entry in graph.program.debug(set(DebugFlag)).profile] == ["add"]


def test_the_summary_shows_a_variant_that_an_earlier_process_compiled_for_a_request(tmp_path):
    path = saved(parse("g (float[] x) => (float[] y) { y = Erf(x) }"), tmp_path)
    with LocalGraph(path, tmp_path / "cache") as graph:
        assert not variants(graph)
        graph.run(rows(1))
    with LocalGraph(path, tmp_path / "cache") as graph:
        assert len(variants(graph)) == 1


def test_the_summary_covers_the_nodes_of_slices_that_wait_for_a_request():
    model = """g (float[] x, bool c) => (float[] y) {
        soft = Softmax(x)
        [find] places = NonZero(soft)
        y = If(c) <
            then_branch = t () => (float[] a) { a = Cast<to = 1>(places) },
            else_branch = e () => (float[] b) { [volume] b = Det(soft) }
        >
    }"""
    with compiled(model) as graph:
        before = graph.program.summary()
        assert graph.program.node("find").engine == "host"
        graph.run({"x": rows(16)["x"], "c": np.array(True)})
        after = graph.program.summary()
    assert [piece.variants for piece in before.slices] == [()]
    assert before.engines == after.engines == {"cpu": 3, "host": 2}
    assert [node.name for node in before.host_nodes] == ["find", "volume"]


def test_the_summary_covers_a_branch_that_cannot_be_compiled_ahead():
    model = """g (float[N, 3] x, int64[1] axes, bool c) => (float[] y) {
        y = If(c) <
            then_branch = t () => (float[] a) { a = Neg(x) },
            else_branch = e () => (float[] b) { s = ReduceSum(x, axes) b = Exp(s) }
        >
    }"""
    with compiled(model) as graph:
        assert graph.program.summary().engines == {"cpu": 4, "host": 0}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[share] y = Div(a, b)", "Div node 'share': an integer was divided by zero"),
        ("c = Add(a, a) [pick] y = Gather(b, c)", "Gather node 'pick': the index 10 is outside"),
    ],
)
def test_a_run_time_error_names_its_node(body, message):
    model = f"g (int64[N] a, int64[N] b) => (int64[N] y) {{ {body} }}"
    inputs = {"a": np.array([5, 5]), "b": np.array([7, 0])}
    with compiled(model) as graph, pytest.raises(RunError, match=message):
        graph.run(inputs)


def test_an_error_on_the_host_engine_names_its_node():
    model = "g (float[2, 1] x, int64[1] n) => (float[2, 1] y) { [turn] y = ReverseSequence(x, n) }"
    with compiled(model) as graph, pytest.raises(RunError, match="turn"):
        graph.run({"x": np.ones((2, 1), np.float32), "n": np.array([7])})
