"""What a model takes and gives."""

from dataclasses import dataclass

_MAX_LISTED_NAMES = 10

Dimension = int | str | None
"""A fixed size, a named dynamic size, or an unnamed dynamic size."""


@dataclass(frozen=True)
class TensorSpec:
    """One input or output.

    `dtype` is NumPy's name for the element type ("float32", "bfloat16", "bool"), "string", or
    ONNX's notation for what is not a tensor ("seq(map(int64,float))"). `shape` is None when the
    rank is unknown.
    """

    name: str
    dtype: str
    shape: tuple[Dimension, ...] | None


@dataclass(frozen=True)
class Signature:
    """The required inputs, the outputs and the optional inputs, each in declared order."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    optional_inputs: tuple[TensorSpec, ...] = ()
    """Inputs whose default value is the initializer of the same name."""

    @property
    def all_inputs(self) -> tuple[TensorSpec, ...]:
        return self.inputs + self.optional_inputs

    def describe_inputs(self) -> str:
        """The input names, for an error message."""
        required, optional = (
            [s.name for s in side] for side in (self.inputs, self.optional_inputs)
        )
        omitted_count = len(optional) - _MAX_LISTED_NAMES
        rest = f" and {omitted_count:,} more" if omitted_count > 0 else ""
        suffix = f", and optionally {optional[:_MAX_LISTED_NAMES]}{rest}" if optional else ""
        return f"{required}{suffix}"
