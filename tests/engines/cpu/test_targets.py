from dataclasses import replace

import numpy as np
import pytest

from app.compiler.options import CompileOptions
from app.compiler.source import ModelFiles
from app.engines.cpu import engine
from app.engines.cpu.backend import compile_module
from app.engines.cpu.scheduler import scheduler_module
from app.engines.cpu.target import AVX2, AVX512, NEON
from app.runtime.build import compile_graph
from app.runtime.cache import CompileCache
from app.runtime.jit import GraphSource
from tests.oracle import normal, parse

ZEN5 = replace(
    AVX512,
    cpu="znver5",
    features=AVX512.features + ",+avx512vnni,+avx512bf16",
    spare_adders=True,
    byte_products=True,
    bfloat_products=True,
)
ELF_MACHINES = {"x86_64": 62, "aarch64": 183}

EVERY_KERNEL = parse(
    """g (float[1, 16, 12, 12] x) => (y, z) {
        patches = Conv<pads = [1, 1, 1, 1]>(x, dense)
        filtered = Conv<group = 32, pads = [1, 1, 1, 1]>(patches, depthwise)
        wide = Conv(filtered, pointwise)
        flat = Reshape(wide, rows)
        tokens = Transpose(flat)
        mixed = MatMul(tokens, square)
        normal = LayerNormalization(mixed, scale)
        keys = Transpose(normal)
        scores = MatMul(normal, keys)
        weights = Softmax(scores)
        attended = MatMul(weights, normal)
        smooth = Gelu(attended)
        y = Transpose(smooth)
        bytes, step, zero = DynamicQuantizeLinear(smooth)
        z = MatMulInteger(bytes, quantised, zero)
    }""",
    dense=normal(32, 16, 3, 3),
    depthwise=normal(32, 1, 3, 3),
    pointwise=normal(288, 32, 1, 1),
    rows=np.array([288, 144]),
    square=normal(288, 288),
    scale=normal(288),
    quantised=(normal(288, 20) * 30).astype(np.int8),
)


@pytest.mark.parametrize(
    ("target", "precision"),
    [(NEON, "fp32"), (AVX2, "fp32"), (AVX512, "fp32"), (ZEN5, "fp32"), (ZEN5, "bf16")],
    ids=["neon", "avx2", "avx512", "zen5", "zen5-bf16"],
)
def test_every_generator_compiles_for_each_kind_of_processor(
    target, precision, tmp_path, monkeypatch
):
    objects = [compile_module(scheduler_module(target), target)]

    def compile_and_keep(*arguments):
        objects.append(compile_module(*arguments))
        return objects[-1]

    monkeypatch.setattr(engine, "compile_module", compile_and_keep)
    (tmp_path / "model.onnx").write_bytes(EVERY_KERNEL.SerializeToString())
    source = GraphSource(ModelFiles.from_path(tmp_path / "model.onnx"), CompileOptions(precision))
    compile_graph(source, CompileCache(tmp_path / "cache", 1 << 30), target=target)
    machine = ELF_MACHINES[target.triple.partition("-")[0]]
    assert [code[18] for code in objects] == [machine, machine]
