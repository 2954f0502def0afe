import gc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app.compiler.engine import THREADS
from app.compiler.formulas import evaluate
from app.compiler.options import CompileOptions
from app.errors import InputError, LimitError, OptionError
from app.runtime.placement import RunMemory
from tests.oracle import (
    assert_close,
    assert_close_with_cancellation,
    compiled,
    normal,
    oracle,
    parse,
)
from tests.runtime.shorthands import rows, two_layers

UP_TO_20 = CompileOptions(shape_ranges={"x": ((1, 20), (16, 16))})

WITH_INIT = parse(
    """g (float[2, 300] x) => (float[2, 300] y) {
        table = Mul(column, row)
        h = MatMul(x, table)
        y = MatMul(h, table)
    }""",
    column=normal(300, 1),
    row=normal(1, 300),
)
"""Its table is too large to fold, so Init computes it."""

PYRAMID = parse(
    """g (float[N, 3, H, W] x) => (float[N, 8, A, B] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w1)
        b = MaxPool<kernel_shape = [3, 3], strides = [2, 2]>(a)
        c = Conv<pads = [1, 1, 1, 1]>(b, w2)
        d = Add(b, c)
        y = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(d, w2)
    }""",
    w1=normal(8, 3, 3, 3),
    w2=normal(8, 8, 3, 3),
)


def poisoned(graph, size):
    """Aligned bytes that read as NaN."""
    room = graph.device.allocate(size)[:size]
    room[:] = 0xFF
    return room


def test_kernels_read_their_weights_from_the_given_bytes():
    with compiled(two_layers(), UP_TO_20) as graph:
        room = poisoned(graph, graph.program.needs.const)
        graph.program.place(room, None)
        assert_close(graph.run(rows(3)), oracle(two_layers())(rows(3)))
        room[:] = 0
        assert not graph.run(rows(3))["y"].any()
        graph.program.unload()
        assert_close(graph.run(rows(3)), oracle(two_layers())(rows(3)))


def test_the_results_of_init_lie_in_the_given_bytes():
    inputs = {"x": normal(2, 300)}
    with compiled(WITH_INIT) as graph:
        assert graph.program.needs.fixed == 300 * 300 * 4
        room = poisoned(graph, graph.program.needs.fixed)
        graph.program.place(None, room)
        assert_close(graph.run(inputs), oracle(WITH_INIT)(inputs))
        room[:] = 0
        assert not graph.run(inputs)["y"].any()


def test_a_range_that_is_too_small_or_unaligned_is_refused():
    with compiled(two_layers()) as graph:
        size = graph.program.needs.const
        for room in (poisoned(graph, size - 1), poisoned(graph, size + 4)[4:]):
            with pytest.raises(OptionError, match="must have"):
                graph.program.place(room, None)


def test_activations_stay_within_the_given_bytes_of_the_worst_case():
    with compiled(two_layers(), UP_TO_20) as graph:
        size = graph.program.needs.refreshable
        assert size == graph.program.summary().refreshable_feature_bytes == 20 * 32 * 4
        room = poisoned(graph, size + 128)
        memory = RunMemory(room[64:-64])
        assert_close(graph.run(rows(20), memory), oracle(two_layers())(rows(20)))
        assert np.isfinite(room[64:-64].view(np.float32)).all()
        assert {*room[:64], *room[-64:]} == {0xFF}


def test_gears_bound_a_graph_and_larger_shapes_run_alone_in_the_devices_scratch():
    with compiled(two_layers(), CompileOptions(gears=({"x": (2, 16)}, {"x": (4, 16)}))) as graph:
        assert graph.program.needs.refreshable == 4 * 32 * 4
        memory = RunMemory(poisoned(graph, 4 * 32 * 4))
        assert_close(graph.run(rows(9), memory), oracle(two_layers())(rows(9)))
        assert (memory.refreshable == 0xFF).all()
        with pytest.raises(InputError, match="memory base"):
            graph.program.run(rows(9), True, memory)


