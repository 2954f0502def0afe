"""Which library runs a host node."""

import ml_dtypes
import numpy as np
import pytest

from app.engines.host.segments import build_segment
from app.engines.host.sessions import HostSession
from app.errors import ModelError, RunError
from tests.oracle import assert_close, compiled, normal, parse


def results(model, **values):
    HostSession(build_segment(model), threads=1).run(values)
    return values


def test_onnx_runtime_takes_a_whole_partition_even_of_the_newest_opset():
    model = parse("g (float[2, 2] x) => (float y) { a = Relu(x)  y = Det(a) }", opset=29)
    assert build_segment(model).library == "onnxruntime"
    assert results(model, x=np.float32([[2, -1], [5, 3]]))["y"] == 6


def test_the_interpreter_takes_a_partition_that_onnx_runtime_cannot_run():
    model = parse("g (float[2] x) => (float8e5m2[2] y) { a = Relu(x)  y = Cast<to=19>(a) }")
    assert build_segment(model).library == "interpreter"
    y = results(model, x=np.float32([-1, 1.5]))["y"]
    assert (y.dtype, y.tolist()) == (ml_dtypes.float8_e5m2, [0, 1.5])


def test_a_fourier_transform_is_as_exact_as_numpys():
    model, x = parse("g (float[1, 400, 1] x) => (float[1, 400, 2] y) { y = DFT(x) }"), normal(400)
    y = results(model, x=x.reshape(1, 400, 1))["y"]
    assert_close(y.ravel(), np.fft.fft(x.astype("d")).view("d").astype("f"), 1e-6)


@pytest.mark.parametrize(
    ("prefix", "code"), [("", "invalid_model"), ("com.example.", "unsupported_operator")]
)
@pytest.mark.parametrize("operand", ["x", "untyped"])
def test_an_unknown_operator_is_invalid_only_in_an_onnx_domain(prefix, code, operand):
    text = f"""<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1, "com.example" : 1]>
        g (float[2] x) => (float[2] y) {{
            untyped = com.microsoft.Gelu(x)  y = {prefix}Frobnicate({operand})
        }}"""
    with pytest.raises(ModelError, match="Frobnicate") as raised:
        build_segment(parse(text))
    assert raised.value.code == code


def test_a_failing_node_fails_the_run_with_its_reason():
    with pytest.raises(RunError, match="Square"):
        results(parse("g (float[N, M] x) => (float y) { y = Det(x) }"), x=normal(2, 3))


def test_an_output_may_be_a_constant_of_a_type_that_onnx_runtime_cannot_return():
    model = parse("g () => (float8e5m2[1] y) {}", y=np.array([1.5], ml_dtypes.float8_e5m2))
    assert results(model)["y"].tolist() == [1.5]


@pytest.mark.parametrize(
    ("axis", "library", "expected"),
    [(0, "interpreter", [["c", "d"]]), (1, "onnxruntime", [["b"], ["d"]])],
)
def test_onnx_runtime_gathers_strings_only_along_the_last_axis(axis, library, expected):
    graph = f"g (string[N, 2] x) => (string[?, ?] y) {{ y = Gather<axis={axis}>(x, indices) }}"
    with compiled(parse(graph, indices=np.int64([1]))) as compiled_graph:
        outputs = compiled_graph.run({"x": np.array([["a", "b"], ["c", "d"]], object)})
        (leg,) = compiled_graph.legs()
        assert (leg.entry.record.host.library, outputs["y"].tolist()) == (library, expected)
