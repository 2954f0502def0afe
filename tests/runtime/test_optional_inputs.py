"""Inputs that have an initializer. Expected values come from ONNX Runtime or from NumPy."""

import itertools
import shutil

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from app.compiler.options import CompileOptions
from app.compiler.source import read_signature
from app.errors import InputError
from app.runtime.optional_inputs import MAX_INPUT_SETS
from tests.oracle import assert_close, compiled, normal, parse

SCALE = "g (float[N, 2] x, float[2] k = {10, 20}) => (float[N, 2] y) { y = Mul(x, k) }"
X = np.array([[1, 2]], np.float32)


def check_requests(model, *requests):
    """Returns the summary."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    with compiled(model) as graph:
        for inputs in requests:
            expected = dict(zip(names, session.run(None, inputs), strict=True))
            assert_close(graph.run(inputs), expected)
        graph.settle()
        assert_close(graph.run(inputs), expected)
        return graph.program.summary()


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("(float[N, 6] x, int64[2] k = {-1, 3}) => (float[A, B] y) { y = Reshape(x, k) }", [6, -1]),
        ("(float[N, 6] x, int64[1] k = {0}) => (float[A, B] y) { y = ReduceSum(x, k) }", [1]),
        ("(float[N, 6] x, int64 k = {0}) => (float[N, 6] y) { y = CumSum(x, k) }", 1),
        ("(float[N, 6] x, int64[1] k = {1}) => (float[N, K] y) { y, i = TopK(x, k) }", [3]),
        ("(float[N, 6] x, int64[1] k = {1}) => (float[N, 6] x, int64[1] k) {}", [3]),
        (
            """(float[N, 6] x, bool k = {1}) => (float[N, 6] y) { y = If(k) <
            then_branch = t () => (float[N, 6] a) { a = Neg(x) },
            else_branch = e () => (float[N, 6] b) { b = Abs(x) }> }""",
            False,
        ),
        (
            """(float[N, 6] x, int64 k = {2}) => (float[N, 6] y) { y = Loop(k, , x) <
            body = b (int64 i, bool c, float[N, 6] v) => (bool d, float[N, 6] w) {
                d = Identity(c)  f = Cast<to=1>(k)  w = Mul(v, f) }> }""",
            3,
        ),
        (
            """(float[N, 6] x, int64 k = {2}) => (int64[2, M] y) {
            r = Relu(x)  found = NonZero(r)  twice = Add(k, k)  y = Mul(found, twice) }""",
            5,
        ),
        (
            """(float[N, 6] x, int64 k = {2}) => (float[N, 1] y) {
            parts = SplitToSequence<axis=1>(x)  y = SequenceAt(parts, k) }""",
            4,
        ),
        (
            """(float[N, 6] x, int64 k = {1}) => (float[] y) { i = Constant<value_int=1>()
            parts = SplitToSequence<axis=1, keepdims=0>(x, k)  y = SequenceAt(parts, i) }""",
            1,
        ),
        (
            """(float[N, 6] x, string[1] k = {"a"}) => (string[1] y) { y = StringConcat(k, k) }""",
            np.array(["é"], object),
        ),
    ],
    ids=["shape", "axes", "axis", "k", "output", "if", "loop", "slice", "index", "split", "string"],
)
def test_sent_value_replaces_default_for_that_request_only(text, value):
    omitted = {"x": normal(2, 6)}
    sent = omitted | {"k": np.array(value)}
    check_requests(parse("g " + text), omitted, sent, omitted, sent)


def test_each_subset_of_folded_weights_can_be_sent():
    weights = {"w": normal(4, 3, 3, 3), "scale": normal(4), "mean": normal(4, seed=1)}
    model = parse(
        """g (float[N, 3, 6, 6] x, float[4, 3, 3, 3] w, float[4] scale, float[4] mean)
        => (float[N, 4, 4, 4] y) {
        c = Conv(x, w)  y = BatchNormalization(c, scale, b, mean, v) }""",
        b=normal(4, seed=2),
        v=np.ones(4, np.float32),
        **weights,
    )
    subsets = (names for count in range(4) for names in itertools.combinations(weights, count))
    requests = [
        {"x": normal(2, 3, 6, 6)} | {name: normal(*weights[name].shape, seed=9) for name in names}
        for names in subsets
    ]
    assert not check_requests(model, *requests).host_nodes


def test_sent_value_may_have_any_declared_shape():
    text = "g (float[N, 2] x, float[R, 2] k) => (float[M, 2] y) { y = Concat<axis=0>(x, k) }"
    requests = ({"x": X, "k": normal(rows, 2)} for rows in (3, 0, 1))
    check_requests(parse(text, k=normal(2, 2)), {"x": X}, *requests)


def build_sum(count):
    """y = x + k0 + k1 + ..., where the default of k{i} is i."""
    inputs = "".join(f", float[2] k{i} = {{{i}, {i}}}" for i in range(count))
    terms = "".join(f", k{i}" for i in range(count))
    return parse(f"g (float[N, 2] x{inputs}) => (float[N, 2] y) {{ y = Sum(x{terms}) }}")


def test_number_of_compiles_is_bounded_for_any_number_of_subsets():
    generator, count = np.random.default_rng(0), 40
    with compiled(build_sum(count)) as graph:
        for _ in range(60):
            indices = generator.choice(count, generator.integers(1, 4), replace=False)
            sent = {f"k{i}": np.full(2, 100, np.float32) for i in indices}
            expected = X + sum(range(count)) - int(indices.sum()) + 100 * len(indices)
            np.testing.assert_array_equal(graph.run({"x": X} | sent)["y"], expected)
        assert graph.program.summary().compilations <= 2 + MAX_INPUT_SETS


def test_strict_precision_uses_one_variant_and_restores_evicted_defaults():
    model = parse(
        """g (float[N, 2] x, float[2] a = {1, 2}, float[2] b = {3, 4}, string[1] s = {"é"},
        float[0] e = {}) => (float[N, 2] y, string[1] t, float[0] e) {
        y = Sum(x, a, b)  t = StringConcat(s, s) }"""
    )
    with compiled(model, CompileOptions("strict")) as graph:
        for name, expected in (("a", [[4, 6]]), ("b", [[2, 4]])):
            outputs = graph.run({"x": X, name: np.zeros(2, np.float32)})
            assert (outputs["y"].tolist(), outputs["t"].tolist()) == (expected, ["éé"])
            graph.program.unload()
            shutil.rmtree(graph.device.cache.path("defaults"))
        assert graph.program.summary().compilations == 2


def test_omitted_default_compiles_to_the_same_kernels_as_a_constant():
    body = "=> (float[N, 8] y) { t = Transpose(w)  y = MatMul(x, t) }"
    dumps = []
    for inputs in ("float[N, 8] x", "float[N, 8] x, float[8, 8] w"):
        with compiled(parse(f"g ({inputs}) {body}", w=normal(8, 8))) as graph:
            dumps.append([step.entry.record.code for step in graph.legs()])
            assert graph.program.batchable
    assert dumps[0] == dumps[1]


def test_stacked_requests_that_send_optional_inputs_are_refused():
    with compiled(SCALE) as graph, pytest.raises(InputError, match="optional inputs"):
        graph.program.run({"x": np.tile(X, (2, 1)), "k": X[0]}, batched=True)


@pytest.mark.parametrize(
    ("inputs", "code"),
    [
        ({"x": X, "k": np.ones(3, np.float32)}, "invalid_shape"),
        ({"x": X, "k": np.ones(2)}, "invalid_datatype"),
        ({"k": X[0]}, "missing_input"),
        ({"x": X, "k": X[0], "j": X}, "unknown_input"),
    ],
)
def test_invalid_request_is_refused(inputs, code):
    with compiled(SCALE) as graph, pytest.raises(InputError) as refusal:
        graph.run(inputs)
    assert refusal.value.code == code


def test_sparse_initializer_is_a_default():
    model = parse("g (float[N, 2] x, float[2] k) => (float[N, 2] y) { y = Mul(x, k) }")
    values = numpy_helper.from_array(np.array([7], np.float32), "k")
    indices = numpy_helper.from_array(np.array([1]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2]))
    with compiled(model) as graph:
        assert graph.run({"x": X})["y"].tolist() == [[0, 14]]
        assert graph.run({"x": X, "k": X[0]})["y"].tolist() == [[1, 4]]


def test_initializer_is_constant_before_ir_version_4():
    model = parse(SCALE)
    model.ir_version = 3
    assert read_signature(model).optional_inputs == ()


@pytest.mark.parametrize("declared", [(0, None), (TensorProto.FLOAT, [3]), (TensorProto.INT8, [2])])
def test_initializer_type_replaces_a_declaration_that_it_does_not_fit(declared):
    model = parse(SCALE)
    model.graph.input[1].CopyFrom(helper.make_tensor_value_info("k", *declared))
    (spec,) = read_signature(model).optional_inputs
    assert (spec.dtype, spec.shape) == ("float32", (2,))
