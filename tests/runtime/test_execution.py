import numpy as np
import pytest

from app.errors import InputError, RunError
from tests.oracle import (
    assert_close,
    assert_close_with_cancellation,
    check,
    compiled,
    normal,
    oracle,
    parse,
)
from tests.runtime.shorthands import check_without_waiting, floats

BRANCHES = """<
    then_branch = t () => (float[N] a) { [up] a = Exp(x) },
    else_branch = e () => (float[N] b) { [down] b = Neg(x) }
>"""

RECURRENCE = """g (int64 n, bool go, float[B, 8] h0) => (float[B, 8] h, float[T, B, 8] all) {
    turned = Transpose(w)
    bias = Cos(h0)
    [steps] h, all = Loop(n, go, h0) <
        body = b (int64 i, bool on, float[B, 8] old) => (bool on, float[B, 8] new, float[B, 8] o) {
            [mix] mixed = MatMul(old, turned)
            shifted = Add(mixed, bias)
            new = Tanh(shifted)
            count = Cast<to = 1>(i)
            o = Mul(new, count)
        }
    >
}"""


def scalar(value):
    return np.array(value)


def test_a_constant_if_is_pruned():
    model = f"g (float[N] x) => (float[N] y) <bool c = {{0}}> {{ y = If(c) {BRANCHES} }}"
    assert len(check(model, {"x": normal(3)}).slices) == 1
    with compiled(model) as graph:
        assert (graph.program.node("up").tasks, len(graph.program.node("down").tasks)) == ((), 1)


def test_an_if_on_an_input_gets_a_variant_for_each_branch():
    model = f"g (float[N] x, bool c) => (float[N] y) {{ y = If(c) {BRANCHES} }}"
    cases = ((3, True), (4, False), (5, True), (2, False))
    summary = check_without_waiting(model, *({"x": normal(n), "c": scalar(c)} for n, c in cases))
    assert [variant.hits for variant in summary.slices[0].variants] == [2, 2]
    assert summary.engines == {"cpu": 3, "host": 0}


@pytest.mark.parametrize("comparison", ["Equal", "Greater", "Less"])
def test_both_branches_of_an_if_on_a_size_are_compiled_ahead(comparison):
    model = f"""g (float[N] x) => (float[N] y) <int64 four = {{4}}> {{
        size = Size(x)   c = {comparison}(size, four)   y = If(c) {BRANCHES}
    }}"""
    check_without_waiting(model, *({"x": normal(n)} for n in (3, 4, 5)))


def test_the_variants_of_a_chain_of_ifs_grow_with_its_length_and_not_its_paths():
    steps = "".join(
        f"""s{n} = ReduceSum<keepdims = 0>(x{n})   c{n} = Greater(s{n}, zero)
        x{n + 1} = If(c{n}) <
            then_branch = t () => (float[N] a) {{ a = Sub(x{n}, one) }},
            else_branch = e () => (float[N] b) {{ b = Cos(x{n}) }}
        >"""
        for n in range(5)
    )
    model = f"g (float[N] x0) => (float[N] x5) <float zero = {{0}}, float one = {{1}}> {{{steps}}}"
    requests = ({"x0": normal(3, seed=n) * 3} for n in range(12))
    summary = check_without_waiting(model, *requests, magnitude=1)  # Cos(x) - 1 cancels
    assert summary.compilations == 1 + 2 * 5


def test_nested_ifs_on_computed_conditions_take_every_path():
    model = f"""g (float[N] x) => (float[N] z) <float zero = {{0}}, float ten = {{10}}> {{
        sum = ReduceSum<keepdims = 0>(x)
        positive = Greater(sum, zero)
        y = If(positive) <
            then_branch = outer () => (float[N] inner) {{
                top = ReduceMax<keepdims = 0>(x)
                small = Less(top, ten)
                inner = If(small) {BRANCHES}
            }},
            else_branch = other () => (float[N] twice) {{ twice = Add(x, x) }}
        >
        z = Add(y, sum)
    }}"""
    inputs = (floats(1, 2), floats(-1), floats(20, 1, 1), floats(3), floats(-5, 1), floats(11))
    check_without_waiting(model, *({"x": x} for x in inputs))
    check(model, {"x": inputs[0]})


def test_a_loop_body_is_compiled_ahead_with_the_weights_that_it_reads_from_outside():
    model = parse(RECURRENCE, w=normal(8, 8))
    with compiled(model) as graph:
        summary = graph.program.summary()
        assert [piece.body_of for piece in summary.slices] == [None, "Loop node 'steps'"]
        assert (summary.engines["host"], summary.const_bytes >= 8 * 8 * 4) == (0, True)
        (task,) = graph.program.node("mix").tasks
        assert graph.program.task(task).slice == 1
        for count, batch in ((1, 2), (4, 3), (70, 1)):
            inputs = {"n": scalar(count), "go": scalar(True), "h0": normal(batch, 8)}
            assert_close_with_cancellation(graph.program.run(inputs), oracle(model), inputs, 1e-3)


