import asyncio
import json

import psutil

from app.system import allow_many_open_files
from tests.flow.client import FLOAT_Y, ROWS, FlowClient, definition, function, graph
from tests.live_server import eventually, expect_problem

COUNT = {"name": "n", "dtype": "int64", "shape": []}


def counter(source="n"):
    return {"function": "stages.count", "inputs": {"n": source}, "outputs": FLOAT_Y}


def test_trouble_in_a_function_fails_only_its_own_transaction(flow):

    moody = function("moody", timeout_seconds=2)
    flow.add(definition([ROWS], moody=moody, after=graph("double", "moody.y")))
    for first, status, code, words in [
        (-1, 400, "function_failed", "ValueError: minus one (stages.py, line"),
        (-2, 500, "function_crashed", "signal 9"),
        (-3, 422, "function_timeout", "over 2 s"),
        (-5, 400, "function_failed", "the output 'z'"),
        (-6, 400, "function_failed", "is float64"),
    ]:
        expect_problem(flow.try_run(x=[[first, 0]]), status, code, "Stage 'moody'", words)
        assert flow.run(x=[[1, 2]]) == {"y": [[4, 6]]}
    assert flow.run(x=[[-4, 0]]) == {}


def test_a_function_invokes_a_graph_in_a_loop_and_then_a_flow(flow, flow_server):
    FlowClient(flow_server.http, "tripling").add(definition(a=graph("triple")))
    invokes = {"double": {"graph": "double"}, "finish": {"flow": "tripling"}}
    flow.add(definition([ROWS], a=function("double_until", params={"limit": 20}, invokes=invokes)))
    assert flow.run(x=[[1, 3]]) == {"y": [[24, 72]]}
    assert (flow.stage("a/double")["runs"], flow.stage("a/finish/a")["runs"]) == (3, 1)


def test_an_invoke_whose_tensors_are_lost_is_tried_three_times(flow, flow_server):
    unlucky = definition([ROWS], a=function("Unlucky", params={"calls": 6}))
    FlowClient(flow_server.http, "unlucky").add(unlucky)
    invokes = {"finish": {"flow": "unlucky"}}
    flow.add(definition([ROWS], a=function("double_until", params={"limit": 0}, invokes=invokes)))
    assert flow.try_run(x=[[1, 3]]).json()["code"] == "tensor_lost"
    assert flow.run(x=[[1, 3]]) == {"y": [[1, 3]]}
    assert flow.stage("a/finish/a")["failures"] == 5


def test_a_stream_is_joined_with_a_sole_message_and_checked_against_another(flow):
    shifted = {"graph": "add", "inputs": {"a": "counter.y", "b": "x"}}
    paired = {"graph": "add", "inputs": {"a": "shifted.y", "b": "other.y"}}
    inputs = ["x", COUNT, COUNT | {"name": "m"}]
    flow.add(definition(inputs, counter=counter(), other=counter("m"), shifted=shifted, z=paired))
    assert flow.run(x=[[10, 20]], n=3, m=3) == {"y": [[10, 20], [12, 22], [14, 24]]}
    assert flow.run(x=[[10, 20]], n=0, m=3) == {}
    expect_problem(flow.try_run(x=[[0, 0]], n=2, m=3), 400, "run_failed", "Stage 'z'", "unequal")


def test_a_generator_waits_for_its_results_to_be_fetched(flow):
    flow.add(definition([COUNT], {"results": {"depth": 4}}, a=counter()))
    name = flow.feed({"n": 50})
    eventually(lambda: flow.summary()["results"]["length"] >= 8)
    assert flow.summary()["results"]["length"] == 8
    results = [flow.fetch(transaction_id=name) for _ in range(51)]
    assert [each["outputs"]["y"][0][0] for each in results[:-1]] == list(range(50))
    assert [each["last"] for each in results] == [False] * 50 + [True]


def test_scattered_parts_come_back_in_order_and_a_key_keeps_them_together(flow):
    outputs = [*FLOAT_Y, {"name": "instance", "dtype": "int64"}]
    split = {"function": "split", "inputs": {"x": "x"}}
    spread = function("uneven", "split.x", outputs=outputs, instances=2)
    keyed = function("uneven", "split.x", outputs=outputs, instances=2, key="transaction")
    merge = {"function": "merge", "inputs": {"y": "spread.y"}}
    wanted = {"outputs": {"y": "merge.y", "spread": "spread.instance", "keyed": "keyed.instance"}}
    flow.add(definition([ROWS], wanted, split=split, spread=spread, keyed=keyed, merge=merge))
    rows = [[number, 0] for number in range(6)]
    answer = flow.run(x=rows)
    assert answer["y"] == rows
    assert (len(set(answer["spread"])), len(set(answer["keyed"]))) == (2, 1)


