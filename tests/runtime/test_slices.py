import gc
import math
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from app.compiler.options import CompileOptions
from app.errors import InputError
from app.runtime.slices import HOT_RUNS
from tests.oracle import assert_close, check, compiled, normal, oracle, parse
from tests.runtime.shorthands import (
    check_without_waiting,
    floats,
    kinds,
    rows,
    two_layers,
    variants,
)

ADD = "g (float[N] a, float[M] b) => (float[K] y) { [sum] y = Add(a, b) }"
REDUCE = "g (float[2, 3, 4] x, int64[1] axes) => (float[A, B, C] y) { y = ReduceSum(x, axes) }"


def test_the_generic_variant_answers_new_shapes_without_a_compile():
    with compiled(two_layers()) as graph:
        for count in (1, 7, 300):
            assert_close(graph.program.run(rows(count)), oracle(two_layers())(rows(count)))
        assert [(v.kind, v.hits) for v in variants(graph)] == [("generic", 3)]


def test_a_failed_expectation_compiles_a_variant_that_names_the_guard():
    with compiled(ADD) as graph:
        assert graph.run({"a": floats(1, 2), "b": floats(10)})["y"].tolist() == [11, 12]
        assert graph.program.run({"a": floats(1, 2, 3), "b": floats(1)})["y"].tolist() == [2, 3, 4]
        _, added = variants(graph)
    assert "N == M at Add node 'sum'" in added.cause
    assert {"N != M", "M == 1"} <= {guard.condition for guard in added.guards}


def test_a_failed_requirement_is_the_callers_error_and_names_the_node():
    with compiled(ADD) as graph, pytest.raises(InputError, match=r"'sum': sizes 2 and 3"):
        graph.program.run({"a": floats(1, 2), "b": floats(1, 2, 3)})


@pytest.mark.parametrize(
    ("inputs", "code"),
    [
        ({}, "missing_input"),
        ({"z": normal(1, 16)}, "unknown_input"),
        ({"x": normal(1, 16), "z": 1}, "unknown_input"),
        ({"x": normal(1, 16, dtype=np.float64)}, "invalid_datatype"),
        ({"x": normal(1, 16).astype(">f4")}, "invalid_datatype"),
        ({"x": [[0.0] * 16]}, "invalid_datatype"),
        ({"x": normal(1, 15)}, "invalid_shape"),
        ({"x": normal(16)}, "invalid_shape"),
    ],
)
def test_inputs_that_the_model_does_not_take_are_refused_also_after_a_good_run(inputs, code):
    with compiled(two_layers()) as graph:
        graph.run(rows(1))
        with pytest.raises(InputError) as refusal:
            graph.run(inputs)
    assert refusal.value.code == code


def test_strided_unaligned_and_empty_inputs_are_read_rightly():
    unaligned = np.frombuffer(b"_" + normal(3, 16).tobytes(), np.float32, offset=1).reshape(3, 16)
    requests = [normal(16, 5).T, normal(4, 32)[::-1, ::2], unaligned, normal(0, 16)]
    with compiled(two_layers()) as graph:
        for x in requests:
            assert_close(graph.run({"x": x}), oracle(two_layers())({"x": x.copy()}))


def test_an_input_of_unknown_rank_gets_a_variant_for_each_rank():
    model = "g (float[] x) => (float[] y) { y = Softmax(x) }"
    summary = check(model, {"x": normal(3)}, {"x": normal(2, 5)}, {"x": normal(4, 3)})
    assert [variant.hits for variant in summary.slices[0].variants] == [1, 2]


def test_values_that_decide_a_shape_are_guarded():
    requests = [{"x": normal(2, 3, 4), "axes": np.array([axis])} for axis in (0, 1, 0, 2, 1)]
    assert len(check(REDUCE, *requests).slices[0].variants) == 3


def test_shapes_are_reported_hot_once_and_then_get_a_static_variant():
    with compiled(two_layers()) as graph:
        hot = graph._hot
        for count in range(1, 2 * HOT_RUNS):
            graph.program.run(rows(7), batched=True)
            graph.run(rows(5))
            assert len(hot) == (count >= HOT_RUNS)
        graph.settle()
        for count in (5, 5, 6):
            assert_close(graph.run(rows(count)), oracle(two_layers())(rows(count)))
        assert [(v.kind, v.hits) for v in variants(graph)] == [
            ("specialized", 2),
            ("generic", 4 * HOT_RUNS - 1),
        ]


@pytest.mark.parametrize("options", [{"specialize": False}, {"precision": "strict"}])
def test_specialisation_can_be_ruled_out(options):
    with compiled(two_layers(), CompileOptions(**options)) as graph:
        graph.run(rows(5))
        graph.settle()
        assert kinds(graph) == ["generic"]


