from dataclasses import replace

import numpy as np
import pytest

from app.compiler.options import CompileOptions
from app.compiler.source import ModelFiles
from app.engines.cpu.backend import host_target
from app.runtime.accuracy import record_error
from app.runtime.cache import CompileCache
from app.runtime.jit import GraphSource
from app.runtime.local import LocalGraph
from tests.oracle import normal, parse


def reported_error(folder, precision, **traits):
    model = parse("g (float[n, 64] x) => (float[n, 500] y) { y = MatMul(x, w) }", w=normal(64, 500))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    source = GraphSource(ModelFiles.from_path(folder / "model.onnx"), CompileOptions(precision))
    cache, target = CompileCache(folder / "cache", 1 << 30), replace(host_target(), **traits)
    record_error(source, cache, target)
    with LocalGraph(source, cache, target=target) as graph:
        return graph.program.summary().precision_error


def test_bf16_reports_an_error_of_about_its_rounding(tmp_path):
    rounding = normal(10_000).astype("bfloat16").astype(np.float32) - normal(10_000)
    expected = np.sqrt(2) * rounding.std()  # both factors are rounded
    assert reported_error(tmp_path, "bf16", bfloat_products=True) == pytest.approx(
        expected, rel=0.3
    )


def test_bf16_stays_float32_on_a_processor_without_its_instruction(tmp_path):
    assert reported_error(tmp_path, "bf16", bfloat_products=False) < 1e-6


def test_full_precision_reports_none(tmp_path):
    assert reported_error(tmp_path, "fp32") is None
