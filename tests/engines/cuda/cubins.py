"""Compiles kernels for a GPU that need not be there. The interpreter must be off for that."""

import argparse
import tempfile
from importlib.metadata import version
from pathlib import Path

import msgspec
import numpy as np

from app.compiler.dtypes import NATIVE
from app.compiler.options import CompileOptions
from app.compiler.source import ModelFiles
from app.engines.cuda.backend import with_binaries
from app.engines.cuda.images import KernelImage
from app.engines.cuda.target import GpuTarget
from app.runtime.build import compile_graph, product_of
from app.runtime.cache import CompileCache
from app.runtime.jit import GraphSource
from app.runtime.records import VariantRecord
from tests.compiler.differential.cases import random_case
from tests.engines.cpu.kernels.test_recurrence import layer
from tests.engines.cuda import scalars
from tests.engines.cuda.models import cnn, transformer
from tests.oracle import normal, single

SHARED_BYTES = {
    80: 163 << 10,
    86: 99 << 10,
    89: 99 << 10,
    90: 227 << 10,
    100: 227 << 10,
    120: 99 << 10,
}


def target_of(capability):
    return GpuTarget(
        f"sm_{capability}", capability, 132, SHARED_BYTES[capability], version("triton")
    )


def images_of(path, options, target):
    """Of all variants that are compiled ahead."""
    with tempfile.TemporaryDirectory() as folder:
        source, cache = (
            GraphSource(ModelFiles.from_path(path), options),
            CompileCache(Path(folder), 1 << 40),
        )
        compile_graph(source, cache, target=target)
        names = [
            name for name in product_of(source, cache, target).files if name.startswith("slice")
        ]
        codes = (cache.read(name, VariantRecord).code for name in names)
        return [
            each for code in codes for each in msgspec.msgpack.decode(code, type=list[KernelImage])
        ]


def models(random_graphs):
    yield transformer()[0], CompileOptions(gears=({"ids": (1, 24), "mask": (1, 1, 1, 24)},))
    yield cnn()[0], CompileOptions("bf16")
    yield layer("LSTM", "bidirectional", True)[0], CompileOptions("tf32")
    yield (
        single("CumProd", normal(3, 2000), np.array(1), constant=[1], opset=26)[0],
        CompileOptions(),
    )
    quantised = np.ones((1, 16, 5, 5), np.uint8), np.ones((8, 16, 3, 3), np.int8)
    yield single("ConvInteger", *quantised, constant=[1], pads=[1] * 4)[0], CompileOptions()
    for reduction in ("add", "mul"):
        given = normal(3, 40), np.zeros((5, 40), np.int64), normal(5, 40)
        yield single("ScatterElements", *given, reduction=reduction)[0], CompileOptions()
    for seed in random_graphs:
        yield random_case(seed).model, CompileOptions()


def suite(path, precision, target):
    """The generic variant of each model, and a static one for each of its batches."""
    from benchmarks.gpu.models import MODELS

    for model in MODELS.values():
        model.export(model.seeded(), path)
        gears = tuple({"x": tuple(model.request(n).shape)} for n in (1, model.large_batch))
        yield from images_of(path, CompileOptions(precision, gears=gears), target)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capability", type=int, choices=SHARED_BYTES, default=90)
    parser.add_argument("--random-graphs", type=int, default=0, help="how many")
    parser.add_argument("--scalars", nargs="*", choices=NATIVE, default=[], help="of these types")
    parser.add_argument("--suite", action="store_true", help="the benchmark's models too")
    parser.add_argument("--precision", default="fp32", help="of the suite")
    arguments = parser.parse_args()
    target = target_of(arguments.capability)
    cases = (case for name in arguments.scalars for case in scalars.cases(NATIVE[name]))
    images = with_binaries(
        [KernelImage((scalars.candidate_for(*case, target),), None, ()) for case in cases], target
    )
    with tempfile.TemporaryDirectory() as folder:
        for model, options in models(range(arguments.random_graphs)):
            (path := Path(folder) / "model.onnx").write_bytes(model.SerializeToString())
            images += images_of(path, options, target)
        if arguments.suite:
            images += suite(Path(folder) / "model.onnx", arguments.precision, target)
    candidates = [candidate for image in images for candidate in image.candidates]
    for candidate in candidates:
        assert candidate.binary.cubin.startswith(b"\x7fELF")
        assert candidate.binary.parameters >= len(candidate.pointers) + candidate.sizes
    print(f"{len(candidates)} kernels compiled for {target.model}")


if __name__ == "__main__":
    main()