def test_the_least_recently_used_variant_is_evicted_and_its_code_freed():
    options = CompileOptions(max_variants=2, gears=({"x": (9, 16)},))
    gc.disable()
    try:
        with compiled(two_layers(), options) as graph:
            libraries = {}
            for count in (1, 2, 1, 3):
                graph.run(rows(count))
                graph.settle()
                graph.run(rows(count))
                libraries[count] = weakref.ref(graph.legs()[0].entry.loaded._held.library)
            assert [count for count, library in libraries.items() if library()] == [1, 3]
            assert kinds(graph) == ["gear", "generic", "specialized", "specialized"]
            assert_close(graph.run(rows(2)), oracle(two_layers())(rows(2)))
    finally:
        gc.enable()


def test_an_evicted_variant_comes_back_from_the_cache():
    requests = [{"x": normal(2, 3, 4), "axes": np.array([axis])} for axis in range(3)]
    with compiled(REDUCE, CompileOptions(max_variants=1)) as graph:
        for inputs in requests:
            graph.run(inputs)
        for inputs in requests:
            assert_close(graph.program.run(inputs), oracle(REDUCE)(inputs))
            assert len(variants(graph)) == 1


def test_gears_are_static_variants_and_other_shapes_use_the_generic_one():
    with compiled(two_layers(), CompileOptions(gears=({"x": (1, 16)}, {"x": (8, 16)}))) as graph:
        program, used = graph.program, []
        for count in (8, 1, 3):
            assert_close(program.run(rows(count)), oracle(two_layers())(rows(count)))
            used.append(program.last_gear)
        assert used == [1, 0, None]
        assert [variant.hits for variant in variants(graph)] == [1, 1, 1]
        assert [outputs[0].shape for outputs in program.gear_outputs()] == [(1, 8), (8, 8)]
        assert_close(program.run(rows(8), batched=True), oracle(two_layers())(rows(8)))


@pytest.mark.parametrize(
    ("options", "code"),
    [
        (CompileOptions(gears=({"x": (4, 16)},), gears_only=True), "no_such_gear"),
        (CompileOptions(shape_ranges={"x": ((2, 4), (16, 16))}), "shape_out_of_range"),
        (CompileOptions(shape_ranges={"x": ((4, 4), (16, 16))}), "shape_out_of_range"),
    ],
)
def test_shapes_that_the_options_rule_out_are_refused(options, code):
    with compiled(two_layers(), options) as graph:
        assert_close(graph.run(rows(4)), oracle(two_layers())(rows(4)))
        for count in (0, 1, 5):
            with pytest.raises(InputError) as refusal:
                graph.run(rows(count))
            assert refusal.value.code == code


def test_a_detector_is_native_on_both_sides_of_its_suppression():
    model = parse(
        """g (float[1, N, 8] x, float limit) => (float[K, 4] found) <
            int64[1] most = {5}, float[1] overlap = {0.5}, int64 two = {2}, int64[1] zero = {0}
        > {
            boxes = MatMul(x, to_boxes)
            logits = MatMul(x, to_scores)
            chances = Sigmoid(logits)
            scores = Transpose<perm = [0, 2, 1]>(chances)
            [suppress] kept = NonMaxSuppression(boxes, scores, most, overlap, limit)
            which = Gather<axis = 1>(kept, two)
            all = Squeeze(boxes, zero)
            picked = Gather(all, which)
            found = Tanh(picked)
        }""",
        to_boxes=normal(8, 4),
        to_scores=normal(8, 2),
    )
    cases = ((20, 0.5), (20, 2), (3, 0.1), (40, 0.9))
    requests = [{"x": normal(1, n, 8), "limit": floats(at)[0, ...]} for n, at in cases]
    summary = check_without_waiting(model, *requests)
    assert summary.engines == {"cpu": 8, "host": 1}
    assert "'suppress'" in summary.slices[0].ended_by
    assert [variant.hits for variant in summary.slices[1].variants] == [3, 1]
    assert "nothing is selected in ['kept']" in summary.slices[1].variants[1].cause
    check(model, requests[0], native=False)


def test_nonzero_gather_and_matmul_work_also_when_nothing_is_selected():
    model = parse(
        """g (float[N] score, float[N, 8] x) => (float[K, 4] y) <float cut = {0}, int64 row = {0}> {
            chosen = Greater(score, cut)
            places = NonZero(chosen)
            which = Gather(places, row)
            picked = Gather(x, which)
            y = MatMul(picked, w)
        }""",
        w=normal(8, 4),
    )
    scores = (floats(1, -1, 2), floats(-1, -1), floats(1, 1, 1, 1, -1), floats(-3), normal(50))
    summary = check(model, *({"score": s, "x": normal(len(s), 8)} for s in scores), native=False)
    assert [node.op_type for node in summary.host_nodes] == ["NonZero"]
    assert [variant.hits for variant in summary.slices[1].variants] == [3, 2]


