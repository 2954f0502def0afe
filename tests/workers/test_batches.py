import gc
import itertools
import weakref
from contextlib import closing

import msgspec
import numpy as np
import pytest

from app.compiler.options import CompileOptions
from app.compiler.source import ModelFiles
from app.runtime.build import compile_graph
from app.runtime.cache import CompileCache
from app.runtime.cpu.device import CpuDevice
from app.runtime.jit import GraphSource
from app.workers.batches import Waiting, run_batch
from app.workers.messages import CallFailed, Chain, ChainStep, Open, Route, Run
from app.workers.relay import Relay
from app.workers.residency import Residency
from app.workers.run_queue import RunQueue
from app.workers.slots import Slot
from app.workers.tensors import tensor_of, value_of
from app.workers.wiring import Setup
from tests.small_models import LOOKUP, SUM_AND_QUOTIENT, text_model

_ids = itertools.count()


@pytest.fixture
def open_slot(tmp_path):
    """A slot that has run once, and so knows whether it may batch."""
    cache = CompileCache(tmp_path / "cache", 1 << 30)

    def open_slot(model, options=None, batching=True, instances=None, **inputs):
        (tmp_path / "model").write_bytes(model)
        source = GraphSource(ModelFiles.from_path(tmp_path / "model"), options or CompileOptions())
        compile_graph(source, cache, None, lambda *_: None)
        slot = Slot(
            Open(1, source, Setup(batching, instances), False, instances),
            Residency(cache, device),
            lambda _: None,
        )
        run_batch([request(slot, **inputs)])
        with slot as program:
            slot.record(program, 1000, 1000)
        return slot

    with closing(CpuDevice(cache, 1)) as device:
        yield open_slot


def request(slot, outputs=None, priority=5, **inputs):
    tensors = [tensor_of(name, np.asarray(values)) for name, values in inputs.items()]
    number = next(_ids)
    return Waiting(Run(number, 1, tensors, outputs, priority), slot, number)


def floats(*values):
    return np.array(values, np.float32)


def answers(replies):
    return [{t.name: value_of(t).tolist() for t in reply.outputs} for reply in replies]


def first_batch(requests):
    queue = RunQueue()
    queue.put(requests)
    return queue.take()


def test_each_caller_in_a_batch_gets_its_own_rows_of_the_outputs_it_asked_for(open_slot):
    slot = open_slot(SUM_AND_QUOTIENT, a=floats(1), b=floats(1))
    waiting = [
        request(slot, a=floats(6, 8), b=floats(2, 2)),
        request(slot, ["quotient"], a=floats(9), b=floats(3)),
    ]
    replies = run_batch(first_batch(waiting))
    assert answers(replies) == [{"sum": [8, 10], "quotient": [3, 4]}, {"quotient": [3]}]
    assert [reply.executions for reply in replies] == [1, 0]


def test_one_bad_request_in_a_batch_fails_alone(open_slot):
    slot = open_slot(LOOKUP, i=[0])
    first, bad, last = run_batch([request(slot, i=[index]) for index in (0, 99, 2)])
    assert isinstance(bad, CallFailed)
    assert answers([first, last]) == [{"y": [10]}, {"y": [30]}]


def test_a_request_whose_inputs_differ_in_rows_runs_alone(open_slot):
    slot = open_slot(SUM_AND_QUOTIENT, a=floats(1), b=floats(1))
    waiting = [
        request(slot, a=floats(1, 2), b=floats(1)),
        request(slot, a=floats(1), b=floats(1, 2)),
    ]
    assert first_batch(waiting) == waiting[:1]


def test_a_graph_that_mixes_rows_is_never_batched(open_slot):
    centre = "g (float[N] x) => (float[N] y) { m = ReduceMean(x) \n y = Sub(x, m) }"
    slot = open_slot(text_model(centre), x=floats(1))
    assert len(first_batch([request(slot, x=floats(1)), request(slot, x=floats(2))])) == 1


def test_batching_can_be_turned_off(open_slot):
    slot = open_slot(LOOKUP, batching=False, i=[0])
    assert len(first_batch([request(slot, i=[0]), request(slot, i=[1])])) == 1


