"""Whole models through every generator, against ONNX Runtime."""

import numpy as np
import pytest

from app.compiler.options import CompileOptions
from tests.compiler.differential.cases import check_case, on_guarded_gpu, random_case
from tests.engines.cpu.kernels.running import convolved, schedules
from tests.engines.cpu.kernels.test_attention import ATTENTION
from tests.engines.cpu.kernels.test_recurrence import layer
from tests.engines.cuda.models import cnn, transformer
from tests.engines.cuda.running import assert_rows_close, on_gpu, spoil_scratch, target
from tests.oracle import (
    assert_close,
    assert_close_with_cancellation,
    assert_within,
    check,
    normal,
    oracle,
    parse,
    single,
)

TOLERANCES = {"fp32": 1e-5, "strict": 1e-5, "tf32": 2e-2, "fp16": 5e-3, "bf16": 4e-2}


@pytest.mark.parametrize(
    ("precision", "processors"), [*((name, 1) for name in TOLERANCES), ("fp32", 132)]
)
@pytest.mark.parametrize(
    ("make", "sizes", "library"),
    [(transformer, [(1, 1), (2, 37)], "cuBLAS"), (cnn, [(1, 9), (2, 20)], "cuDNN")],
)
def test_a_model_matches_at_new_and_at_hot_shapes(make, sizes, library, precision, processors):
    model, request = make()
    expected = oracle(model)
    with on_gpu(model, CompileOptions(precision), processors) as graph:
        spoil_scratch(graph.device)
        for inputs in (request(*size) for size in sizes):
            assert_rows_close(graph.run(inputs), expected(inputs), TOLERANCES[precision])
        graph.settle()
        assert_rows_close(graph.run(inputs), expected(inputs), TOLERANCES[precision])
        summary = graph.program.summary()
        assert summary.engines["cuda"] and not summary.host_nodes
        assert (library in schedules(graph)) == (precision != "strict")
        assert ("tf32" in schedules(graph)) == (precision == "tf32")


@pytest.mark.parametrize(("d", "e", "weights"), [(13, 21, "kept"), (140, 150, "weights")])
def test_attention_takes_any_head_and_rows_that_see_nothing(d, e, weights):
    numbers = {"scale": 0.3, "hidden": -np.inf, "zero": 0}
    model = parse(
        ATTENTION.format(d=d, e=e, weights=weights),
        **{name: np.float32(value) for name, value in numbers.items()},
    )
    with on_gpu(model) as graph:
        assert "queries" in schedules(graph)
        for m, n in [(1, 1), (19, 70)]:
            mask = normal(1, 1, m, n) < 1
            mask[0, 0, 2:3], mask[0, 0, 3:4, :40] = False, False
            shapes = {"q": (1, m, 3, d), "k": (1, n, 3, d), "v": (1, n, 3, e)}
            inputs = {name: normal(*s, seed=ord(name)) for name, s in shapes.items()}
            inputs["mask"] = mask
            assert_close_with_cancellation(graph.run(inputs), oracle(model), inputs, 2e-5)


@pytest.mark.parametrize(
    ("kind", "direction", "attributes"),
    [("LSTM", "bidirectional", {}), ("GRU", "reverse", {"linear_before_reset": 1})],
)
def test_recurrent_layers_match(kind, direction, attributes):
    model, *requests = layer(kind, direction, True, **attributes)
    check(model, *requests[:2], specialized=False, cancels=True, target=target())


def test_a_running_sum_carries_over_from_tile_to_tile():
    model, inputs = single("CumSum", np.arange(5000).reshape(2, -1), np.array(1), constant=[1])
    check(model, inputs, target=target())


@pytest.mark.parametrize("precision", ["fp32", "strict"])
@pytest.mark.parametrize("reduction", ["add", "mul", "max"])
def test_scattered_updates_that_collide_are_all_combined(reduction, precision):
    indices = np.random.default_rng(0).integers(-3, 3, (20, 40))
    model, inputs = single(
        "ScatterElements", normal(3, 40), indices, normal(20, 40), reduction=reduction
    )
    check(model, inputs, options=CompileOptions(precision), cancels=True, target=target())


def test_convolution_keeps_small_outputs_accurate_beside_outliers():
    x, weights = normal(1, 16, 12, 12), normal(16, 16, 3, 3)
    x[0, :8, 3::5, 3::5] *= 1e4
    model, inputs = single("Conv", x, weights, constant=[1], pads=[1] * 4)
    with on_gpu(model) as graph:
        assert "cuDNN" not in schedules(graph)
        bound = 2e-5 * convolved(np.abs(x), np.abs(weights))
        assert_within(graph.run(inputs)["y0"], convolved(x, weights), bound)


def test_a_long_sum_stays_accurate():
    with on_gpu(parse("g (float[n, 2] x) => (y) { y = ReduceMean<axes = [0]>(x) }", 13)) as graph:
        assert graph.run({"x": np.full((30_000, 2), 0.1, np.float32)})["y"][0, 0] == np.float32(0.1)


def test_a_models_own_halves_go_to_the_tensor_cores():
    x, weights = normal(20, 48, dtype=np.float16), normal(48, 24, dtype=np.float16)
    model, inputs = single("MatMul", x, weights, constant=[1])
    with on_gpu(model) as graph:
        assert "float16" in schedules(graph)
        assert_close(graph.run(inputs), oracle(model)(inputs))


def test_quantised_products_are_tiled_and_exact_past_what_float32_holds():
    x, weights = np.full((3, 700), 255, np.uint8), np.full((700, 20), -127, np.int8)
    x[:, ::3], weights[::2] = 253, -128
    model, inputs = single("MatMulInteger", x, weights, np.uint8(2), np.int8(126), constant=[1, 3])
    with on_gpu(model) as graph:
        assert "tiles" in schedules(graph)
        expected = (x.astype(np.int32) - 2) @ (weights.astype(np.int32) - 126)
        assert np.array_equal(graph.run(inputs)["y0"], expected)


def test_the_names_of_a_models_sizes_stay_out_of_the_source():
    model = parse("g (float[n] x) => (y) { y = Relu(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "exit"
    with on_gpu(model) as graph:
        assert graph.run({"x": np.float32([-1, 2])})["y"].tolist() == [0, 2]
        assert b"exit" not in graph.legs()[0].entry.record.code


@pytest.mark.parametrize("seed", range(12))
def test_a_random_graph_gets_onnx_runtimes_answers(seed):
    check_case(random_case(seed), on_guarded_gpu)
