"""The operators that ONNX Runtime's optimisers write into a model."""

from collections.abc import Sequence

from app.compiler.builder import Builder, UnsupportedError
from app.compiler.dtypes import FLOAT32, HALVES, INT32, is_float
from app.compiler.graph import Node
from app.compiler.guards import equal
from app.compiler.importer.operators.indexing import check_indices, take
from app.compiler.importer.operators.normalization import scaled
from app.compiler.importer.operators.products import matrix_product, transposed_product
from app.compiler.importer.registry import Call, extension
from app.compiler.primitives.reductions import Normalize, Softmax

_VENDOR = "com.microsoft"


def _plus(b: Builder, x: Node, *others: Node | None) -> Node:
    """Every importer here starts with this, since no schema has checked its types."""
    if not is_float(x.dtype):
        raise TypeError("its input is not a float")
    for other in filter(None, others):
        x = _require_same_shape(b, b.map("add", x, other), x)
    return x


def _require_same_shape(b: Builder, result: Node, x: Node) -> Node:
    """Return `result`. Raises UnsupportedError unless it has the shape of `x`."""
    shapes = (tuple(map(b.sizes.simplify, node.shape)) for node in (result, x))
    if len(set(shapes)) > 1:
        raise UnsupportedError(f"an operand broadcasts its input, {x.type}, to {result.type}")
    return result


def _gather_embeddings(b: Builder, table: Node, ids: Node) -> Node:
    return take(b, table, check_indices(b, ids, table.shape[0]), 0)


def _normalized(b: Builder, call: Call, x: Node, first: int = -1) -> Node:
    axes, centered = range(x.rank)[first:], "Simplified" not in call.op_type
    return b.add(Normalize(tuple(axes), call.get("epsilon"), centered), x)


@extension(_VENDOR, "Gelu", "BiasGelu", "FastGelu")
def gelu(b: Builder, call: Call) -> Node:
    if call.op_type == "Gelu" and call.optional(1):
        raise UnsupportedError("Gelu takes no bias")
    return b.map(
        "gelu_tanh" if call.op_type == "FastGelu" else "gelu", _plus(b, call[0], call.optional(1))
    )


@extension(_VENDOR, "QuickGelu", alpha=1.702)
def quick_gelu(b: Builder, call: Call) -> Node:
    x = _plus(b, call[0])
    return b.map("mul", x, b.map("sigmoid", b.map("mul", x, call.get("alpha"))))


@extension(_VENDOR, "FusedMatMul", alpha=1.0, transA=0, transB=0, transBatchA=0, transBatchB=0)
def fused_matmul(b: Builder, call: Call) -> Node:
    if call.get("transBatchA") or call.get("transBatchB"):
        raise UnsupportedError("it moves a batch axis")
    return b.map("mul", _plus(b, transposed_product(b, call)), call.get("alpha"))


@extension(
    "",
    "LayerNormalization",
    "SimplifiedLayerNormalization",
    computes=False,
    axis=-1,
    epsilon=1e-5,
    stash_type=1,
)
def layer_normalization(b: Builder, call: Call) -> Node:
    """In ONNX's own domain, also in the opsets that lack it. The result has the scale's type."""
    x, scale = _plus(b, call[0]), _plus(b, call[1])
    x = b.cast(x, FLOAT32) if x.dtype in HALVES else x
    y = scaled(b, _normalized(b, call, x, call.axis(x.rank)), scale, call.optional(2))
    return b.cast(_require_same_shape(b, y, x), scale.dtype)


@extension(_VENDOR, "SkipLayerNormalization", "SkipSimplifiedLayerNormalization", epsilon=1e-12)
def skip_normalization(b: Builder, call: Call) -> Sequence[Node]:
    if call.wants(1) or call.wants(2):
        raise UnsupportedError("native code does not give its statistics")
    shift, bias = (
        (None, call.optional(3)) if "Simplified" in call.op_type else map(call.optional, (3, 4))
    )
    total = _plus(b, call[0], bias, call[1])
    y = scaled(b, _normalized(b, call, total), call[2], shift)
    return y, y, y, total


