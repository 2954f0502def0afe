"""Values between nodes: their precision, their types, and who may write to them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ml_dtypes import bfloat16

from app.errors import ModelError
from tests.engines.host.running import open_interpreter, run_on_host
from tests.oracle import parse, run

HEADER = '<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>\n'


@pytest.mark.parametrize(
    "large", ["Mul(x, x)", "Det(diagonal)", "com.microsoft.FusedMatMul(row, row)"]
)
def test_float16_does_not_overflow_between_nodes(large):
    signature = "g (float16 x, float16[2, 2] diagonal, float16[1, 1] row) => (float16[] y)"
    model = parse(f"{HEADER}{signature} {{ large = {large}  y = Sqrt(large) }}")
    x = np.array(400, np.float16)
    inputs = {"x": x, "diagonal": np.diag([x, x]), "row": x.reshape(1, 1)}
    y = open_interpreter(model)(inputs)["y"]
    assert (y.dtype, y.item()) == (np.float16, 400)


def test_float16_does_not_overflow_between_host_nodes_of_a_compiled_graph():
    model = parse(
        "g (float16[1, 4, 1] x) => (float16[1, 4, 2] y) "
        "{ spectrum = DFT(x)  y = DFT<inverse = 1>(spectrum) }"
    )
    y = run(model, {"x": np.full((1, 4, 1), 30000, np.float16)})["y"]
    assert (y.dtype, y.tolist()) == (np.float16, [[[30000, 0]] * 4])


def test_bfloat16_is_rounded_only_by_a_cast_or_an_output():
    model = parse(
        """g (bfloat16 x, bfloat16 one) => (bfloat16 kept, bfloat16 lost) {
            sum = Add(x, one)  kept = Sub(sum, x)
            rounded = Cast<to = 16>(sum)  lost = Sub(rounded, x) }"""
    )
    results = run_on_host(model, {"x": np.array(512, bfloat16), "one": np.array(1, bfloat16)})
    assert (results["kept"].dtype, results["kept"], results["lost"]) == (bfloat16, 1, 0)


def test_a_node_after_an_extension_gets_its_types_from_the_run():
    model = parse(
        HEADER
        + """g (string[N] x) => (string[] y) {
            lower = StringNormalizer<case_change_action = "LOWER">(x)
            tokens = com.microsoft.Tokenizer<mark = 0, mincharnum = 1, pad_value = "#",
                                             separators = [" "]>(lower)
            y = Gather(tokens, last) }""",
        last=np.array(-1),
    )
    inputs = {"x": np.array(["Un", "Été Chaud"], object)}
    assert run_on_host(model, inputs)["y"].tolist() == ["été", "chaud"]
    assert run(model, inputs)["y"].tolist() == ["été", "chaud"]


def test_an_unknown_operator_is_refused_before_its_input_types_are_known():
    text = "g (float[2, 2] x) => (float[] y) { a = com.microsoft.Inverse(x)  y = Frobnicate(a) }"
    with pytest.raises(ModelError, match="Frobnicate node '' is not valid"):
        open_interpreter(parse(HEADER + text))


def test_an_optional_is_its_element_or_none():
    model = parse(
        """g (float[1] x) => (bool has_full, bool has_empty, float[1] y) {
            full = Optional(x)  empty = Optional<type = float[1]>()
            has_full = OptionalHasElement(full)  has_empty = OptionalHasElement(empty)
            y = OptionalGetElement(full) }""",
        opset=28,
    )
    results = run_on_host(model, {"x": np.float32([3])})
    assert [value.tolist() for value in results.values()] == [True, False, [3]]


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Identity(w)",
        "y = Reshape(w, shape)",
        "y = Constant<value = bfloat16[2] {16256, 16384}>()",
        "s = SequenceConstruct(w, w)  y = SequenceAt(s, index)",
    ],
)
def test_writing_to_an_output_does_not_change_the_next_run(nodes):
    weights = {"w": np.array([1, 2], bfloat16), "shape": np.array([2]), "index": np.array(0)}
    interpreter = open_interpreter(parse(f"g () => (bfloat16[2] y) {{ {nodes} }}", **weights))
    interpreter({})["y"][...] = 9
    assert interpreter({})["y"].tolist() == [1, 2]


def test_concurrent_runs_get_their_own_results():
    model = parse(
        """g (double[8, 8] x, string[1] text) => (double y, string[1] upper) {
            y = Det(x)  upper = StringNormalizer<case_change_action = "UPPER">(text) }"""
    )
    interpreter = open_interpreter(model)

    def run_request(index):
        inputs = {"x": np.diag([index] + [1.0] * 7), "text": np.array([f"é{index}"], object)}
        results = interpreter(inputs)
        return round(results["y"].item()), results["upper"].item()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(run_request, range(200))) == [(i, f"É{i}") for i in range(200)]
