"""Where a slice of a model starts, and what a request looks like at that point."""

from dataclasses import dataclass

import numpy as np

from app.compiler.dtypes import NATIVE, Array
from app.compiler.signature import Dimension

LARGEST_SIZE_TENSOR = 64
"""Elements. Only tensors this small are followed as sizes."""

Outlook = dict[int, str | None]
"""For each node that is not compiled yet: why it will run on the host engine, or None."""


@dataclass(frozen=True)
class Port:
    """A value that enters a slice. Sizes with equal names are expected to be equal."""

    name: str
    dtype: str
    """Empty if it is not known."""
    shape: tuple[Dimension, ...] | None
    """A sequence or an optional has that of its tensors."""
    ranges: tuple[tuple[int, int | None], ...] = ()
    values: tuple[int | str, ...] | None = None
    """The elements, if an earlier slice knew them as sizes."""
    selection: str | None = None
    """The size that counts what a node such as NonZero has selected, which may well be nothing."""
    declared_name: str = ""
    """Set if the port carries, in float32, a tensor that the model declares with 16 bits."""
    declared_dtype: str = ""

    @property
    def model_name(self) -> str:
        """The name by which the model's nodes read it."""
        return self.declared_name or self.name


@dataclass(frozen=True)
class SliceStart:
    """The slice computes what it can of the model's outputs from these values."""

    ports: tuple[Port, ...]
    finished: tuple[str, ...] = ()
    """Outputs of the model that earlier slices gave."""
    branches: tuple[tuple[int, bool], ...] = ()
    """The If nodes that earlier slices decided."""
    loop: int | None = None
    """The Loop or Scan node in whose body it lies. "Outputs" are then that body's."""
    guesses: tuple[tuple[str, int], ...] = ()
    """For a compile without a request: values to take for these symbols in place of the usual."""
    unrounded_outputs: tuple[str, ...] = ()
    """The 16-bit outputs of a loop's body that it gives in float32."""


@dataclass(frozen=True)
class Observed:
    dtype: str
    shape: tuple[int, ...]
    bits: tuple[int, ...] | None
    """The elements of a small tensor."""


def value_bits(array: Array) -> tuple[int, ...]:
    """The elements as signed integers of the same bits."""
    return tuple(array.view(f"i{array.itemsize}").ravel().tolist())


def observe(value: object) -> Observed:
    """What a compile needs to know of one of a request's values."""
    if not isinstance(value, np.ndarray) or value.dtype.name not in NATIVE:
        return Observed("other", (), None)
    small = value.size <= LARGEST_SIZE_TENSOR
    return Observed(value.dtype.name, value.shape, value_bits(value) if small else None)
