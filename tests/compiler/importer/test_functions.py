"""Functions that a model defines at another opset than its own."""

import numpy as np
import pytest

from tests.oracle import parse, run


@pytest.mark.parametrize(
    ("arguments", "body", "expected"),
    [
        ("negated, w", "c = Mul(a, b)", [[-3, -8]]),
        ("x, x", "c = ReduceMax<axes=[1]>(a)", [[2]]),
    ],
    ids=["same_revision", "axes_became_an_input"],
)
def test_function_keeps_the_meaning_of_its_own_opset(arguments, body, expected):
    text = f"""<ir_version: 8, opset_import: ["" : 18, "local" : 1]>
        g (float[1, 2] x) => (float[1, N] y) {{ negated = Neg(x)  y = local.F({arguments}) }}
        <domain: "local", opset_import: ["" : 16]>
        F (a, b) => (c) {{ {body} }}"""
    model = parse(text, w=np.float32([3, 4]))
    assert run(model, {"x": np.float32([[1, 2]])})["y"].tolist() == expected
