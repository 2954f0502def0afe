"""Finds the sequences that a Loop's body only appends to, as PyTorch exports `list.append`."""

from collections import Counter
from collections.abc import Iterable

from onnx import GraphProto


def bypass_appends(body: GraphProto, reads: Iterable[str]) -> frozenset[str]:
    """Make the body give the new element in place of each such sequence, so no sequence is copied.

    `reads` has each name once for each time that a node reads it. Returns those sequences' inputs.
    """
    counts = Counter(reads) + Counter(value.name for value in body.output)
    makers = {node.output[0]: node for node in body.node if node.output}
    found = []
    for before, after in zip(body.input[2:], body.output[1:], strict=False):
        node = makers.get(after.name)
        if node is None or (node.op_type, node.domain, len(node.input)) != (
            "SequenceInsert",
            "",
            2,
        ):
            continue
        if node.input[0] == before.name and counts[before.name] == counts[after.name] == 1:
            node.op_type = "Identity"
            del node.input[0]
            found.append(before.name)
    return frozenset(found)
