"""The type that a variable gets from JSON that has no dtype."""

import json

import pytest

from tests.live_server import expect_problem


def read_variable(session, name):
    value = session.get(f"/variables/{name}/data").json()
    return value["dtype"], value["data"]


def test_update_without_dtype_keeps_the_type(session):
    session.put("/variables/v", dtype="int64", data=[1]).raise_for_status()
    session.put("/variables/v", data=[16777219]).raise_for_status()
    assert read_variable(session, "v") == ("int64", [16777219])
    expect_problem(session.put("/variables/v", data=[1.5]), 400, "invalid_input", "int64")
    body = json.dumps({"variables": {"v": {"shape": [2]}, "w": {"data": [1]}}})
    session.send("PATCH", "/variables", body).raise_for_status()
    assert read_variable(session, "v") == ("int64", [0, 0])
    assert read_variable(session, "w") == ("float32", [1])
    session.put("/variables/v", dtype="float64", data=[0.1]).raise_for_status()
    assert read_variable(session, "v") == ("float64", [0.1])


@pytest.mark.parametrize("data", [16777217, [[1, -16777219]], [2**53 + 1], [16777219] * 2000])
def test_new_variable_without_dtype_never_rounds_integers(session, data):
    expect_problem(session.put("/variables/v", data=data), 400, "invalid_input", "dtype")
    assert session.put("/variables/v", dtype="float32", data=data).status_code == 201
    assert session.put("/variables/w", data=[2**40, 3]).status_code == 201
