"""Models that use a domain without importing it, or that spell the default domain "ai.onnx"."""

import numpy as np
import pytest

from app.errors import ModelError
from tests.oracle import compiled, parse, run

X = {"x": np.array([[4]], np.float32)}
INTERFACE = "g (float[1, 1] x) => (float[1, 1] y)"
SINGLE_LEAF = """n_targets=1, nodes_falsenodeids=[0], nodes_truenodeids=[0], nodes_featureids=[0],
    nodes_modes=["LEAF"], nodes_nodeids=[0], nodes_treeids=[0], nodes_values=[0.0],
    target_ids=[0], target_nodeids=[0], target_treeids=[0], target_weights=[3.0]"""


def build_model(imports, body, functions=""):
    return parse(
        f"<ir_version: 10, opset_import: [{imports}]> {INTERFACE} {{ {body} }} {functions}"
    )


def wrap_in_branch(operator):
    return f"""size = Size(x)  condition = Cast<to=9>(size)  y = If(condition) <
        then_branch = t () => (float[1, 1] a) {{ a = {operator}(x) }},
        else_branch = e () => (float[1, 1] b) {{ b = Neg(x) }}>"""


@pytest.mark.parametrize(
    ("imports", "body", "expected"),
    [
        ('"" : 21', "y = com.microsoft.Inverse(x)", 0.25),
        ('"" : 21', "y = ai.onnx.ml.Scaler<offset=[1.0], scale=[2.0]>(x)", 6),
        ('"" : 21', f"y = ai.onnx.ml.TreeEnsembleRegressor<{SINGLE_LEAF}>(x)", 3),
        ('"" : 21', wrap_in_branch("com.microsoft.Inverse"), 0.25),
        ('"ai.onnx.ml" : 1', "low = Constant<value_float=5.0>()  y = Clip(x, low)", 5),
        ('"ai.onnx" : 21', "y = ai.onnx.Det(x)", 4),
        ('"" : 21', wrap_in_branch("ai.onnx.Sqrt"), 2),
        ('"ai.onnx" : 21, "" : 6', "y = Clip<max=3.0>(x)", 3),
    ],
    ids=["microsoft", "ml", "deprecated", "subgraph", "default", "alias", "inner_alias", "twice"],
)
def test_known_domain_needs_no_import(imports, body, expected):
    assert run(build_model(imports, body), X)["y"].item() == expected


@pytest.mark.parametrize("function_imports", ['"" : 21', '"ai.onnx" : 21, "com.microsoft" : 1'])
@pytest.mark.parametrize("model_imports", ['"" : 21', '"ai.onnx" : 21, "local" : 1'])
def test_function_may_use_a_domain_that_the_model_does_not_import(model_imports, function_imports):
    function = f"""<domain: "local", opset_import: [{function_imports}]>
        F (a) => (c) {{ b = com.microsoft.Inverse(a)  c = ai.onnx.Sqrt(b) }}"""
    assert run(build_model(model_imports, "y = local.F(x)", function), X)["y"].item() == 0.5


def test_output_type_is_inferred_through_a_domain_that_is_not_imported():
    model = build_model('"" : 21', "y = ai.onnx.ml.Binarizer(x)")
    model.graph.output[0].ClearField("type")
    assert run(model, X)["y"].item() == 1


def test_unknown_domain_is_refused_by_name():
    model = build_model('"" : 21', "y = com.example.Inverse(x)")
    with pytest.raises(ModelError, match=r"com\.example"), compiled(model):
        pass
