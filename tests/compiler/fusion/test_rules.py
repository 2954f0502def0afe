import numpy as np

from app.runtime.reports import DebugFlag
from tests.oracle import assert_close_with_cancellation, compiled, normal, oracle, parse


def kernels(graph, inputs, **weights):
    """The kernel tasks of a graph that has given the right answer."""
    model = parse(graph, **weights)
    with compiled(model) as local:
        assert_close_with_cancellation(local.run(inputs), oracle(model), inputs)
        tasks = local.program.debug({DebugFlag.TASKS}).tasks
    return [task for task in tasks if task.kernel is not None]


def test_reductions_and_element_wise_steps_over_one_row_are_one_kernel():
    graph = """g (float[n, 50] x) => (y) {
        peak = ReduceMax(x, axes)
        shifted = Sub(x, peak)
        size = Abs(shifted)
        total = ReduceSum(size, axes)
        share = Div(shifted, total)
        y = Tanh(share)
    }"""
    assert len(kernels(graph, {"x": normal(9, 50)}, axes=np.array([1]))) == 1


def test_bias_activation_and_residual_join_a_product_across_a_reshape():
    graph = """g (float[a, b, 20] x) => (y) {
        flat = Flatten<axis = 2>(x)
        product = Gemm(flat, w, bias)
        shape = Shape(x)
        back = Reshape(product, shape)
        active = Gelu(back)
        y = Add(active, x)
    }"""
    (task,) = kernels(graph, {"x": normal(3, 5, 20)}, w=normal(20, 20), bias=normal(20))
    assert "matmul" in task.label


def test_convolutions_keep_one_layout_and_write_straight_into_a_concatenation():
    graph = """g (float[1, 3, 9, 9] x) => (y) {
        left = Conv(x, first)
        other = Conv(x, second)
        right = Relu(other)
        both = Concat<axis = 1>(left, right)
        mixed = Conv(both, last)
        y = GlobalAveragePool(mixed)
    }"""
    weights = {
        "first": normal(8, 3, 1, 1),
        "second": normal(9, 3, 1, 1),
        "last": normal(8, 17, 1, 1),
    }
    assert len(kernels(graph, {"x": normal(1, 3, 9, 9)}, **weights)) == 4


def test_a_value_that_would_be_recomputed_is_stored_and_says_why():
    graph = """g (float[n, 1] rows, float[40] columns) => (y) {
        costly = Exp(columns)
        y = Mul(rows, costly)
    }"""
    first, _ = kernels(graph, {"rows": normal(7, 1), "columns": normal(40)})
    assert "broadcasts it" in first.not_fused


def test_a_large_value_that_no_request_changes_is_computed_at_load():
    graph = """g (float[n, 400] x) => (y) {
        table = Mul(rows, columns)
        wave = Sin(table)
        y = MatMul(x, wave)
    }"""
    tasks = kernels(graph, {"x": normal(2, 400)}, rows=normal(400, 1), columns=normal(400))
    assert [(task.frame, task.writes[0].memory) for task in tasks] == [
        ("init", "fixed"),
        ("main", "output"),
    ]


def test_a_very_long_chain_is_cut_into_kernels_that_reuse_one_buffer():
    steps = "\n".join(f"x{n + 1} = {'Abs' if n % 2 else 'Neg'}(x{n})" for n in range(500))
    tasks = kernels(f"g (float[n] x0) => (x500) {{ {steps} }}", {"x0": normal(100)})
    assert 2 < len(tasks) < 10
    assert {task.writes[0].offset for task in tasks} == {0}


def test_kernels_that_differ_only_in_where_they_start_share_their_code():
    steps = "\n".join(f"p{n} = MatMul(s{n}, w)" for n in range(6))
    graph = f"""g (float[n, 48] x) => (y) {{
        s0, s1, s2, s3, s4, s5 = Split<axis = 1, num_outputs = 6>(x)
        {steps}
        y = Concat<axis = 1>(p0, p1, p2, p3, p4, p5)
    }}"""
    tasks = kernels(graph, {"x": normal(3, 48)}, w=normal(8, 20))
    assert (len(tasks), len({task.kernel for task in tasks})) == (6, 2)
