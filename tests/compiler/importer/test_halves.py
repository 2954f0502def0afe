"""A 16-bit model gives its float32 twin's answer, rounded once, however it is divided."""

import ml_dtypes
import numpy as np
import pytest

from tests.engines.cuda.running import gpu_or_interpreter, on_gpu
from tests.oracle import assert_close, compiled, normal, oracle, parse, run

DTYPES = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])

# With these values `square` overflows float16, and `square + x` drops bits of x in both types.
X = np.float32([[400, -512, 3, 1.5], [768, 0.25, -300, 288]])
GROW = "square = Mul(x, x)  large = Add(square, x)"
SHRINK = "y = Sub(moved, square)"
LOOP = """(int64 i, bool on, T[2, 4] old) => (bool on, T[2, 4] new, T[2, 4] part)"""

BODIES = {
    "element-wise": "moved = Abs(large)",
    "views": """t = Transpose(large)  f = Flatten<axis = 0>(t)  shape = Shape(t)
        r = Reshape(f, shape)  moved = Transpose(r)""",
    "concat with an input": """both = Concat<axis = 0>(x, large)
        first, moved = Split<num_outputs = 2>(both)""",
    "gather": "moved = Gather(large, rows)",
    "where": "positive = Less(x, square)  moved = Where(positive, large, x)",
    "pad": "padded = Pad(large, pads)  inverse = Neg(pads)  moved = Pad(padded, inverse)",
    "matmul": "eye = EyeLike(four_by_four)  moved = MatMul(large, eye)",
    "function body": "moved = Shrink<lambd = 0.0>(large)",
    "computed shape": """zero = Sub(x, x)  sum = ReduceSum<keepdims = 0>(zero)
        offset = Cast<to = 7>(sum)  shape = Shape(x)  sizes = Add(shape, offset)
        moved = Reshape(large, sizes)""",
    "if": """sum = ReduceSum<keepdims = 0>(x)  peak = ReduceMax<keepdims = 0>(x)
        c = Less(peak, sum)
        moved = If(c) <then_branch = t () => (T[2, 4] a) { a = Abs(large) },
                       else_branch = e () => (T[2, 4] b) { b = Identity(large) }>""",
    "host node": "moved = Compress<axis = 0>(large, all_rows)",
    "host nodes in a row": """some = Compress<axis = 0>(large, all_rows)
        moved = Compress<axis = 0>(some, all_rows)""",
    "host node after another's indices": """names = Cast<to = 8>(rows)
        numbers = Cast<to = 7>(names)  same = Equal(numbers, rows)
        moved = Compress<axis = 0>(large, same)""",
    "carried by a loop": f"""moved, parts = Loop(one, "", square) <body = b {LOOP} {{
        new = Add(old, x)  part = Neg(old) }}>""",
    "captured and stacked by a loop": f"""last, parts = Loop(one, "", x) <body = b {LOOP} {{
        new = Neg(old)  part = Identity(large) }}>
        moved = Squeeze(parts)""",
    "host node in a loop": f"""moved, parts = Loop(one, "", large) <body = b {LOOP} {{
        new = Compress<axis = 0>(old, all_rows)  part = Neg(new) }}>""",
    "nested loops": f"""moved, parts = Loop(one, "", square) <body = b {LOOP} {{
        new, inner_parts = Loop(one, "", old) <
            body = c (int64 j, bool go, T[2, 4] a) => (bool go, T[2, 4] b, T[2, 4] p) {{
                b = Add(a, x)  p = Neg(a) }}>
        part = Neg(new) }}>""",
    "captured by a nested loop's branch": f"""moved, parts = Loop(one, "", x) <body = b {LOOP} {{
        new, inner_parts = Loop(one, "", old) <
            body = c (int64 j, bool go, T[2, 4] a) => (bool go, T[2, 4] b, T[2, 4] p) {{
                b = If(go) <then_branch = t () => (T[2, 4] u) {{ u = Abs(large) }},
                            else_branch = e () => (T[2, 4] v) {{ v = Neg(large) }}>
                p = Neg(a) }}>
        part = Neg(new) }}>""",
    "scanned": """moved = Scan<num_scan_inputs = 1, body = b (T[4] row) => (T[4] part) {
        part = Abs(row) }>(large)""",
}
WEIGHTS = {
    "rows": np.int64([0, 1]),
    "all_rows": np.array([True, True]),
    "pads": np.int64([1, 0, 0, 2]),
    "one": np.int64(1),
}


def parse_typed(text, dtype, **weights):
    """`T` in `text` stands for `dtype`, to which float weights are converted."""
    onnx_type = {"float32": "float"}.get(dtype, dtype)
    typed = {name: w.astype(dtype) if w.dtype.kind == "f" else w for name, w in weights.items()}
    return parse(text.replace("T[", f"{onnx_type}["), 22, **typed)


