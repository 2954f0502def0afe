"""Made-up inputs that fit a model's signature and options."""

import math
from collections.abc import Mapping

import numpy as np

from app.compiler.dtypes import Array
from app.compiler.options import CompileOptions, Shapes
from app.compiler.signature import Dimension, Signature
from app.compiler.source import numpy_dtype
from app.errors import InputError

_LENGTH, _IMAGE_SIDE = 16, 224
_MOST_ELEMENTS = 1 << 26


def sample_shapes(signature: Signature, options: CompileOptions) -> Shapes:
    """The first gear, or else a batch of one with a modest size for every other dynamic axis."""
    named: dict[Dimension, int] = {}
    shapes = {}
    for spec in signature.inputs:
        ranges, sizes = options.shape_ranges.get(spec.name), []
        dimensions = spec.shape if spec.shape is not None else (None,) * len(ranges or "x")
        for axis, dimension in enumerate(dimensions):
            low, high = ranges[axis] if ranges else (0, None)
            usual = _usual_size(axis, len(dimensions))
            size = dimension if isinstance(dimension, int) else max(low, min(usual, high or usual))
            sizes.append(named.setdefault(dimension, size) if dimension else size)
        shapes[spec.name] = tuple(sizes)
    return shapes | (options.gears[0] if options.gears else {})


def _usual_size(axis: int, rank: int) -> int:
    return 1 if axis == 0 else _IMAGE_SIDE if rank == 4 else _LENGTH


def sample_inputs(signature: Signature, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Array]:
    """Random floats and pixels. Other integers are 1, which suits an index, mask or divisor."""
    generator, inputs = np.random.default_rng(0), {}
    elements = 0
    for spec in signature.inputs:
        shape = shapes[spec.name]
        elements += math.prod(size or 1 for size in shape)
        if "(" in spec.dtype or elements > _MOST_ELEMENTS:
            raise InputError(
                f"The input {spec.name!r}, {spec.dtype}{list(shape)}, cannot be generated. "
                "Give the inputs yourself."
            )
        values: Array
        if "float" in spec.dtype:
            values = generator.standard_normal(shape, np.float32)
        elif spec.dtype == "uint8":
            values = generator.integers(0, 256, shape, np.uint8)
        else:
            values = np.full(shape, "text" if spec.dtype == "string" else 1)
        inputs[spec.name] = np.asarray(values).astype(numpy_dtype(spec.dtype))
    return inputs
