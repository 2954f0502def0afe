"""Runs the passes in order."""

from collections.abc import Callable, Mapping

from app.compiler.builder import Builder
from app.compiler.graph import Graph, Node
from app.compiler.passes import algebra, attention, composites
from app.compiler.timing import PassLog

Rule = Callable[[Builder, Node], Node | None]
"""Gives a node with the same values, or None if it does not apply."""

PASSES: dict[str, tuple[Rule, ...]] = {
    "simplify": (algebra.drop_neutral, algebra.restore_batch_axes, algebra.fold_padding),
    "fold_batch_norm": (algebra.fold_scale, algebra.fold_bias),
    "recognize_gelu": (composites.gelu,),
    "recognize_normalization": (composites.normalization, composites.softmax),
    "recognize_attention": (attention.attention, attention.grouped_attention),
}


def optimize(
    graph: Graph, builder: Builder, log: PassLog, passes: Mapping[str, tuple[Rule, ...]]
) -> None:
    nodes = graph.nodes()
    for name, rules in passes.items():
        with log.step(name) as effect:
            effect.rewrites = _rewrite(graph, nodes, builder, rules)
            if effect.rewrites:
                nodes = graph.nodes()
            effect.nodes_after = len(nodes)


def _rewrite(graph: Graph, nodes: list[Node], builder: Builder, rules: tuple[Rule, ...]) -> int:
    """Visit inputs before their users, and each replacement at once. Returns their number."""
    worklist, count = nodes[::-1], 0
    while worklist:
        node = worklist.pop()
        builder.origins = node.origins
        for rule in () if node.is_dead else rules:
            new = rule(builder, node)
            if new is not None and new is not node:
                graph.replace(node, new)
                worklist.append(new)
                count += 1
                break
    return count