def compare_with_twin(text, dtype, inputs, **weights):
    """The result is ONNX Runtime's for the same model in float32, to one 16-bit step."""
    halves = {name: x.astype(dtype) for name, x in inputs.items()}
    twin = oracle(parse_typed(text, "float32", **weights))
    results = twin({name: x.astype(np.float32) for name, x in halves.items()})
    expected = {name: y.astype(dtype) for name, y in results.items()}
    with compiled(parse_typed(text, dtype, **weights)) as graph:
        assert_close(graph.run(halves), expected, float(ml_dtypes.finfo(dtype).eps))
        graph.settle()
        assert_close(graph.run(halves), expected, float(ml_dtypes.finfo(dtype).eps))


@pytest.mark.parametrize("folded", [False, True])
def test_spelled_out_layer_normalization_does_not_overflow(folded):
    x = np.float16([[400, -400, 0, 0]])
    model = parse(
        f"""g ({"" if folded else "float16[1, 4] x"}) => (float16[1, 4] y) {{
            mean = ReduceMean<axes = [1]>(x)  centered = Sub(x, mean)  squares = Pow(centered, two)
            variance = ReduceMean<axes = [1]>(squares)  padded = Add(variance, epsilon)
            deviation = Sqrt(padded)  y = Div(centered, deviation)
        }}""",
        17,
        two=np.float16(2),
        epsilon=np.float16(1e-5),
        **({"x": x} if folded else {}),
    )
    assert_close(run(model, {} if folded else {"x": x})["y"], np.float16([[1.414, -1.414, 0, 0]]))


@DTYPES
@pytest.mark.parametrize("name", BODIES)
def test_intermediate_values_keep_range_and_digits(name, dtype):
    text = f"g (T[N, 4] x) => (T[N, 4] y) {{ {GROW}  {BODIES[name]}  {SHRINK} }}"
    compare_with_twin(text, dtype, {"x": X}, four_by_four=np.zeros((4, 4)), **WEIGHTS)


@DTYPES
@pytest.mark.parametrize("name", ["views", "host node", "carried by a loop"])
def test_folded_values_keep_range_and_digits(name, dtype):
    text = f"g () => (T[2, 4] y) {{ {GROW}  {BODIES[name]}  {SHRINK} }}"
    compare_with_twin(text, dtype, {}, x=X.astype(dtype).astype(np.float32), **WEIGHTS)


@DTYPES
@pytest.mark.parametrize("name", ["host node", "carried by a loop", "computed shape", "scanned"])
def test_an_output_is_rounded_but_its_readers_are_not(name, dtype):
    outputs = "T[N, 4] y, T[N, 4] moved, T[N, 4] large, T[N, 4] square"
    text = f"g (T[N, 4] x) => ({outputs}) {{ {GROW}  {BODIES[name]}  {SHRINK} }}"
    compare_with_twin(text, dtype, {"x": X / 4}, **WEIGHTS)


def test_small_values_do_not_underflow():
    text = "g (T[N] x) => (T[N] y) { square = Mul(x, x)  y = Sqrt(square) }"
    compare_with_twin(text, "float16", {"x": np.float32([1e-4, -3e-3, 2e-7])})


@DTYPES
@pytest.mark.parametrize(("count", "expected_sum"), [(0, 2048), (512, 2560)])
def test_a_loop_accumulates_steps_below_the_spacing_of_its_type(count, expected_sum, dtype):
    text = """g (T[1] start, T[1] step, int64 n) => (T[1] sum, T[K, 1] sums) {
        sum, sums = Loop(n, "", start) <
            body = b (int64 i, bool on, T[1] old) => (bool on, T[1] new, T[1] part) {
                new = Add(old, step)  part = Identity(new) }>
    }"""
    inputs = {"start": np.array([2048], dtype), "step": np.array([1], dtype), "n": np.array(count)}
    sums = np.arange(2049, 2049 + count, dtype=np.float32)[:, None].astype(dtype)
    expected = {"sum": np.array([expected_sum], dtype), "sums": sums}
    assert_close(run(parse_typed(text, dtype), inputs), expected, 0)


def test_a_host_node_may_compute_a_value_that_overflows():
    text = "g (T[2, 2] x) => (T[] y) { determinant = Det(x)  y = Log(determinant) }"
    compare_with_twin(text, "float16", {"x": np.float32([[400, 1], [2, 500]])})


def test_a_computed_half_may_set_a_size():
    text = """g (T[] half_depth, int64[2] ids) => (T[2, K] y) {
        depth = Add(half_depth, half_depth)  y = OneHot(ids, depth, values)
    }"""
    model = parse_typed(text, "float16", values=np.float32([0, 1]))
    y = run(model, {"half_depth": np.array(1.5, np.float16), "ids": np.int64([2, 0])})["y"]
    assert_close(y, np.float16([[0, 0, 1], [1, 0, 0]]), 0)


