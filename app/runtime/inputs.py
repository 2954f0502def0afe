"""Checks a request's tensors against a model's signature and its options."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from app.compiler.options import CompileOptions
from app.compiler.signature import Signature, TensorSpec
from app.compiler.sizes import LARGEST_DIMENSION, shape_text
from app.compiler.source import numpy_dtype
from app.errors import InputError


def check_inputs(signature: Signature, inputs: Mapping[str, Any]) -> None:
    expected = [spec.name for spec in signature.inputs]
    optional = {spec.name: spec for spec in signature.optional_inputs}
    if unknown := [name for name in inputs if name not in expected and name not in optional]:
        raise InputError(
            f"The model has no input {unknown[0]!r}. It takes {signature.describe_inputs()}.",
            "unknown_input",
        )
    for spec in signature.inputs:
        if spec.name not in inputs:
            raise InputError(
                f"The input {spec.name!r} is missing. The model takes {expected}, and got "
                f"{list(inputs)}.",
                "missing_input",
            )
        if "(" not in spec.dtype:  # the host engine checks sequences, maps and optionals
            _check_tensor(spec, inputs[spec.name])
    for name, value in inputs.items():
        if name in optional:
            _check_tensor(optional[name], value)


def _check_tensor(spec: TensorSpec, value: Any) -> None:
    if not isinstance(value, np.ndarray) or value.dtype != numpy_dtype(spec.dtype):
        given = value.dtype if isinstance(value, np.ndarray) else type(value).__name__
        raise InputError(
            f"The input {spec.name!r} must be {spec.dtype}, but is {given}.", "invalid_datatype"
        )
    shape = (None,) * value.ndim if spec.shape is None else spec.shape
    if len(shape) != value.ndim or any(
        real != size if isinstance(size, int) else real > LARGEST_DIMENSION
        for size, real in zip(shape, value.shape, strict=True)
    ):
        wanted = shape_text("any" if size is None else size for size in shape)
        raise InputError(
            f"The input {spec.name!r} must have the shape {wanted}, but has {list(value.shape)}.",
            "invalid_shape",
        )


def gear_of(options: CompileOptions, shapes: Mapping[str, tuple[int, ...]]) -> int | None:
    for number, gear in enumerate(options.gears):
        if all(shapes[name] == tuple(shape) for name, shape in gear.items()):
            return number
    return None


def check_request(signature: Signature, options: CompileOptions, inputs: Mapping[str, Any]) -> None:
    """Refuse what the model does not take, and shapes that the options rule out."""
    check_inputs(signature, inputs)
    for name, ranges in options.shape_ranges.items():
        shape = inputs[name].shape
        if len(shape) != len(ranges) or any(
            size < low or (high is not None and size > high)
            for size, (low, high) in zip(shape, ranges, strict=True)
        ):
            allowed = shape_text(
                low if low == high else f"{low}~{high or ''}" for low, high in ranges
            )
            raise InputError(
                f"The input {name!r} has the shape {list(shape)}, outside the graph's range "
                f"{allowed}. Change the option shape_ranges or input_shapes to allow it.",
                "shape_out_of_range",
            )
    shapes = {name: getattr(value, "shape", ()) for name, value in inputs.items()}
    if options.gears_only and gear_of(options, shapes) is None:
        raise InputError(
            f"The shapes {shapes} are none of the graph's {len(options.gears)} gears, and the "
            "option gears_only is set.",
            "no_such_gear",
        )


def batch_limits(options: CompileOptions) -> tuple[int | None, frozenset[int] | None]:
    """The most rows that a batch may have; and under `gears_only`, all counts that it may have."""
    ranges = (
        each for n, each in options.shape_ranges.items() if each and n not in options.variables
    )
    highs = [high for (_, high), *_ in ranges if high is not None]
    sizes = frozenset(shape[0] for gear in options.gears for shape in gear.values() if shape)
    return min(highs + sorted(sizes)[-1:], default=None), sizes if options.gears_only else None
