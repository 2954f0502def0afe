"""Spells a forest out as look-ups, for an engine that has no kernel for it."""

from app.compiler.builder import Builder
from app.compiler.dtypes import INT64
from app.compiler.graph import Node
from app.compiler.primitives.forest import Forest
from app.compiler.primitives.indexing import Addressing, Gather


def unroll_forest(b: Builder, node: Node) -> Node | None:
    if not isinstance(forest := node.primitive, Forest):
        return None
    x, features, thresholds, children, values = node.inputs
    shape = (x.shape[0], forest.trees)
    of_node, of_row = (Gather(Addressing(shape, follows)) for follows in ((None,), (0, None)))
    at = b.expand(b.iota(forest.trees), shape)
    for _ in range(forest.depth):
        feature, threshold, child = (
            b.add(of_node, table, at) for table in (features, thresholds, children)
        )
        above = b.map("lt", threshold, b.add(of_row, x, feature))
        at = b.map("add", child, b.cast(above, INT64))
    of_leaf = Gather(Addressing((*shape, node.shape[1]), (None, 2)))
    reached = b.add(of_leaf, values, b.reshape(at, (*shape, 1)))
    return b.squeeze(b.reduce("add", reached, [1]), [1])
