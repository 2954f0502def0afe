"""Within a slice: a computed 16-bit tensor has two forms, and each user takes the one it needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from app.compiler.builder import Builder
from app.compiler.dtypes import FLOAT32, HALVES, DType
from app.compiler.graph import Node
from app.compiler.primitives.base import Primitive
from app.compiler.primitives.maps import Map
from app.compiler.primitives.sources import Constant
from app.compiler.primitives.views import Source
from app.compiler.sizes import Shape


@dataclass(eq=False, repr=False, kw_only=True)
class HalfValue(Node):
    """A 16-bit tensor whose float32 values are known. To an importer it looks like `rounded`.

    It never enters the graph: nodes read one of its two forms, and an unread form is dropped.
    """

    rounded: Node
    unrounded: Node


def get_rounded(x: Node) -> Node:
    """The graph node that holds `x` in its declared type."""
    return x.rounded if isinstance(x, HalfValue) else x


def pair_forms(rounded: Node, unrounded: Node) -> Node:
    """A `HalfValue`, or just `rounded` if rounding is known to change nothing."""
    if _is_lossless(rounded, unrounded):
        return rounded
    return HalfValue(
        rounded.primitive,
        rounded.inputs,
        rounded.type,
        rounded.origins,
        rounded=rounded,
        unrounded=unrounded,
    )


def _is_lossless(rounded: Node, unrounded: Node) -> bool:
    if isinstance(rounded.primitive, Constant) and isinstance(unrounded.primitive, Constant):
        widened = rounded.primitive.array.astype(FLOAT32)
        return np.array_equal(widened, unrounded.primitive.array, equal_nan=True)
    is_widened = unrounded.primitive == Map("cast", FLOAT32) and unrounded.inputs == (rounded,)
    return is_widened or 0 in rounded.shape


class ImportBuilder(Builder):
    """A cast to 16 bits gives a `HalfValue`, and a cast from one reads its unrounded form.

    What only moves or selects elements is applied to both forms. Tensors that really have 16 bits,
    such as inputs and weights, are therefore moved as they are.
    """

    is_importing = True
    """Set to False for the passes and the engine, whose casts must round."""

    def cast(self, x: Node, dtype: DType) -> Node:
        if x.dtype == dtype:
            return x
        source = x.unrounded if isinstance(x, HalfValue) else x
        result = super().cast(source, dtype)
        if self.is_importing and dtype in HALVES:
            return pair_forms(result, super().cast(source, FLOAT32))
        return result

    def add(self, primitive: Primitive, *inputs: Node) -> Node:
        add = super().add

        def add_typed(*operands: Node) -> Node:
            if isinstance(primitive, Map) and primitive.operation == "where":
                return add(replace(primitive, dtype=operands[-1].dtype), *operands)
            return add(primitive, *operands)

        return self._build_both_forms(add_typed, inputs)

    def view(self, x: Node, shape: Shape, sources: Sequence[Source]) -> Node:
        view = super().view
        return self._build_both_forms(lambda form: view(form, shape, sources), [x])

    def reshape(self, x: Node, shape: Shape) -> Node:
        reshape = super().reshape
        return self._build_both_forms(lambda form: reshape(form, shape), [x])

    def _build_both_forms(self, build: Callable[..., Node], inputs: Sequence[Node]) -> Node:
        if not any(isinstance(x, HalfValue) for x in inputs):
            return build(*inputs)
        unrounded = build(*(self.cast(x, FLOAT32) if x.dtype in HALVES else x for x in inputs))
        if unrounded.dtype != FLOAT32:  # a comparison
            return unrounded
        return pair_forms(build(*map(get_rounded, inputs)), unrounded)
