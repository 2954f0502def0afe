"""Verification finds no difference where only ONNX Runtime or `onnx.reference` is wrong."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from app.compiler.options import CompileOptions
from app.compiler.source import ModelFiles
from app.runtime.verification import Bench, verify
from tests.oracle import normal, single


@pytest.mark.parametrize(
    ("op_type", "inputs", "options"),
    [
        ("MatMulInteger", [np.full((2, 8), 255, "u1"), np.full((8, 2), 127, "i1")], {}),
        ("Softmax", [normal(2, 3, 4, dtype=bfloat16)], {"opset": 11, "axis": 1}),
        ("ConvTranspose", [normal(1, 4, 3), normal(4, 1, 2), normal(2)], {"opset": 29, "group": 2}),
    ],
)
def test_native_code_matches_the_host_engine(tmp_path, op_type, inputs, options):
    model, request = single(op_type, *inputs, **options)
    (path := tmp_path / "source.onnx").write_bytes(model.SerializeToString())
    report = verify(ModelFiles.from_path(path), CompileOptions(), request, Bench(tmp_path, 1))
    assert report.matches, report.outputs
