"""Exports a PyTorch module as users do: with the default exporter and its default settings."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.zoo.inputs import Inputs

Axes = Mapping[int, str]
"""The dynamic axes of one input, each with its name."""

BATCH: Axes = {0: "batch"}
BATCH_AND_LENGTH: Axes = {0: "batch", 1: "length"}


class Fields(nn.Module):
    """Adapts a `transformers` model: tensors in by position, some fields of its result out."""

    def __init__(self, model: nn.Module, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        super().__init__()
        self.model = model
        self.inputs = inputs
        self.outputs = outputs

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        result = self.model(**dict(zip(self.inputs, tensors, strict=True)))
        return tuple(result[name] for name in self.outputs)


class _Variadic(nn.Module):
    """Gives every module one signature, which `dynamic_shapes` has to mirror."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *tensors: Tensor) -> object:
        return self.model(*tensors)


def export(
    module: nn.Module,
    path: Path,
    example: Inputs,
    outputs: Sequence[str],
    axes: Axes | Sequence[Axes] = BATCH,
) -> None:
    """Writes `module` to `path`. `axes` holds for all inputs, or is listed for each.

    A dynamic axis must be longer than 1 in `example`, or the exporter pins it.
    """
    each = [axes] * len(example) if isinstance(axes, Mapping) else axes
    torch.onnx.export(
        _Variadic(module).eval(),
        tuple(torch.from_numpy(array) for array in example.values()),
        path,
        input_names=list(example),
        output_names=list(outputs),
        dynamic_shapes=(tuple(dict(named) for named in each),),
        verbose=False,
    )


def export_fields(
    model: nn.Module, path: Path, example: Inputs, outputs: Sequence[str], axes: Axes = BATCH
) -> None:
    """Writes a `transformers` model, whose argument and field names become the ONNX names."""
    export(Fields(model, list(example), outputs), path, example, outputs, axes)
