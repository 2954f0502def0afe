"""Checks for operators whose ONNX definition accepts inputs that it computes wrongly.

A definition reads its indices with Gather, which counts a negative one from the end.
"""

from collections.abc import Mapping

from app.compiler.builder import Builder
from app.compiler.dtypes import INT64
from app.compiler.graph import Node
from app.compiler.importer.operators.indexing import check_indices
from app.compiler.importer.registry import Call, input_check
from app.compiler.sizes import Size


def _get_size(b: Builder, call: Call, index: int, axis: int) -> Size:
    if (rank := call[index].rank) <= axis:
        raise b.sizes.error(f"input {index} has {rank} axes, expected at least {axis + 1}")
    return call[index].shape[axis]


@input_check("RotaryEmbedding")
def check_positions(b: Builder, call: Call) -> Mapping[int, Node]:
    positions = call.optional(3)
    return {3: check_indices(b, positions, _get_size(b, call, 1, 0))} if positions else {}


@input_check("GroupedMatMul")
def check_groups(b: Builder, call: Call) -> Mapping[int, Node]:
    return {2: check_indices(b, call[2], _get_size(b, call, 1, 0))}


@input_check("NegativeLogLikelihoodLoss")
def check_targets(b: Builder, call: Call) -> Mapping[int, Node]:
    """The definition of SoftmaxCrossEntropyLoss uses this operator, so it is checked too."""
    targets, class_count = b.cast(call[1], INT64), _get_size(b, call, 0, 1)
    if "ignore_index" not in call.attributes:
        return {1: check_indices(b, targets, class_count)}
    is_ignored = b.map("eq", targets, call.get("ignore_index"))
    checked = check_indices(b, b.map("where", is_ignored, 0, targets), class_count)
    return {1: b.map("where", is_ignored, targets, checked)}


@input_check("Attention")
def check_attention(b: Builder, call: Call) -> Mapping[int, Node]:
    """The definition takes the square root of `scale`, and accepts any `nonpad_kv_seqlen`."""
    if call.get("scale", 0) < 0:
        raise b.sizes.error(f"scale={call.get('scale')} is negative")
    if (lengths := call.optional(6)) is None:
        return {}
    key_count = _get_size(b, call, 1, 2 if call[1].rank == 4 else 1)
    if call.optional(4):
        key_count += _get_size(b, call, 4, 2)
    return {6: check_indices(b, lengths, key_count + 1)}
