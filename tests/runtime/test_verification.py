import numpy as np
import onnx
import pytest

from app.compiler.importer.registry import OPERATORS
from app.compiler.options import CompileOptions
from app.compiler.source import ModelFiles
from app.runtime import verification
from app.runtime.comparison import distance
from app.runtime.verification import Bench, verify
from tests.oracle import normal, parse

MODEL = """g (float[N, 8] x) => (float[N, 8] y, float[N, 8] fine) {
    a = Relu(x)  b = Add(a, x)  [culprit] c = Tanh(b)  fine = Neg(a)  d = Mul(c, b)  y = Add(d, a)
}"""


def test_a_wrongly_compiled_node_is_named_though_it_is_fused(tmp_path, monkeypatch):
    monkeypatch.setitem(OPERATORS, "Tanh", OPERATORS["Softsign"])
    (path := tmp_path / "source.onnx").write_bytes(parse(MODEL).SerializeToString())
    files, inputs = ModelFiles.from_path(path), {"x": normal(3, 8)}
    found = verify(files, CompileOptions(), inputs, Bench(tmp_path, threads=1))
    assert [(each.tensor, each.matches) for each in found.outputs] == [("y", False), ("fine", True)]
    first = found.first_difference
    assert (first.tensor, first.node, first.op_type) == ("c", "culprit", "Tanh")


def test_a_wrong_column_is_found_beside_far_larger_ones(tmp_path, monkeypatch):
    model = parse(
        """g (float[N, 8] x) => (float[N, 16] y) {
            projected = MatMul(x, w)  scores = Tanh(x)  y = Concat<axis = 1>(projected, scores)
        }""",
        w=normal(8, 8) * 1000,
    )
    (path := tmp_path / "source.onnx").write_bytes(model.SerializeToString())
    arguments = ModelFiles.from_path(path), CompileOptions(), {"x": normal(500, 8)}
    assert verify(*arguments, Bench(tmp_path, threads=1)).matches
    monkeypatch.setitem(OPERATORS, "Tanh", OPERATORS["Softsign"])
    (empty_directory := tmp_path / "uncached").mkdir()
    assert verify(*arguments, Bench(empty_directory, threads=1)).first_difference.tensor == "scores"


def test_external_weights_that_no_message_could_hold_are_verified(tmp_path, monkeypatch):
    monkeypatch.setattr(verification, "_LARGEST_MESSAGE", 1 << 20)
    monkeypatch.setitem(OPERATORS, "Tanh", OPERATORS["Softsign"])
    model = parse(
        """g (float[N, 600] x) => (float[N, 600] y) {
            a = MatMul(x, w)  b = Add(a, bias)  [culprit] c = Tanh(b)  y = MatMul(c, w)
        }""",
        bias=normal(600),
        w=normal(600, 600),
    )
    (folder := tmp_path / "source").mkdir()
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, size_threshold=0)
    files = ModelFiles.from_path(folder / "m.onnx")
    found = verify(files, CompileOptions(), None, Bench(tmp_path, threads=1))
    assert found.first_difference.node == "culprit"


@pytest.mark.parametrize(
    ("actual", "expected", "matches"),
    [
        ([1000.5, 0.5], [1000.0, 0.0], True),
        ([1002.0, 0.0], [1000.0, 0.0], False),
        ([np.nan, np.inf, 1.0001], [np.nan, np.inf, 1.0], True),
        ([np.nan, 1.0], [1.0, 1.0], False),
        ([-np.inf, 1.0], [np.inf, 1.0], False),
        ([1e-9], [0.0], False),
        ([2**60 + 1], [2**60], False),
        ([[1.0]], [1.0], False),
        ([], [], True),
    ],
)
def test_floats_may_be_a_thousandth_of_the_largest_off_and_all_else_not(actual, expected, matches):
    assert distance(np.array(actual), np.array(expected), 1e-3).matches is matches
