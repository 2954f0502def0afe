"""The calls to the driver and to torch's streams, against an imitation of both."""

import gc

import pytest

from app.compiler.options import CompileOptions
from app.errors import LimitError
from app.runtime.device import DeviceLostError
from app.runtime.devices import find_hardware
from tests.engines.cuda.models import transformer
from tests.engines.cuda.running import assert_rows_close, has_gpu, on_gpu, spoil_scratch
from tests.oracle import assert_close, normal, oracle, single
from tests.runtime.shorthands import rows, two_layers


@pytest.fixture
def simulator():
    if has_gpu():
        pytest.skip("the other tests make these calls to the real driver")
    from tests.engines.cuda.simulator import simulated

    with simulated() as simulator:
        yield simulator
        gc.collect()
        assert not simulator.modules


def test_a_card_is_described(simulator):
    _, gpu = find_hardware().devices
    assert (gpu.name, gpu.memory_bytes, gpu.target.capability) == ("cuda:0", 1 << 30, 90)


def test_launches_and_replays_are_right_in_any_order_that_the_events_allow(simulator):
    model, request = transformer()
    with on_gpu(model) as graph:
        spoil_scratch(graph.device)
        for shift in range(8):
            inputs = request(1, 9)
            inputs["ids"] = (inputs["ids"] + shift) % 50
            assert_rows_close(graph.run(inputs), oracle(model)(inputs), 1e-5)
    assert simulator.replays == 4


def test_candidates_are_timed_as_graphs(simulator):
    model, _ = single("Gemm", normal(4, 16), normal(16, 16), normal(16), constant=[1, 2])
    with on_gpu(model, CompileOptions("fp16")) as graph:
        graph.legs()[0].piece.load(graph.legs()[0].entry)
    assert simulator.replays >= 8


def test_a_full_gpu_fails_one_request_and_a_crashed_one_is_given_up(simulator):
    with on_gpu(two_layers()) as graph:
        graph.run(rows(1))
        simulator.full = True
        with pytest.raises(LimitError, match="cuda:0 is out of memory"):
            graph.run(rows(2000))
        simulator.full = False
        assert_close(graph.run(rows(2)), oracle(two_layers())(rows(2)))
        simulator.crashed = True
        with pytest.raises(DeviceLostError, match="CUDA error 700"):
            graph.run(rows(2))
        simulator.crashed = False