@extension(_VENDOR, "EmbedLayerNormalization", epsilon=1e-12, mask_index_type=1)
def embed(b: Builder, call: Call) -> Sequence[Node]:
    tokens, segments, mask = call[0], call.optional(1), call.optional(7)
    batch, length = tokens.shape
    positions = call.optional(8) or b.iota(length)
    total = _plus(
        b, _gather_embeddings(b, call[2], tokens), _gather_embeddings(b, call[3], positions)
    )
    if segments or call.optional(4):  # without segment_ids, every token is in segment 0
        total = _plus(b, total, _gather_embeddings(b, call[4], segments or b.scalar(0, INT32)))
    lengths = b.full((batch,), 0, INT32)
    if mask is not None:
        for size, expected in zip(mask.shape, tokens.shape, strict=True):
            b.sizes.require("the mask has size {} where input_ids has {}", equal(size, expected))
        lengths = b.squeeze(b.reduce("add", b.cast(b.map("eq", mask, 1), INT32), [1]), [1])
    return scaled(b, _normalized(b, call, total), call[5], call.optional(6)), lengths, total


@extension(
    _VENDOR, "Attention", num_heads=0, scale=0.0, mask_filter_value=-10000.0, unidirectional=0
)
def attention(b: Builder, call: Call) -> Node:
    """Self-attention, with one matrix for the queries, keys and values."""
    if call.get("unidirectional") or any(map(call.optional, (4, 6))):
        raise UnsupportedError("it is causal, or has a cache")
    (batch, length, _), heads = call[0].shape, call.get("num_heads")
    width = call.ports.fix(call[1].shape[1])
    depth, rest = divmod(width, 3 * heads)
    if rest or depth < 1:
        raise ValueError("the weights do not split into heads")
    packed = _plus(b, matrix_product(b, call[0], call[1]), call.optional(2))
    parts = b.transpose(b.reshape(packed, (batch, length, 3, heads, depth)), (2, 0, 3, 1, 4))
    queries, keys, values = (b.squeeze(b.slice(parts, 0, n, 1), [0]) for n in range(3))
    products = b.matmul(queries, b.move_axis(keys, -1, -2))
    scores = _plus(b, b.map("mul", products, call.get("scale") or depth**-0.5), call.optional(5))
    if (mask := call.optional(3)) is not None and not _is_broadcast(b, mask, call[0]):
        hidden = b.scalar(call.get("mask_filter_value"), scores.dtype)
        scores = b.map("add", scores, b.map("where", _visible(b, mask, call[0]), 0, hidden))
    y = b.matmul(b.add(Softmax((3,)), scores), values)
    return b.reshape(b.move_axis(y, 1, 2), (batch, length, heads * depth))


def _is_broadcast(b: Builder, mask: Node, x: Node) -> bool:
    """Whether `mask` has one value for all of a row's keys. ONNX Runtime ignores such a mask."""
    batch, length, _ = x.shape
    if mask.rank != 2:
        return False
    rows, keys = mask.shape
    return (
        not b.sizes.guard(equal(keys, length), usual=keys != 1)
        and b.sizes.guard(equal(keys, 1), usual=True)
        and any(b.sizes.guard(equal(rows, size), usual=True) for size in (batch, 1))
    )


def _visible(b: Builder, mask: Node, x: Node) -> Node:
    """From each row's length, or from a mask for each key or for each query and key."""
    batch, length, _ = x.shape
    if not 1 <= mask.rank <= 3 or not b.sizes.guard(equal(mask.shape[0], batch), usual=True):
        raise UnsupportedError("its mask has an unusual form")
    if mask.rank == 1:
        lengths = check_indices(b, b.map("min", mask, b.size(length, mask.dtype)), length + 1)
        return b.map("lt", b.iota(length), b.reshape(lengths, (batch, 1, 1, 1)))
    b.sizes.require("the mask has {} keys, not {}", equal(mask.shape[-1], length))
    return b.map("lt", 0, b.reshape(mask, (batch, *[1] * (4 - mask.rank), *mask.shape[1:])))