@pytest.mark.parametrize(("count", "go"), [(0, True), (-1, True), (3, False)])
def test_a_loop_that_never_runs_gives_its_initial_values(count, go):
    with compiled(parse(RECURRENCE, w=normal(8, 8))) as graph:
        outputs = graph.run({"n": scalar(count), "go": scalar(go), "h0": normal(2, 8)})
    assert_close(outputs["h"], normal(2, 8))
    assert (outputs["all"].dtype, outputs["all"].shape) == (np.float32, (0, 2, 8))


def test_a_while_loop_may_grow_what_it_carries_and_hold_an_if():
    model = """g (float[1] start) => (float[K] doubled) <
        bool go = {1}, float[1] one = {1}, float[1] two = {2}, float[1] three = {3}
    > {
        last, path = Loop("", go, start, start) <
            body = b (int64 i, bool on, float[1] n, float[L] seen)
                => (bool more, float[1] next, float[M] longer) {
                rest = Mod<fmod = 1>(n, two)
                odd = Equal(rest, one)
                next = If(odd) <
                    then_branch = t () => (float[1] up) { m = Mul(n, three) up = Add(m, one) },
                    else_branch = e () => (float[1] down) { down = Div(n, two) }
                >
                longer = Concat<axis = 0>(seen, next)
                more = Greater(next, one)
            }
        >
        doubled = Add(path, path)
    }"""
    summary = check(model, *({"start": floats(n)} for n in (6, 27, 2)))
    assert max(len(piece.variants) for piece in summary.slices) <= 2


def test_loops_nest_and_may_slice_by_their_count():
    model = """g (float[N] x, int64 n) => (float y) <
        float zero = {0}, int64[1] first = {0}, int64[1] one = {1}
    > {
        y = Loop(n, "", zero) <body = outer (int64 i, bool c0, float sum) => (bool c0, float all) {
            all = Loop(i, "", sum) <body = inner (int64 j, bool c, float s) => (bool c, float t) {
                end = Add(j, one)
                part = Slice(x, first, end)
                add = ReduceSum<keepdims = 0>(part)
                t = Add(s, add)
            }>
        }>
    }"""
    check(model, *({"x": normal(size), "n": scalar(n)} for size, n in ((6, 4), (3, 7), (2, 1))))


@pytest.mark.parametrize(
    "attributes",
    [
        "",
        ", scan_input_directions = [1, 0], scan_output_directions = [0, 1]",
        ", scan_input_axes = [1, -1], scan_output_axes = [-1, 1]",
    ],
)
def test_scan_follows_its_axes_and_directions(attributes):
    model = f"""g (float[N] s0, float[N, N] a, float[N, N] b)
        => (float[N] s, float[N, N] p, float[N, N] q) {{
        s, p, q = Scan(s0, a, b) <num_scan_inputs = 2 {attributes},
            body = step (float[N] old, float[N] u, float[N] v)
                => (float[N] new, float[N] same, float[N] w) {{
                uv = Mul(u, v)
                new = Add(old, uv)
                same = Identity(new)
                w = Identity(u)
            }}
        >
    }}"""
    check(
        model, *({"s0": normal(n), "a": normal(n, n), "b": normal(n, n, seed=1)} for n in (3, 1, 5))
    )


def test_scanned_inputs_of_different_lengths_are_refused():
    model = """g (float[N] a, float[M] b) => (float[N] y) {
        [pairs] y = Scan(a, b) <num_scan_inputs = 2,
            body = step (float u, float v) => (float w) { w = Add(u, v) }>
    }"""
    with compiled(model) as graph, pytest.raises(InputError, match=r"'pairs'.*\[2, 3\]"):
        graph.run({"a": normal(2), "b": normal(3)})


APPENDING = """g (float[N] x, int64 n) => (float[K] y) {
    first = SequenceConstruct(x)
    all, last = Loop(n, "", first, x) <
        body = b (int64 i, bool on, seq(float[M]) s, float[M] old)
            => (bool on, seq(float[M]) t, float[L] new) {
            new = Concat<axis = 0>(old, x)
            t = SequenceInsert(s, new)
        }
    >
    y = ConcatFromSequence<axis = 0>(all)
}"""


def test_a_loop_that_only_appends_to_a_sequence_is_native():
    requests = ({"x": normal(2), "n": scalar(n)} for n in (0, 1, 4))
    summary = check(APPENDING, *requests, native=False)
    assert "Loop" not in [node.op_type for node in summary.host_nodes]


def host_operators(summary):
    return {node.op_type for node in summary.host_nodes}


