import os
from contextlib import closing

import pytest

from app.compiler.options import CompileOptions
from app.compiler.source import ModelFiles
from app.runtime.build import compile_graph
from app.runtime.cache import CompileCache
from app.runtime.cpu.device import CpuDevice
from app.runtime.jit import GraphSource, NeedsCompile
from app.runtime.local import LocalGraph
from app.runtime.program import Program
from tests.oracle import assert_close, oracle, target_with
from tests.runtime.shorthands import rows, saved, two_layers


def answer(folder, model, options=None, target=None, name="model.onnx"):
    """Checks the model's answer, and returns whether its code came from the cache."""
    with LocalGraph(saved(model, folder, name), folder / "cache", options, 1, target) as graph:
        assert_close(graph.run(rows(3)), oracle(model)(rows(3)))
        return graph.program.summary().cache_hit


def files(folder, pattern="**/*"):
    return [path for path in (folder / "cache").glob(pattern) if path.is_file()]


def test_the_same_content_under_another_name_is_a_hit(tmp_path):
    assert not answer(tmp_path, two_layers())
    assert answer(tmp_path, two_layers(), name="copy.onnx")
    assert answer(tmp_path, two_layers(), CompileOptions(max_variants=3, specialize=False))


def test_options_and_processors_that_change_the_code_miss_but_share_equal_weights(tmp_path):
    answer(tmp_path, two_layers())
    assert not answer(
        tmp_path, two_layers(), CompileOptions(shape_ranges={"x": ((1, 9), (16, 16))})
    )
    assert len(files(tmp_path, "weights/*")) == 1
    assert not answer(tmp_path, two_layers(), CompileOptions(precision="strict"))
    assert not answer(tmp_path, two_layers(), target=target_with(4))


def test_one_changed_weight_never_gets_the_old_answer(tmp_path):
    model = two_layers()
    answer(tmp_path, model)
    weights = model.graph.initializer[1]
    weights.raw_data = b"\0\0\xc8\x42" + weights.raw_data[4:]
    assert not answer(tmp_path, model)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [flip_a_bit, lambda path: path.write_bytes(b""), os.remove])
@pytest.mark.parametrize("pattern", ["graphs/*", "slice-*/*", "weights/*"])
def test_a_damaged_entry_is_rebuilt(tmp_path, pattern, damage):
    source = GraphSource(ModelFiles.from_path(saved(two_layers(), tmp_path)), CompileOptions())
    cache = CompileCache(tmp_path / "cache", 1 << 30)
    compile_graph(source, cache)
    (path,) = files(tmp_path, pattern)
    damage(path)
    with closing(CpuDevice(cache, 1)) as device:
        with pytest.raises(NeedsCompile):
            Program(source, cache, device).load()
        assert not compile_graph(source, cache)
        assert_close(Program(source, cache, device).run(rows(2)), oracle(two_layers())(rows(2)))


def test_the_cache_evicts_its_oldest_files_and_a_loaded_graph_keeps_working(tmp_path):
    def compile_seed(seed, limit):
        path = saved(two_layers(seed), tmp_path, f"{seed}.onnx")
        source = GraphSource(ModelFiles.from_path(path), CompileOptions())
        return compile_graph(source, CompileCache(tmp_path / "cache", limit))

    def size():
        return sum(path.stat().st_size for path in files(tmp_path))

    with LocalGraph(saved(two_layers(), tmp_path), tmp_path / "cache", threads=1) as graph:
        graph.program.load()
        limit = 2 * size()
        for seed in range(1, 6):
            compile_seed(seed, limit)
            assert size() <= limit
        assert_close(graph.program.run(rows(2)), oracle(two_layers())(rows(2)))
        assert (compile_seed(5, limit), compile_seed(1, limit)) == (True, False)
        graph.program.unload()
        assert_close(graph.run(rows(2)), oracle(two_layers())(rows(2)))
