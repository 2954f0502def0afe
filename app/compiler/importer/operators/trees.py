"""Tree ensembles, as scikit-learn, XGBoost and LightGBM are converted to."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from app.compiler.builder import Builder, UnsupportedError
from app.compiler.dtypes import FLOAT32, INT64, Array
from app.compiler.graph import Node
from app.compiler.guards import at_least
from app.compiler.importer.operators.indexing import take
from app.compiler.importer.operators.reductions import position_of
from app.compiler.importer.registry import Call, extension
from app.compiler.primitives.forest import Forest
from app.compiler.primitives.reductions import Softmax

_ML = "ai.onnx.ml"
_BELOW, _ABOVE = ("BRANCH_LEQ", "BRANCH_LT"), ("BRANCH_GTE", "BRANCH_GT")
_MOST_DEPTH = 256
_MOST_VALUES_PER_WEIGHT = 128
"""Each node gets a value for every column, though a leaf may name only one."""

_NODE_FIELDS = (
    *("treeids", "nodeids", "featureids", "modes", "values", "truenodeids", "falsenodeids"),
    *("missing_value_tracks_true", "hitrates"),
)
_LEAF_FIELDS = ("treeids", "nodeids", "ids", "weights")


def _attributes(prefix: str) -> dict[str, Any]:
    names = [f"nodes_{name}" for name in _NODE_FIELDS] + [f"{prefix}_{n}" for n in _LEAF_FIELDS]
    return {**{name: [] for name in names}, "base_values": [], "post_transform": "NONE"}


class _Nodes:
    """The nodes of all trees, in the order of the attributes."""

    def __init__(self, call: Call) -> None:
        trees, ids, self.features, modes, values, true, false = np.broadcast_arrays(
            *(np.array(call.get(f"nodes_{name}")) for name in _NODE_FIELDS[:7])
        )
        self.is_leaf, self.trees = modes == "LEAF", trees
        if not (np.isin(modes, _BELOW + _ABOVE) & np.isfinite(values) | self.is_leaf).all():
            raise UnsupportedError("a branch tests for equality, or has no finite threshold")
        keys = _keys(trees, ids)
        self._keys, self._places = np.unique(keys, return_index=True)
        self.roots = np.flatnonzero(np.diff(trees, prepend=-1))
        if len(self._keys) < len(keys) or len(self.roots) > len(np.unique(trees)):
            raise ValueError("the nodes are not listed tree by tree, each once")
        # Every test becomes `x > t` or `-x > t`, whichever sends NaN the right way by failing.
        nan_is_true = np.array(call.get("nodes_missing_value_tracks_true") or 0) != 0
        self.negated = np.isin(modes, _BELOW) != nan_is_true
        inclusive = np.isin(modes, ("BRANCH_LEQ", "BRANCH_GTE")) != nan_is_true
        limits = np.where(self.negated, -values, values).astype(FLOAT32)
        self.thresholds = np.where(inclusive, np.nextafter(limits, -np.inf), limits)
        self.branches = np.where(nan_is_true, (true, false), (false, true)).T

    def find(self, trees: Array, ids: Array) -> Array:
        keys = _keys(trees, ids)
        found = np.searchsorted(self._keys, keys)
        if (self._keys[found] != keys).any():
            raise LookupError("a node that is referred to does not exist")
        return np.asarray(self._places[found])

    def levels(self) -> list[Array]:
        """The roots, then the two children of each branch of the level before."""
        levels, left = [self.roots], len(self.trees) - len(self.roots)
        while len(parents := levels[-1][~self.is_leaf[levels[-1]]]):
            levels.append(self.find(self.trees[parents, None], self.branches[parents]).ravel())
            left -= len(levels[-1])
            if left < 0 or len(levels) > _MOST_DEPTH:
                raise UnsupportedError("its trees share nodes, or are too deep")
        return levels


def _keys(trees: Array, ids: Array) -> Array:
    if ((trees | ids) >> 31).any():
        raise ValueError("an id is negative or too large")
    return np.asarray(trees << 32 | ids)


def _leaf_values(call: Call, prefix: str, nodes: _Nodes, columns: int) -> tuple[Array, Array]:
    """[node, column], and which of those are given."""
    trees, ids, targets, weights = (np.array(call.get(f"{prefix}_{n}")) for n in _LEAF_FIELDS)
    if len(nodes.trees) * columns > _MOST_VALUES_PER_WEIGHT * len(weights) or targets.min() < 0:
        raise UnsupportedError("its leaves name too few of its columns")
    values, given = (np.zeros((len(nodes.trees), columns), kind) for kind in (FLOAT32, bool))
    places = nodes.find(trees, ids), targets
    values[places], given[places] = weights, True
    if given.sum() < len(weights):
        raise UnsupportedError("a leaf has several weights for one column")
    return values, given


def _sums(b: Builder, x: Node, nodes: _Nodes, values: Array) -> Node:
    if x.dtype != FLOAT32 or x.rank != 2:
        raise UnsupportedError("its input is not a matrix of float32")
    levels = nodes.levels()
    order = np.concatenate(levels)
    is_branch = ~nodes.is_leaf[order]
    features, negated = nodes.features[order] * is_branch, nodes.negated[order] & is_branch
    if features.min() < 0:
        raise ValueError("a feature's number is negative")
    width = int(features.max()) + 1
    b.sizes.require("the rows have {} features, and the trees read {}", at_least(x.shape[1], width))
    x = b.slice(x, 1, 0, width)
    if (negated == is_branch).all():
        x = b.map("neg", x)
    elif negated.any():
        x, features = b.concat([x, b.map("neg", x)], 1), features + width * negated
    children = len(nodes.roots) + 2 * np.cumsum(is_branch) - 2
    tables = (
        features,
        np.where(is_branch, nodes.thresholds[order], np.inf).astype(FLOAT32),
        np.where(is_branch, children, np.arange(len(order))),
        values[order],
    )
    return b.add(Forest(len(nodes.roots), len(levels) - 1), x, *map(b.constant, tables))


def _with_base(b: Builder, call: Call, sums: Node) -> Node:
    if not (base := call.get("base_values")):
        return sums
    if len(base) != sums.shape[1]:
        raise UnsupportedError("it does not have one base value for each column")
    return b.map("add", sums, b.constant(np.array(base, FLOAT32)))


def _transformed(b: Builder, call: Call, scores: Node) -> Node:
    match call.get("post_transform"):
        case "NONE":
            return scores
        case "LOGISTIC" if scores.shape[1] != 1:
            return b.map("sigmoid", scores)
        case "SOFTMAX" if scores.shape[1] != 1:
            return b.add(Softmax((1,)), scores)
    raise UnsupportedError("native code does not have its post_transform")


@extension(
    _ML, "TreeEnsembleRegressor", n_targets=0, aggregate_function="SUM", **_attributes("target")
)
def regressor(b: Builder, call: Call) -> Node:
    nodes, how = _Nodes(call), call.get("aggregate_function")
    if how not in ("SUM", "AVERAGE"):
        raise UnsupportedError("it does not add its trees up")
    sums = _sums(b, call[0], nodes, _leaf_values(call, "target", nodes, call.get("n_targets"))[0])
    sums = b.map("div", sums, len(nodes.roots) if how == "AVERAGE" else 1)
    return _transformed(b, call, _with_base(b, call, sums))


@extension(_ML, "TreeEnsembleClassifier", classlabels_int64s=[], **_attributes("class"))
def classifier(b: Builder, call: Call) -> Sequence[Node]:
    """ONNX says little about two classes, so only the forms that converters write are native."""
    nodes, labels = _Nodes(call), b.constant(np.array(call.get("classlabels_int64s"), INT64))
    classes = len(call.get("classlabels_int64s"))
    if classes < 2 or (classes == 2 and any(call.get("class_ids"))):
        raise UnsupportedError("it has one class, or weights for the second of two")
    values, given = _leaf_values(call, "class", nodes, classes if classes > 2 else 1)
    scores = _with_base(b, call, _sums(b, call[0], nodes, values))
    if classes == 2:
        chosen, scores = _two_classes(b, call, scores, is_share=values.min() >= 0)
    else:
        always = np.logical_and.reduceat(given | ~nodes.is_leaf[:, None], nodes.roots).any(axis=0)
        if not (call.get("base_values") or always.all()):
            raise UnsupportedError("a class may get no score")
        chosen = position_of(b, "max", scores, 1, last=False)
    return take(b, labels, b.squeeze(chosen, [1]), 0), _transformed(b, call, scores)


def _two_classes(b: Builder, call: Call, score: Node, is_share: bool) -> tuple[Node, Node]:
    """From the second class's share of the votes or its log odds: the class, and both scores."""
    if call.get("post_transform") != ("NONE" if is_share else "LOGISTIC"):
        raise UnsupportedError("its score for two classes is neither a share nor log odds")
    other = b.map("sub", int(is_share), score)
    return b.cast(b.map("lt", is_share / 2, score), INT64), b.concat([other, score], 1)
