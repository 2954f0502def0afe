import itertools

import numpy as np
import pytest
from onnx import helper

from app.runtime.placement import RunMemory
from tests.engines.cpu.kernels.running import on_target, schedules
from tests.oracle import build, check, normal, parse


@pytest.mark.parametrize("dtype", ["float", "uint8", "int64"])
def test_a_transpose_turns_squares_and_keeps_ragged_edges(dtype):
    model = parse(
        f"g ({dtype}[a, b, c] x) => (y) {{ s = Add(x, x) y = Transpose<perm = [2, 0, 1]>(s) }}"
    )
    with on_target(model) as graph:
        assert "written along" in schedules(graph)
        for shape in [(1, 1, 1), (2, 4, 8), (3, 23, 70), (5, 30, 129)]:
            x = (abs(normal(*shape)) * 20).astype(dtype.replace("float", "float32"))
            assert np.array_equal(graph.run({"x": x})["y"], (x + x).transpose(2, 0, 1))


@pytest.mark.parametrize("lanes", [4, 16])
def test_group_normalisation_spelled_as_instance_normalisation_matches(lanes):
    model = parse(
        """g (float[n, 12, h, w] x) => (y) {
            c = Conv(x, filters)
            groups = Reshape(c, split)
            normal = InstanceNormalization(groups, ones, zeros)
            shape = Shape(c)
            y = Reshape(normal, shape)
        }""",
        filters=normal(12, 12, 1, 1),
        split=np.array([0, 3, -1]),
        ones=np.ones(3, np.float32),
        zeros=np.zeros(3, np.float32),
    )
    check(
        model,
        {"x": normal(2, 12, 5, 9) + 3},
        {"x": normal(1, 12, 40, 33)},
        lanes=lanes,
        cancels=True,
    )


def test_a_sum_of_everything_is_shared_out_and_stays_accurate():
    x = np.full((300, 70, 100), 0.1, np.float32)
    with on_target(parse("g (float[a, b, c] x) => (y) { y = ReduceSum(x) }")) as graph:
        assert graph.run({"x": x})["y"].item() == pytest.approx(210_000, rel=1e-5)
        assert graph.program.summary().kernel_count == 2


@pytest.mark.parametrize("lanes", [4, 16])
def test_a_narrowed_integer_alone_in_its_vector_touches_nothing_after_it(lanes):
    narrowings = [
        ("f4", "i1"),
        ("f4", "u2"),
        ("i2", "u1"),
        ("i4", "i2"),
        ("i8", "i4"),
        ("i8", "u1"),
    ]
    nodes, inputs, rooms = [], {}, {}
    for (wide, narrow), count in itertools.product(narrowings, (17, 33, 65)):
        name, to = f"{wide} {narrow} {count}", helper.np_dtype_to_tensor_dtype(np.dtype(narrow))
        nodes.append(helper.make_node("Cast", [f"x {name}"], [name], to=to))
        inputs[f"x {name}"], rooms[name] = np.ones(count, wide), np.full(512, 0x55, np.uint8)
    with on_target(build(nodes, inputs, rooms), lanes) as graph:
        outputs = graph.run(inputs, RunMemory(outputs=rooms))
    assert all((y == 1).all() for y in outputs.values())
    assert [name for name, y in outputs.items() if (rooms[name][y.nbytes :] != 0x55).any()] == []
