import io
import json
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import pytest

from tests.live_server import expect_problem
from tests.small_models import LOOKUP, SUM_AND_QUOTIENT, identity, scale, text_model


@pytest.fixture(scope="module")
def double(server):
    graph = server.graph("double")
    graph.add(scale(2))
    return graph


def saved(save, *arrays, **named):
    content = io.BytesIO()
    save(content, *arrays, **named)
    return content.getvalue()


def loaded(response):
    assert response.status_code == 200, response.text
    with np.load(io.BytesIO(response.content)) as archive:
        return {name: archive[name].tolist() for name in archive}


@pytest.mark.parametrize(
    "body",
    [
        b'\xef\xbb\xbf{\r\n"inputs": {"x": [[1.0, 2]]}\r\n}\r\n',
        b'{"inputs": {"x": {"shape": [1, 2], "data": [1, 2]}}}',
        b'{"inputs": {"x": {"shape": [1.0, 2.0], "data": [1, 2]}}, "priority": 1.0}',
    ],
)
def test_json_as_people_send_it_runs(double, body):
    headers = {"content-type": "application/x-www-form-urlencoded"}
    assert double.post("/run", content=body, headers=headers).json() == {"outputs": {"y": [[2, 4]]}}


@pytest.mark.parametrize(
    ("inputs", "code", "words"),
    [
        ({"z": [[1, 2]]}, "unknown_input", ["'x'", "'z'"]),
        ({}, "missing_input", ["'x'"]),
        ({"x": [[1, 2, 3]]}, "invalid_shape", ["[N, 2]", "[1, 3]"]),
        ({"x": [1, 2]}, "invalid_shape", ["[N, 2]", "[2]"]),
        ({"x": [["a", "b"]]}, "invalid_input", ["float32", "'a'"]),
        ({"x": [[1, 2], [3]]}, "invalid_input", ["equal length"]),
        ({"x": [[1e39, 0]]}, "invalid_input", ["float32", "1e+39"]),
    ],
)
def test_a_wrong_input_is_told_what_was_expected_and_what_came(double, inputs, code, words):
    expect_problem(double.try_run(**inputs), 400, code, *words)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[1]",
        b'{"x": [[1, 2]]}',
        b"PKbroken",
        b"\xff",
        b"[" * 100_000,
        rb'{"inputs": {"\ud800": 1}}',
    ],
    ids=range(8),
)
def test_a_malformed_body_is_refused(double, body):
    expect_problem(double.post("/run", content=body), 400, "invalid_body")


def test_an_empty_batch_gives_an_empty_answer(double):
    assert double.run(x=[]) == {"y": []}


def test_numpy_files_of_any_order_and_endianness_are_answered_in_kind(double):
    x = np.asfortranarray(np.array([[1, 2], [3, 4]], ">f4"))
    for body in (saved(np.savez, x=x), saved(np.savez_compressed, x=x), saved(np.save, x)):
        assert loaded(double.post("/run", content=body)) == {"y": [[2, 4], [6, 8]]}
    as_json = double.post("/run", content=body, headers={"accept": "application/json"})
    assert as_json.json() == {"outputs": {"y": [[2, 4], [6, 8]]}}


def test_an_npz_of_the_wrong_type_or_with_a_pickle_is_refused(double):
    response = double.post("/run", content=saved(np.savez, x=np.ones((1, 2))))
    expect_problem(response, 400, "invalid_datatype", "float32", "float64")
    response = double.post("/run", content=saved(np.savez, x=np.array([{}], object)))
    expect_problem(response, 400, "invalid_body", "pickle")


def test_large_tensors_go_both_ways(double):
    x = np.random.default_rng(0).standard_normal((50_000, 2), np.float32)
    np.testing.assert_array_equal(np.array(double.run(x=x.tolist())["y"], np.float32), 2 * x)


def test_non_finite_numbers_keep_the_answer_valid_json(graph):
    graph.add(SUM_AND_QUOTIENT)
    body = '{"inputs": {"a": [0, 1, -Infinity, 4], "b": [0, 0, 1, 2]}, "outputs": ["quotient"]}'
    answer = json.loads(graph.post("/run", content=body).text, parse_constant=pytest.fail)
    assert answer == {"outputs": {"quotient": ["NaN", "Infinity", "-Infinity", 2]}}
    expect_problem(graph.post("/run?outputs=rest", content=body), 400, "invalid_input", "'sum'")


@pytest.mark.parametrize(
    ("element_type", "dtype", "values"),
    [
        ("bfloat16", ml_dtypes.bfloat16, [1.5]),
        ("uint64", np.uint64, [2**64 - 1]),
        ("bool", bool, [True, False]),
        ("string", str, ["a b", "日本"]),
    ],
)
def test_other_types_go_through_json_and_npz(graph, element_type, dtype, values):
    graph.add(identity(element_type))
    assert graph.run(x=values) == {"y": values}
    body = saved(np.savez, x=np.array(values, dtype))
    assert loaded(graph.post("/run", content=body)) == {"y": values}


def test_tensor_names_may_be_anything(graph):
    model = onnx.parser.parse_model(scale().decode())
    model.graph.input[0].name = model.graph.node[0].input[0] = "in/put 入[0]"
    model.graph.output[0].name = model.graph.node[0].output[0] = "file"
    graph.add(model.SerializeToString())
    assert graph.run(**{"in/put 入[0]": [[1, 2]]}) == {"file": [[2, 4]]}
    body = saved(np.savez, **{"in/put 入[0]": np.ones((1, 2), np.float32)})
    assert loaded(graph.post("/run", content=body)) == {"file": [[2, 2]]}


def test_a_classifiers_map_comes_back_as_objects(graph):
    zip_map = """g (float[N, 2] x) => (seq(map(int64, float)) p) {
        p = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 7]>(x)
    }"""
    graph.add(text_model(zip_map))
    assert graph.run(x=[[0.25, 0.75]]) == {"p": [{"3": 0.25, "7": 0.75}]}


def test_concurrent_callers_each_get_their_own_answer_or_error(graph):
    graph.add(LOOKUP)
    indices = [[n % 4] * (1 + n % 3) for n in range(200)]
    with ThreadPoolExecutor(16) as pool:
        responses = pool.map(lambda i: graph.try_run(i=i), indices)
    for i, response in zip(indices, responses, strict=True):
        if i[0] == 3:
            assert response.status_code == 400
        else:
            assert response.json() == {"outputs": {"y": [10 * (i[0] + 1)] * len(i)}}