@pytest.mark.parametrize("most", [1, 100])
def test_a_range_bounds_the_memory_after_a_selection_too(most):
    model = parse(
        """g (float[N] score) => (float[K, 4] y) {
            places = NonZero(score)   column = Transpose(places)   numbers = Cast<to = 1>(column)
            wide = MatMul(numbers, w1)   bent = Relu(wide)   y = MatMul(bent, w2)
        }""",
        w1=normal(1, 32),
        w2=normal(32, 4),
    )
    with compiled(model, CompileOptions(shape_ranges={"score": ((1, most),)})) as graph:
        summary = graph.program.summary()
        for score in (np.ones(most, np.float32), floats(0)):
            assert_close(graph.program.run({"score": score}), oracle(model)({"score": score}))
    assert summary.unbounded_reason is None
    assert most * 32 * 4 <= summary.refreshable_feature_bytes <= 2 * most * 32 * 4


def test_no_combination_of_empty_selections_waits_for_a_compile():
    """As PyTorch exports `y[mask] = f(x[mask])`, with a NonZero for each use of a mask."""
    model = """g (float[N] x) => (float[N] z) <float low = {-1}, float high = {1}> {
        above = Greater(x, high)   below = Less(x, low)
        a1 = NonZero(above)   a2 = NonZero(above)   b1 = NonZero(below)   b2 = NonZero(below)
        a3 = Transpose(a1)   a4 = Transpose(a2)   b3 = Transpose(b1)   b4 = Transpose(b2)
        large = GatherND(x, a3)   logs = Log(large)   y = ScatterND(x, a4, logs)
        small = GatherND(x, b3)   exps = Exp(small)   z = ScatterND(y, b4, exps)
    }"""
    inputs = (floats(2, -2, 0), floats(0, 3), floats(-3, -4), floats(0))
    summary = check_without_waiting(model, *({"x": x} for x in inputs))
    assert [variant.hits for variant in summary.slices[1].variants] == [1, 1, 1, 1]


def test_no_count_that_a_model_computes_for_top_k_waits_for_a_compile():
    model = """g (float[N] x) => (float[K] y, int64[K] i) <int64[1] most = {20}> {
        count = Shape(x)   k = Min(count, most)   y, i = TopK(x, k)
    }"""
    check_without_waiting(model, *({"x": normal(n)} for n in (30, 9, 3, 1)))


def resizing(scale):
    return parse(
        'g (float[1, 1, N] x) => (float[1, 1, M] y) { y = Resize<mode = "linear">(x, "", s) }',
        s=floats(1, 1, scale),
    )


@pytest.mark.parametrize("scale", [1 / 3, 0.7, 1.1, 1 / 300])
def test_a_scale_that_float32_rounds_needs_no_variant_for_each_size(scale):
    requests = ({"x": np.ones((1, 1, n), np.float32)} for n in (300, 599, 600, 601, 2730, 90_000))
    check_without_waiting(resizing(scale), *requests)


def test_a_size_whose_scaled_product_rounds_down_gets_its_own_variant():
    short, whole = (math.floor(np.float32(0.53) * np.float32(n)) for n in (100, 200))
    assert (short, whole) == (52, 105)
    check(resizing(0.53), *({"x": normal(1, 1, n)} for n in (99, 100, 101, 200)))


def test_a_reshape_to_a_computed_shape_ends_a_slice():
    model = """g (float[N] x, float[2] sides) => (float[A, B] y) {
        shape = Cast<to = 7>(sides)
        [fold] folded = Reshape(x, shape)
        y = Softmax(folded)
    }"""
    summary = check(model, *({"x": normal(12), "sides": floats(n, 12 / n)} for n in (2, 3, 12)))
    assert summary.slices[0].ended_by == "Reshape node 'fold' depends on a computed value"


def test_threads_get_right_answers_while_variants_come_and_go():
    expected = {count: oracle(two_layers())(rows(count)) for count in range(1, 7)}
    with compiled(two_layers(), CompileOptions(max_variants=1)) as graph:

        def keep_running(count):
            for _ in range(300):
                assert_close(graph.run(rows(count)), expected[count])

        with ThreadPoolExecutor(6) as pool:
            running = [pool.submit(keep_running, count) for count in expected]
            while not all(each.done() for each in running):
                graph.settle()
                graph.program.summary()
                graph.program.unload()
            for each in running:
                each.result()