def test_a_class_keeps_state_and_is_flushed_at_the_end_of_a_stream(flow):
    total = function("Total", params={"start": 100}, priority=8)
    flow.add(definition([ROWS | {"shape": [1]}], total=total, after=graph("same", "total.y")))
    names = [flow.feed({"x": [number]}) for number in range(4)]
    assert flow.drain() == [[106]]
    assert flow.fetch(transaction_id=names[1])["outputs"] == {}
    (pid,) = flow.stage("total")["pids"]
    assert psutil.Process(pid).nice() == min(19, psutil.Process().nice() + 3)


def test_a_large_tensor_stays_in_one_block_through_a_fan_out_and_functions(flow):
    def located(source):
        return function("located", source, outputs=[*FLOAT_Y, {"name": "inode", "dtype": "int64"}])

    wanted = {"outputs": {name: f"{name}.inode" for name in "bcd"}}
    nodes = {"b": located("a.y"), "c": located("a.y"), "d": located("c.y")}
    flow.add(definition(["x"], wanted, a=graph("double"), **nodes))
    inodes = flow.run(x=[[1, 2]] * 13_000)
    assert inodes["b"] == inodes["c"] == inodes["d"] != 0


def test_a_function_may_keep_its_large_inputs(flow):
    flow.add(definition(a=graph("double"), b=function("Delayed", "a.y")))
    for number in range(4):
        flow.fetch(transaction_id=flow.feed({"x": [[number, number]] * 13_000}))
    assert flow.drain() == [[2 * number] * 2 for number in range(4)]


async def post_all(address, path, bodies):
    """Each on a connection of its own, all open at once."""
    connecting = asyncio.Semaphore(256)

    async def post(body):
        async with connecting:
            reader, writer = await asyncio.open_connection(*address.split(":"))
            head = f"POST {path} HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\n"
            writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        reply = await reader.read()
        writer.close()
        return json.loads(reply.partition(b"\r\n\r\n")[2])

    return await asyncio.gather(*map(post, bodies))


def test_ten_thousand_concurrent_transactions_survive_a_killed_function(
    flow, flow_server, tmp_path
):
    allow_many_open_files()
    gate = tmp_path / "open"
    left = function("gated", params={"gate": str(gate)})
    right = function("moody", instances=2)
    join = {"graph": "add", "inputs": {"a": "triple.y", "b": "right.y"}}
    flow.add(definition([ROWS], left=left, right=right, triple=graph("triple", "left.y"), z=join))
    flow.post("/load")
    firsts = [{500: -1, 5000: -2}.get(number, number) for number in range(10_000)]
    bodies = [json.dumps({"inputs": {"x": [[first, 0]]}}) for first in firsts]

    def kill_when_all_are_open():
        eventually(lambda: flow.summary()["open_transactions"] == 10_000)
        psutil.Process(flow.stage("left")["pids"][0]).kill()
        eventually(lambda: flow.stage("left")["restarts"])
        gate.touch()

    async def load_and_kill():
        posting = post_all(flow_server.address, f"{flow.path}/run", bodies)
        return (await asyncio.gather(posting, asyncio.to_thread(kill_when_all_are_open)))[0]

    errors = {}
    for first, answer in zip(firsts, asyncio.run(load_and_kill()), strict=True):
        if "outputs" in answer:
            assert answer["outputs"] == {"y": [[4 * first + 1, 1]]}
        else:
            errors[first] = answer["code"], answer["detail"].partition(":")[0]
    assert errors.pop(-1) == ("function_failed", "Stage 'right'")
    assert errors.pop(-2) == ("function_crashed", "Stage 'right'")
    assert list(errors.values()) == [("function_crashed", "Stage 'left'")]
    eventually(lambda: flow.summary()["open_transactions"] == 0)


def test_queues_of_one_message_do_not_deadlock_a_stream_joined_with_its_own_gathering(
    flow, flow_server
):
    flow.add(
        definition(
            [COUNT],
            {"queue": {"depth": 1}},
            parts=counter(),
            doubled=graph("double", "parts.y", batch={"size": 3, "timeout_seconds": 0.002}),
            whole={"function": "merge", "inputs": {"y": "doubled.y"}},
            z={"graph": "add", "inputs": {"a": "parts.y", "b": "whole.y"}},
        )
    )
    counts = [number % 12 for number in range(48)]
    bodies = [json.dumps({"inputs": {"n": count}}) for count in counts]
    answers = asyncio.run(post_all(flow_server.address, f"{flow.path}/run", bodies))
    for count, answer in zip(counts, answers, strict=True):
        rows = [[part + 2 * row] * 2 for part in range(count) for row in range(count)]
        assert answer["outputs"].get("y", []) == rows
