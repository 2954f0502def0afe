"""The options that decide which code a graph compiles to."""

from dataclasses import dataclass, field
from typing import Literal

from app.compiler.images import ImageInput

Precision = Literal["fp32", "strict", "tf32", "fp16", "bf16"]
Shapes = dict[str, tuple[int, ...]]
"""A shape for each of some inputs, by name."""


@dataclass(frozen=True)
class BoundTensor:
    """What the code may assume of the variable that an input or an initializer is bound to."""

    variable: str
    dtype: str
    shape: tuple[int | None, ...] | None = None
    """None leaves it to the model."""
    value: str | None = None
    """If the variable is folded into the code: the hash of its bytes."""


@dataclass(frozen=True)
class CompileOptions:
    """Options in their normal form: keyed by input name, and already checked against the model."""

    precision: Precision = "fp32"
    shape_ranges: dict[str, tuple[tuple[int, int | None], ...]] = field(default_factory=dict)
    """Per dimension, the least and greatest size (None: unbounded). Equal bounds pin it."""
    gears: tuple[Shapes, ...] = ()
    """Shapes of all inputs, each compiled ahead as a static variant."""
    gears_only: bool = False
    max_variants: int = 10
    specialize: bool = True
    """Whether shapes that prove hot get a static variant."""
    variables: dict[str, BoundTensor] = field(default_factory=dict)
    """By the name of the input or initializer."""
    state_outputs: tuple[str, ...] = ()
    """The outputs that are written to variables."""
    image_inputs: dict[str, ImageInput] = field(default_factory=dict)
    max_fold_bytes: int | None = None
