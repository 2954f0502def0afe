"""The protocol's classification extension: an output's highest scores, as "score:index"."""

import math

import numpy as np

from app.compiler.signature import Signature
from app.errors import InputError
from app.workers.tensors import Tensor, value_of


def rank_classes(tensor: Tensor, count: int, signature: Signature) -> Tensor:
    """Rank all axes but the batch axis as one. Ties go to the lower index, and NaN is last."""
    if isinstance(tensor.data, list) or tensor.dtype.startswith("complex"):
        raise InputError(f"The output {tensor.name!r} has no scores to classify by.")
    batch_shape = tensor.shape[:1] if _has_batch_axis(tensor, signature) else ()
    scores = value_of(tensor).reshape(*batch_shape, math.prod(tensor.shape[len(batch_shape) :]))
    if "float" in tensor.dtype:
        scores = scores.astype(np.float64)
        sort_keys, template = -scores, "{:f}:{}"
    else:
        scores = scores.astype(np.uint64 if tensor.dtype == "uint64" else np.int64)
        # Unlike negation, the complement reverses the order of every integer without overflow.
        sort_keys, template = ~scores, "{}:{}"
    indices = np.argsort(sort_keys, axis=-1, kind="stable")[..., :count]
    top_scores = np.take_along_axis(scores, indices, -1)
    texts = map(template.format, top_scores.ravel().tolist(), indices.ravel().tolist())
    return Tensor(tensor.name, "string", indices.shape, list(texts))


def _has_batch_axis(output: Tensor, signature: Signature) -> bool:
    """Axis 0 is one, unless the model fixes it at a size above 1 that no input's axis 0 has."""
    if len(output.shape) < 2:
        return False
    declared = next((spec.shape for spec in signature.outputs if spec.name == output.name), None)
    if not declared or not isinstance(declared[0], int) or declared[0] == 1:
        return True
    return any(spec.shape and spec.shape[0] == declared[0] for spec in signature.inputs)