def test_a_loop_that_reads_its_sequence_is_native_around_the_sequence_operators():
    reading = "part = SequenceAt(s, i)   new = Add(part, old)"
    model = APPENDING.replace("new = Concat<axis = 0>(old, x)", reading)
    summary = check_without_waiting(model, *({"x": normal(2), "n": scalar(n)} for n in (3, 0)))
    assert all("Sequence" in operator for operator in host_operators(summary))


def test_a_sequence_that_outgrows_the_limit_stops_its_loop():
    model = APPENDING.replace("new = Concat<axis = 0>(old, x)", "new = SequenceAt(s, i)")
    with compiled(model) as graph:
        graph.device.max_run_bytes = 1 << 20
        with pytest.raises(InputError, match="over the limit"):
            graph.run({"x": normal(1000), "n": scalar(2**62)})


def test_a_loop_may_carry_strings_beside_native_work():
    model = """g (string[1] word, float[N] x, int64 n)
        => (string[1] text, float[N] y, string[] all) {
        text, y, all = Loop(n, "", word, x) <
            body = b (int64 i, bool on, string[1] s, float[N] old)
                => (bool on, string[1] t, float[N] new, string[1] each) {
                t = StringConcat(s, word)   new = Sin(old)   each = Identity(s)
            }
        >
    }"""
    word = np.array(["ab"], object)
    requests = ({"word": word, "x": normal(4), "n": scalar(n)} for n in (3, 1))
    assert host_operators(check_without_waiting(model, *requests)) == {"StringConcat"}


SUMMING = """g (float[N, N] x, int64[1] axes, int64 n) => (float[N, N] y, float[] sums) <
    int64[1] one = {1}
> {
    none = SequenceEmpty()
    y, parts = Loop(n, "", x, none) <
        body = b (int64 i, bool on, float[N, N] old, seq(float[]) s)
            => (bool on, float[N, N] new, seq(float[]) t) {
            turn = Sub(i, one)
            sum = ReduceSum<keepdims = 0>(old, AXES)
            new = Sub(old, sum)
            t = SequenceInsert(s, sum)
        }
    >
    sums = ConcatFromSequence<axis = 0>(parts)
}"""


@pytest.mark.parametrize(("axes", "on_host"), [("axes", set()), ("turn", {"ReduceSum"})])
def test_a_body_is_specialised_to_a_value_only_if_no_iteration_changes_it(axes, on_host):
    requests = ({"x": normal(3, 3), "axes": np.array([a]), "n": scalar(3)} for a in (0, 1))
    summary = check(SUMMING.replace("AXES", axes), *requests, native=False)
    assert host_operators(summary) == {"SequenceEmpty", "ConcatFromSequence", *on_host}


BATCHED_SCAN = """g (int64[B] lengths, float[B, 2] s0, float[B, T, 2] a, float[B, T, 2] b)
    => (float[B, 2] s, float[B, T, 2] all) {
    [rows] s, all = Scan(LENGTHS, s0, a, b) <num_scan_inputs = 2, directions = [0, 1],
        body = step (float[2] old, float[2] u, float[2] v) => (float[2] new, float[2] o) {
            uv = Mul(u, v)   new = Add(old, uv)   o = Sub(new, v)
        }
    >
}"""


def scan_request(*lengths):
    a, b = (normal(len(lengths), 4, 2, seed=seed) for seed in (0, 1))
    return {"lengths": np.array(lengths), "s0": normal(len(lengths), 2), "a": a, "b": b}


@pytest.mark.parametrize("lengths", ["lengths", '""'])
def test_the_scan_of_opset_8_repeats_its_body_for_each_row(lengths):
    model = parse(BATCHED_SCAN.replace("LENGTHS", lengths), opset=8)
    assert not check_without_waiting(model, scan_request(4, 2, 1), scan_request(3)).host_nodes


def test_the_scan_of_opset_8_refuses_a_length_beyond_its_inputs():
    model = parse(BATCHED_SCAN.replace("LENGTHS", "lengths"), opset=8)
    with compiled(model) as graph, pytest.raises(InputError, match=r"'rows'.*up to 4 steps"):
        graph.run(scan_request(5))


def test_an_error_inside_a_loop_names_its_node():
    model = """g (float[N] x, int64 n) => (float[K] y) {
        y = Loop(n, "") <body = b (int64 i, bool on) => (bool on, float o) {
            [pick] o = Gather(x, i)
        }>
    }"""
    with compiled(model) as graph:
        assert_close(graph.run({"x": normal(3), "n": scalar(3)})["y"], normal(3))
        with pytest.raises(RunError, match="Gather node 'pick': the index 3 is outside"):
            graph.run({"x": normal(3), "n": scalar(4)})


def test_a_loop_whose_results_outgrow_the_limit_is_stopped():
    with compiled(parse(RECURRENCE, w=normal(8, 8))) as graph:
        graph.device.max_run_bytes = 1 << 20
        with pytest.raises(InputError, match="over the limit"):
            graph.run({"n": scalar(2**62), "go": scalar(True), "h0": normal(100, 8)})