@pytest.mark.parametrize("name", ["matmul", "computed shape", "carried by a loop"])
def test_a_gpu_keeps_range_and_digits(name):
    text = f"g (T[N, 4] x) => (T[N, 4] y) {{ {GROW}  {BODIES[name]}  {SHRINK} }}"
    model = parse_typed(text, "float16", four_by_four=np.zeros((4, 4)), **WEIGHTS)
    with gpu_or_interpreter(), on_gpu(model) as graph:
        assert_close(graph.run({"x": X.astype(np.float16)})["y"], X.astype(np.float16), 0)


def test_a_server_keeps_range_and_digits_across_slices(graph):
    text = f"g (T[N, 4] x) => (T[N, 4] y) {{ {GROW}  {BODIES['host node']}  {SHRINK} }}"
    graph.add(parse_typed(text, "float16", **WEIGHTS).SerializeToString())
    assert graph.run(x=X.tolist())["y"] == X.tolist()


def test_a_sequence_takes_the_declared_type():
    text = """g (T[N] x, int64 i) => (T[N] y) {
        double = Add(x, x)  s = SequenceConstruct(double, x)  t = SequenceInsert(s, double)
        part = SequenceAt(t, i)  y = Sub(part, x)
    }"""
    x = np.float16([1, -2.5])
    assert_close(run(parse_typed(text, "float16"), {"x": x, "i": np.array(2)})["y"], x, 0)


@pytest.mark.parametrize(
    "rounding",
    [
        "rounded = Cast<to = 10>(square)",
        "rounded = CastLike(square, x)",
        "wide = Cast<to = 1>(square)  rounded = Cast<to = 10>(wide)",
        "c = Cast<to = 10>(square)  u = Unsqueeze(c, axes)  rounded = Squeeze(u, axes)",
    ],
)
@pytest.mark.parametrize("folded", [False, True])
def test_an_explicit_cast_rounds(rounding, folded):
    x = np.float16([400, 1.001, 1e-5])
    model = parse(
        f"""g ({"" if folded else "float16[3] x"}) => (float[3] y, float[3] unrounded) {{
            square = Mul(x, x)  {rounding}
            y = Cast<to = 1>(rounded)  unrounded = Cast<to = 1>(square)
        }}""",
        axes=np.int64([0]),
        **({"x": x} if folded else {}),
    )
    squares = x.astype(np.float32) ** 2
    expected = {"y": np.float32([np.inf, np.float16(squares[1]), 0]), "unrounded": squares}
    assert_close(run(model, {} if folded else {"x": x}), expected, 0)


@pytest.mark.parametrize(
    "lookup",
    [
        "rows = Gather(table, ids)",
        "turned = Transpose(table)  columns = Gather<axis = 1>(turned, ids)"
        "  rows = Transpose(columns)",
        "weights = DequantizeLinear(bytes, step)  rows = Gather(weights, ids)",
    ],
)
def test_an_embedding_table_stays_in_16_bits(lookup):
    table_bytes = (normal(2000, 64) * 20).astype(np.int8)
    table = table_bytes.astype(np.float16) / 4
    model = parse(
        f"g (int64[N] ids) => (float16[N, 64] y) {{ {lookup}  y = Add(rows, rows) }}",
        table=table,
        bytes=table_bytes,
        step=np.float16(0.25),
    )
    with compiled(model) as graph:
        assert_close(graph.run({"ids": np.int64([5, 1999])})["y"], table[[5, 1999]] * 2, 0)
        assert graph.program.summary().const_bytes < 1.1 * table.nbytes


@pytest.mark.parametrize("declaration", ["", "<float16[2, 2] large>"])
def test_an_extension_on_the_host_gives_float32_to_the_next_node(declaration):
    model = parse(
        f"""<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
        g (float16[2, 2] x) => (float16[2, 2] y) {declaration} {{
            large = com.microsoft.FusedGemm<activation = "Relu">(x, x)  y = Sqrt(large) }}"""
    )
    x = np.float16([[400, 0], [0, 512]])
    assert_close(run(model, {"x": x})["y"], x)


def test_a_host_node_after_a_16_bit_extension_gives_float32_to_the_next_node():
    model = parse(
        """<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
        g (float16[2, 2] x) => (float16[1] y) <int32 axis = {0}> {
            batch = com.microsoft.ExpandDims(x, axis)  large = Det(batch)  y = Sqrt(large) }"""
    )
    assert run(model, {"x": np.float16([[512, 0], [0, 512]])})["y"] == 512


def test_a_4_bit_matmul_may_exceed_the_range_of_float16():
    model = parse(
        """<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
        g (float16[1, 32] x) => (float16[1, 1] y) {
            large = com.microsoft.MatMulNBits<K=32, N=1, bits=4, block_size=32>(x, packed, scales)
            y = Sqrt(large) }""",
        packed=np.full((1, 1, 16), 0xCC, np.uint8),  # 12, with the default zero point of 8
        scales=np.float16([2]),
    )
    assert run(model, {"x": np.full((1, 32), 1024, np.float16)})["y"] == 512
