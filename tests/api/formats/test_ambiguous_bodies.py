"""Bodies that a lax parser would resolve silently: duplicate names, and strings for numbers."""

import io
import json
import zipfile

import numpy as np
import pytest

from api.formats import flow_bodies, run_body, variable_body
from api.protocol import requests
from api.wire import SizeLimit
from app.compiler.signature import Signature, TensorSpec
from app.errors import GraphkilnError
from app.workers.tensors import value_of
from tests.small_models import scale

LIMIT = SizeLimit(1 << 20, "the test's limit")
NAMES = ("x", "x:0", "x\0y")
SIGNATURE = Signature(tuple(TensorSpec(name, "float32", None) for name in NAMES), ())
INFER_INPUT = '{"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}'
BLOCK = json.dumps([1] * 300)

PARSERS = {
    "run": lambda body: run_body.read_request(body, SIGNATURE, LIMIT).inputs,
    "feed": lambda body: flow_bodies.read_json_feed(body, SIGNATURE)[1],
    "infer": lambda body: requests.read_request(body, None, SIGNATURE)[1].inputs,
    "variables": lambda body: variable_body.read_several(body, LIMIT, {}),
}


@pytest.fixture(params=[("", 0), ("", 10_000), ("\ufeff", 0)], ids=["small", "large", "bom"])
def parse(request):
    """Parses by each of the three JSON parsers in turn."""
    prefix, padding = request.param
    return lambda kind, text: PARSERS[kind]((prefix + text + " " * padding).encode())


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("run", '{"inputs": {"x": [1], "x": [2]}}'),
        ("run", '{"inputs": {"x": [1], "\\u0078"\n: [2]}}'),
        ("run", '{"inputs": {"x:0": [1], "x\\u003a0": [2]}}'),
        ("run", f'{{"inputs": {{"x": {BLOCK}, "x": {BLOCK}}}}}'),
        ("run", '{"inputs": {"x": [1]}, "inputs": {"x": [2]}}'),
        ("run", '{"inputs": {"x": {"shape": [1], "data": [1], "data": [2]}}}'),
        ("run", '{"priority": 1, "inputs": {"x": NaN}, "priority": 2}'),
        ("feed", '{"inputs": {"x": [1], "x": [2]}}'),
        ("infer", f'{{"inputs": [{INFER_INPUT}, {INFER_INPUT}]}}'),
        ("infer", f'{{"inputs": [{INFER_INPUT[:-1]}, "data": [2]}}]}}'),
        ("variables", '{"variables": {"v": {"data": 1}, "v": {"data": 2}}}'),
    ],
    ids=range(11),
)
def test_duplicate_name_is_refused(parse, kind, text):
    with pytest.raises(GraphkilnError, match="twice"):
        parse(kind, text)


def test_distinct_keys_with_colons_or_escapes_are_accepted(parse):
    text = json.dumps({"inputs": dict(zip(NAMES, (1, 2, 3), strict=True)), "stream": '":'})
    assert [value_of(tensor).item() for tensor in parse("run", text)] == [1, 2, 3]


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("run", '{"inputs": {"x": {"shape": ["2"], "data": [1, 2]}}}'),
        ("run", '{"inputs": {"x": {"region": "r", "offset": "64"}}}'),
        ("run", '{"inputs": {"x": [[1, 2], [3, "4"]]}}'),
        ("run", '{"inputs": {"x": "1.5"}}'),
        ("run", f'{{"inputs": {{"x": {BLOCK[:-1]}, "1"]}}}}'),
        ("run", '{"priority": "2"}'),
        ("run", '{"priority": 1.5}'),
        ("run", '{"sequence_end": "true"}'),
        ("feed", '{"timeout_seconds": "2"}'),
        ("infer", f'{{"inputs": [{INFER_INPUT.replace("[1],", "[true],")}]}}'),
        ("variables", '{"variables": {"v": {"shape": ["2"]}}}'),
    ],
    ids=range(11),
)
def test_value_of_another_json_type_is_refused(parse, kind, text):
    with pytest.raises(GraphkilnError, match=r"got `(str|float|bool)`|got the string"):
        parse(kind, text)


def test_integral_float_is_a_size_and_negative_zero_keeps_its_sign(parse):
    (tensor,) = parse("run", '{"inputs": {"x": {"shape": [2.0], "data": [-0.0, 0.0]}}}')
    assert np.signbit(value_of(tensor)).tolist() == [True, False]


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("second_name", ["x.npy", "x"])
def test_duplicate_npz_entry_is_refused(second_name):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name in ("x.npy", second_name):
            with archive.open(name, "w") as file:
                np.save(file, np.float32(1))
    with pytest.raises(GraphkilnError, match="'x' twice"):
        PARSERS["run"](content.getvalue())


def test_integer_map_keys_are_exact_and_never_merge():
    spec = TensorSpec("m", "map(int64,float32)", None)
    assert value_of(run_body.read_input(spec, {str(2**53 + 1): 1, "-2": 3})) == {
        2**53 + 1: 1,
        -2: 3,
    }
    with pytest.raises(GraphkilnError, match="'01'"):
        run_body.read_input(spec, {"1": 1, "01": 2})


def test_management_documents_refuse_duplicate_keys_and_strings_as_numbers(graph):
    graph.add(scale(), compile=False)
    options = '{"max_variants": 1, "max_variants": 2}'
    refusals = [
        graph.post("/prune", content='{"keep": 9, "keep": 1}'),
        graph.http.patch(graph.path, content=f'{{"options": {options}}}'),
        graph.http.put(graph.path, files={"model": scale()}, data={"options": options}),
    ]
    assert all(reply.is_client_error and "twice" in reply.text for reply in refusals)
    assert "not a string" in graph.post("/prune", json={"keep": "2"}).text
    assert graph.post("/prune", json={"keep": 2.0}).status_code == 200