def test_a_batch_stays_within_the_range_of_the_batch_size(open_slot):
    slot = open_slot(LOOKUP, CompileOptions(shape_ranges={"i": ((1, 3),)}), i=[0])
    assert len(first_batch([request(slot, i=[0]) for _ in range(5)])) == 3


def test_urgent_requests_go_first_and_cancelled_ones_not_at_all(open_slot):
    slot = open_slot(LOOKUP, i=[0])
    usual, cancelled, urgent = (request(slot, priority=p, i=[0]) for p in (5, 5, 1))
    queue = RunQueue()
    queue.put([usual, cancelled, urgent])
    assert queue.cancel(cancelled.run.id)
    assert [queue.take(), queue.take()] == [[urgent], [usual]]


def test_under_gears_only_a_batch_is_a_gear_and_lets_no_other_shape_through(open_slot):
    gears = tuple({"i": (size,)} for size in (1, 4))
    slot = open_slot(LOOKUP, CompileOptions(gears=gears, gears_only=True), i=[0])

    def length(*sizes):
        return len(first_batch([request(slot, i=[0] * size) for size in sizes]))

    assert [length(1, 1, 1), length(1, 1, 1, 1, 1), length(2, 2), length(1, 3)] == [1, 4, 1, 1]
    replies = run_batch([request(slot, i=[index % 3]) for index in range(4)])
    assert [reply.executions for reply in replies] == [1, 0, 0, 0]


def test_a_graph_has_no_more_runs_in_flight_than_instances(open_slot):
    single = open_slot(LOOKUP, batching=False, instances=1, i=[0])
    other = open_slot(LOOKUP, batching=False, i=[0])
    first, second = request(single, i=[0]), request(single, i=[1])
    last = request(other, priority=9, i=[2])
    queue = RunQueue()
    queue.put([first, second, last])
    assert [queue.take(), queue.take()] == [[first], [last]]
    queue.done([first])
    assert queue.take() == [second]


def relayed(slots, port, rows):
    """Sends a chain for each of `rows`. Gives the replies, and the runs that each step took."""
    steps = [ChainStep(n, [("x" if n else port, n)], None) for n in range(len(slots))]
    route = msgspec.msgpack.encode(Route(steps, [len(slots)]))
    relay, replies, counts = Relay(dict(enumerate(slots))), [], []
    runs = relay.start([Chain(n, 0, [tensor_of(port, x)], route, 5) for n, x in enumerate(rows)])
    while runs:
        counts.append(len(runs))
        final, runs = relay.advance([reply for run in runs for reply in run_batch([run])])
        replies += final
    return sorted(replies, key=lambda reply: reply.id), counts


NEGATE = text_model("negate (float[N] x) => (float[N] y) { y = Neg(x) }")


def test_chains_stay_stacked_until_a_step_whose_rows_interact(open_slot):
    running_sum = text_model(
        "sums (float[N] x) => (float[N] y) <int64 axis = {0}> { y = CumSum(x, axis) }"
    )
    slots = [open_slot(model, x=floats(1, 2)) for model in (NEGATE, running_sum)]
    replies, counts = relayed(slots, "x", [floats(1, 2), floats(3), floats(4, 5)])
    assert answers(replies) == [{"y": [-1, -3]}, {"y": [-3]}, {"y": [-4, -9]}]
    assert counts == [1, 3]
    replies, counts = relayed(slots[:1], "x", [floats(1, 2), floats(3)])
    assert answers(replies) == [{"y": [-1, -2]}, {"y": [-3]}]


def test_of_stacked_chains_only_the_bad_one_fails(open_slot):
    slots = [open_slot(LOOKUP, i=[0, 1]), open_slot(NEGATE, x=floats(1, 2))]
    (first, bad, last), counts = relayed(slots, "i", np.array([[2], [7], [0]]))
    assert answers([first, last]) == [{"y": [-30]}, {"y": [-10]}]
    assert "index 7" in bad.fault.error().detail
    assert counts == [1, 3, 2]


def test_a_closed_program_is_freed_without_the_cycle_collector(open_slot):
    slot = open_slot(LOOKUP, i=[0])
    with slot as program:
        parts = [weakref.ref(part) for part in (program, program.legs()[0].entry.record)]
    del program
    gc.disable()
    try:
        slot.unload(forget=True)
        assert [part() for part in parts] == [None, None]
    finally:
        gc.enable()
