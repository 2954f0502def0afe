"""A function may send the optional inputs of a graph that it invokes."""

from tests.flow.client import definition, function
from tests.small_models import text_model

SCALE = text_model("g (float[N] x, float[2] k = {10, 20}) => (float[N] y) { y = Mul(x, k) }")
VECTOR = {"name": "x", "dtype": "float32", "shape": [-1]}


def test_optional_input_applies_to_its_own_invocation(flow, flow_server):
    flow_server.graph("optional-factor").add(SCALE)
    stage = function("invoke_with_factors", invokes={"scale": {"graph": "optional-factor"}})
    flow.add(definition([VECTOR], a=stage))
    for _ in range(2):
        assert flow.run(x=[2, 3])["y"] == [4, 9, 20, 60, -4, -9]
    assert flow.stage("a/scale")["runs"] == 6
    response = flow.post("/run", json={"inputs": {"x": [1, 2, 3]}})
    assert "'k' must have the shape [2]" in response.json()["detail"]
