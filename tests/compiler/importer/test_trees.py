import numpy as np
import pytest
from onnx import TensorProto, helper

from app.compiler.passes.driver import PASSES
from app.compiler.passes.forests import unroll_forest
from app.errors import InputError
from tests.oracle import assert_close, compiled, oracle

FEATURES = 5
ORDERED = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT")


def ensemble(kind, columns, modes=ORDERED[:1], missing=(0,), lowest=0, trees=11, **attributes):
    """Uneven trees with scattered ids, whose thresholds the inputs often equal."""
    rng, nodes, leaves = np.random.default_rng(0), [], []

    def grow(tree, name, depth):
        if depth == 7 or rng.random() < 0.25:
            nodes.append((tree, name, 0, "LEAF", 0.0, 0, 0, 0))
            leaves.extend((tree, name, c, rng.uniform(lowest, 1 / trees)) for c in range(columns))
            return
        test = int(rng.integers(FEATURES)), str(rng.choice(modes)), float(rng.integers(-2, 3))
        nodes.append((tree, name, *test, 2 * name + 2, 2 * name + 1, int(rng.choice(missing))))
        for child in (1, 2):
            grow(tree, 2 * name + child, depth + 1)

    for tree in range(trees):
        grow(tree, 0, 0)
    prefix, outputs = ("class", ["label", "y"]) if kind == "Classifier" else ("target", ["y"])
    of_nodes = "treeids nodeids featureids modes values truenodeids falsenodeids"
    for start, names, rows in (
        ("nodes", f"{of_nodes} missing_value_tracks_true", nodes),
        (prefix, "treeids nodeids ids weights", leaves),
    ):
        for name, column in zip(names.split(), zip(*rows, strict=True), strict=True):
            attributes.setdefault(f"{start}_{name}", column)
    node = helper.make_node(
        f"TreeEnsemble{kind}", ["x"], outputs, domain="ai.onnx.ml", **attributes
    )
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", "features"])
    graph = helper.make_graph(
        [node], "g", [x], list(map(helper.make_empty_tensor_value_info, outputs))
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.ml", 3)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def matches(model, native=True):
    values = np.array([-np.inf, -2, -1, -0.5, -0.0, 0, 1e-45, 1, 2, np.inf, np.nan], np.float32)
    with compiled(model) as graph:
        for rows in (1, 150):
            inputs = {"x": np.random.default_rng(rows).choice(values, (rows, FEATURES + 1))}
            assert_close(graph.run(inputs), oracle(model)(inputs), 1e-6)
        assert bool(graph.program.summary().host_nodes) != native
        assert graph.program.batchable == native


@pytest.mark.parametrize(
    "settings",
    [
        {"columns": 1, "base_values": [0.5]},
        {"columns": 1, "missing": (1,), "trees": 8, "aggregate_function": "AVERAGE"},
        {"columns": 6, "modes": ORDERED, "missing": (0, 1), "post_transform": "LOGISTIC"},
        {"columns": 2, "trees": 17},
    ],
)
def test_a_regressor_follows_each_kind_of_branch(settings):
    matches(ensemble("Regressor", n_targets=settings["columns"], **settings))


@pytest.mark.parametrize(
    ("labels", "settings"),
    [
        ([7, 3, 5], {"columns": 3}),
        ([7, 3, 5], {"columns": 3, "base_values": [0.1, 0.0, -0.1], "post_transform": "SOFTMAX"}),
        ([7, 3], {"columns": 1}),
        ([7, 3], {"columns": 1, "base_values": [0.05]}),
        ([7, 3], {"columns": 1, "lowest": -0.1, "post_transform": "LOGISTIC"}),
        (
            [7, 3],
            {"columns": 1, "lowest": -0.1, "post_transform": "LOGISTIC", "base_values": [0.1]},
        ),
    ],
)
def test_a_classifier_gives_labels_and_scores(labels, settings):
    matches(ensemble("Classifier", classlabels_int64s=labels, **settings))


@pytest.mark.parametrize("settings", [{"modes": ("BRANCH_EQ",)}, {"aggregate_function": "MAX"}])
def test_other_ensembles_stay_on_the_host(settings):
    matches(ensemble("Regressor", 1, n_targets=1, **settings), native=False)


def test_a_forest_means_the_same_as_look_ups(monkeypatch):
    model = ensemble("Regressor", 2, ORDERED, (0, 1), n_targets=2)
    monkeypatch.setitem(PASSES, "unroll", (unroll_forest,))
    matches(model)


def test_rows_with_too_few_features_are_refused():
    refusal = pytest.raises(InputError, match="3 features, and the trees read 5")
    with compiled(ensemble("Regressor", 1, n_targets=1)) as graph, refusal:
        graph.run({"x": np.zeros((2, 3), np.float32)})