def test_a_graph_with_no_largest_size_says_which_axis_is_free():
    with compiled(two_layers()) as graph:
        assert graph.program.needs.unbounded == "axis 0 of 'x' has no upper bound"


def test_ranges_bound_the_slices_after_a_host_node_that_keeps_its_sizes():
    model = """g (float[N, 2, 2] x) => (float[N] y) {
        d = Det(x)
        s = Softmax(d)
        y = CumSum(s, zero)
    }"""
    options = CompileOptions(shape_ranges={"x": ((1, 32), (2, 2), (2, 2))})
    with compiled(parse(model, zero=np.array(0)), options) as graph:
        assert graph.program.needs.unbounded is None
        assert graph.program.needs.sizes == {"N": 32}


def test_no_size_in_the_ranges_needs_more_than_the_worst_case_or_overlaps_live_buffers():
    options = CompileOptions(shape_ranges={"x": ((1, 4), (3, 3), (3, 40), (3, 50))})
    with compiled(PYRAMID, options) as graph:
        plan, worst = graph.legs()[0].plan, graph.program.needs.refreshable

    def needed(batch, height, width):
        sizes = evaluate(plan.formulas, {"N": batch, "H": height, "W": width, str(THREADS): 2})
        plan.check(sizes)
        return sizes[plan.refreshable_bytes]

    @settings(derandomize=True, deadline=None, database=None)
    @given(st.integers(1, 4), st.integers(3, 40), st.integers(3, 50))
    def fits(batch, height, width):
        assert needed(batch, height, width) <= worst

    fits()
    assert worst <= 1.05 * needed(4, 40, 50)


def test_no_run_sees_what_another_left_in_scratch():
    with compiled(PYRAMID) as graph:
        for shape in ((2, 3, 17, 19), (1, 3, 5, 4), (3, 3, 8, 8), (1, 3, 17, 3)):
            scratch = graph.device.scratch.borrow(1 << 20, 1 << 22)
            scratch.features[:] = scratch.workspace[:] = 0xFF
            graph.device.scratch.give_back(scratch)
            inputs = {"x": normal(*shape)}
            assert_close_with_cancellation(graph.run(inputs), oracle(PYRAMID), inputs)


def test_outputs_are_written_to_the_given_bytes_whoever_computes_them():
    model = """g (float[N] x) => (float[N] native, float[N] same, int64[1, K] host) {
        native = Relu(x)
        same = Identity(x)
        host = NonZero(native)
    }"""
    expected = oracle(model)({"x": normal(9)})
    with compiled(model) as graph:
        rooms = {name: poisoned(graph, 128) for name in expected}
        assert_close(graph.run({"x": normal(9)}, RunMemory(outputs=rooms)), expected)
        for name, array in expected.items():
            assert rooms[name].tobytes() == array.tobytes().ljust(128, b"\xff")
        with pytest.raises(InputError, match="takes 132 bytes, but was given room for 128"):
            graph.run({"x": normal(33)}, RunMemory(outputs=rooms))


@pytest.mark.parametrize("model", [WITH_INIT, PYRAMID])
def test_unloading_releases_all_that_loading_and_running_acquired(model):
    gc.disable()
    try:
        with compiled(model) as graph:
            graph.program.load()
            summary = graph.program.summary()
            assert graph.device.budget.used >= summary.const_bytes + summary.fixed_feature_bytes
            graph.run({"x": normal(2, 300) if model is WITH_INIT else normal(1, 3, 9, 9)})
            graph.settle()
            graph.program.unload()
            assert graph.device.budget.used == 0
    finally:
        gc.enable()


def test_what_can_never_fit_the_budget_is_refused_before_it_is_allocated():
    with compiled(WITH_INIT) as graph:
        graph.device.budget.limit = 100_000
        with pytest.raises(LimitError, match="only 100,000"):
            graph.program.load()
        assert graph.device.budget.used == 0
