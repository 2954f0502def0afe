import json

import pytest

from app.compiler.signature import Signature, TensorSpec
from app.errors import NotFoundError
from app.flow.definition import parse
from app.flow.errors import FlowError
from app.flow.flatten import Source, flatten
from app.flow.placement import place
from app.flow.plan import GraphUse
from tests.flow.client import ROWS, definition, function, graph
from tests.flow.conftest import FUNCTIONS
from tests.flow.machines import cluster_of

GRAPHS = {"two": ("float32", ("N", 2)), "three": ("float32", ("N", 3)), "ints": ("int64", ("N", 2))}


class Library:
    functions_dir = str(FUNCTIONS)

    def __init__(self, flows):
        self.flows = flows

    def graph(self, target):
        if target.graph not in GRAPHS:
            raise NotFoundError(f"no graph {target.graph}")
        x, y = ((TensorSpec(port, *GRAPHS[target.graph]),) for port in "xy")
        return GraphUse(
            target.graph,
            target.graph,
            1,
            Signature(x, y),
            True,
            target.options.get("device", "auto"),
        )

    def flow(self, name, number=None):
        return Source(name, parse(json.dumps(self.flows[name]).encode()), {})


def planned(main, cluster=None, on_host=False, **flows):
    library = Library({"main": main} | flows)
    source = library.flow("main")
    plan = flatten(source, library)
    return plan, place(
        plan, source.definition.deployment, cluster or cluster_of(0), on_host=on_host
    )


def refusal(main, **flows):
    with pytest.raises(FlowError) as caught:
        planned(main, **flows)
    return caught.value.detail


def nested(name, source="x"):
    return {"flow": name, "inputs": {"x": source}}


def test_nested_flows_become_one_list_of_stages_with_scoped_names():
    inner = definition(b=graph("two", "a.y"), a=graph("two"), fields={"outputs": {"y": "b.y"}})
    plan, placement = planned(
        definition(one=nested("inner"), two=nested("inner", "one.y")), inner=inner
    )
    assert {stage.name: stage.inputs["x"] for stage in plan.stages} == {
        "one/a": ".x",
        "one/b": "one/a.y",
        "two/a": "one/b.y",
        "two/b": "two/a.y",
    }
    assert plan.signature.inputs == (TensorSpec("x", "float32", ("N", 2)),)
    assert [len(group) for group in placement.groups(plan)] == [4]


def test_every_problem_is_reported_with_its_stage_and_port():
    lines = refusal(
        definition(
            a=graph("two"),
            shape=graph("three", "a.y"),
            kind=graph("ints", "a.y"),
            port=graph("two", "a.z"),
            absent=graph("nothing"),
            innocent=graph("two", "absent.y"),
            extra={"graph": "two", "inputs": {"w": "x"}},
        )
    ).splitlines()
    assert sorted(lines) == [
        "Stage 'absent': no graph nothing",
        "Stage 'extra', input 'w': there is no such input. It takes ['x'].",
        "Stage 'extra', input 'x': nothing is connected to it.",
        "Stage 'kind', input 'x': it takes int64 [N, 2], but 'a.y' is float32 [N, 2].",
        "Stage 'port', input 'x': 'a' has no output 'z'. It has ['y'].",
        "Stage 'shape', input 'x': it takes float32 [N, 3], but 'a.y' is float32 [N, 2].",
    ]


@pytest.mark.parametrize(
    ("flow", "words"),
    [
        (definition(a=graph("two", "b.y"), b=graph("two", "a.y")), "stages form a cycle"),
        (definition(a=nested("main")), "flows form a cycle: main -> main"),
        (definition(a=graph("two"), b=graph("ints")), "'b', input 'x': it takes int64"),
        (definition(a=function("moody")), "The input 'x': its type is unknown"),
        (definition([ROWS], a=function("moody", outputs=["y"])), "output 'y': its type is unknown"),
        (definition([ROWS | {"dtype": "float"}], a=graph("two")), "'float' is not a type"),
        (definition(a=graph("two", params={"k": 1})), "a graph takes no 'params'"),
        (definition(a=graph("two", flow="b")), "exactly one of"),
        (definition(a=graph("two", instance=2)), "Stage 'a': Object contains unknown field"),
        (definition(a=graph("two", batch={})), "either size or window_seconds"),
        (definition(a=graph("two", batch={"size": 2, "stride": 3})), "stride is at most"),
        (definition([ROWS], a=graph("two", batch={"size": 2, "mode": "stack"})), "a batch of"),
        (definition([ROWS], a=function("x") | {"function": "../x.y"}), "module.name"),
        (definition([ROWS], a=function("x") | {"function": "os.system"}), "has no os.py"),
        (definition(a={"function": "tokenizer", "inputs": {"text": "x"}}), "tokenizer.json"),
    ],
)
def test_a_faulty_definition_is_refused_with_its_cause(flow, words):
    assert words in refusal(flow)


def test_a_definition_may_have_a_byte_order_mark_but_no_key_twice():
    text = json.dumps(definition(a=graph("two")), indent=1).replace("\n", "\r\n").encode()
    assert parse(b"\xef\xbb\xbf" + text) == parse(text)
    with pytest.raises(FlowError, match="'a' is given twice"):
        parse(b'{"nodes": {"a": {}, "a": {}}}')


@pytest.mark.parametrize(("invoking", "deepest"), [(False, 16), (True, 4)])
def test_nesting_is_limited(invoking, deepest):
    def level(inner):
        invoker = function("moody", invokes={"k": {"flow": inner}})
        return definition([ROWS], a=invoker if invoking else nested(inner))

    flows = {f"f{depth}": level(f"f{depth - 1}") for depth in range(1, deepest + 1)}
    flows["f0"] = definition(a=graph("two"))
    plan, _ = planned(level(f"f{deepest - 1}"), **flows)
    assert list(plan.all_stages())[-1].name.count("a/") == deepest
    assert f"{deepest} deep at most" in refusal(level(f"f{deepest}"), **flows)


def test_a_flow_that_doubles_at_each_level_is_refused_before_it_is_expanded():
    flows = {f"f{n}": definition(a=nested(f"f{n - 1}"), b=nested(f"f{n - 1}")) for n in range(16)}
    flows["f0"] = definition(a=graph("two"))
    assert "up to 512 stages" in refusal(definition(a=nested("f15")), **flows)
