"""The fields of the form that runs a graph, filled in from its signature."""

import math
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import numpy as np

from api.dashboard.filters import as_json
from app.compiler.images import ImageInput, layout_of
from app.compiler.signature import TensorSpec
from app.runtime.samples import sample_shapes
from app.services.options import OptionValues
from app.services.records import Version

_MOST_TYPED = 64
_IMAGENET_MEAN = [123.675, 116.28, 103.53]
_IMAGENET_SCALE = [0.017125, 0.017507, 0.017429]
_IMAGENET_CROP = 224 / 256


class Source(StrEnum):
    IMAGE = "image"
    DEFAULT = "default"
    TYPED = "typed"
    RANDOM = "random"
    ONES = "ones"
    ZEROS = "zeros"

    @property
    def label(self) -> str:
        special = {"image": "An image file", "default": "The default", "typed": "Typed in"}
        return special.get(self, self.capitalize())


@dataclass(frozen=True)
class InputField:
    spec: TensorSpec
    shape: tuple[int, ...]
    sources: list[Source]
    """The first is chosen."""
    text: str
    image_options: OptionValues | None
    """For an input that looks like an image: the options under which it takes a file."""
    is_optional: bool = False


def input_fields(version: Version) -> list[InputField]:
    images = version.options.compile.image_inputs
    shapes = sample_shapes(version.interface, version.options.compile)
    defaults = {n: v for name, image in images.items() for n, v in image.parameters(name).items()}
    fields = []
    for spec in version.interface.inputs:
        shape = shapes[spec.name]
        sources = _list_sources(spec, shape)
        if spec.name in images:
            sources = [Source.IMAGE, *sources]
        elif spec.name in defaults:
            sources = [Source.DEFAULT, Source.TYPED]
        text = as_json(defaults[spec.name].tolist()) if spec.name in defaults else None
        text = text or _example(spec, shape)
        fields.append(InputField(spec, shape, sources, text, _image_options(version, spec, shape)))
    for spec in version.interface.optional_inputs:
        shape = tuple(size if isinstance(size, int) else 1 for size in spec.shape or ())
        sources = [Source.DEFAULT, *_list_sources(spec, shape)]
        fields.append(InputField(spec, shape, sources, _example(spec, shape), None, True))
    return fields


def _is_small(shape: tuple[int, ...]) -> bool:
    return math.prod(size or 1 for size in shape) <= _MOST_TYPED


def _list_sources(spec: TensorSpec, shape: tuple[int, ...]) -> list[Source]:
    if "(" in spec.dtype or spec.dtype == "string":
        return [Source.TYPED]
    generated = [Source.RANDOM, Source.ONES, Source.ZEROS]
    return [Source.TYPED, *generated] if _is_small(shape) else [*generated, Source.TYPED]


def _example(spec: TensorSpec, shape: tuple[int, ...]) -> str:
    if not _is_small(shape):
        return ""
    if "(" in spec.dtype:
        return {"seq": "[]", "map": "{}"}.get(spec.dtype[:3], "null")
    value = {"string": "text", "bool": True}.get(spec.dtype, 1.0 if "float" in spec.dtype else 1)
    return as_json(np.full(shape, value).tolist())


def _image_options(
    version: Version, spec: TensorSpec, shape: tuple[int, ...]
) -> OptionValues | None:
    if len(shape) != 4 or "float" not in spec.dtype:
        return None
    channels_last = layout_of(ImageInput(), spec) == "nhwc"
    height, width, channels = shape[1:] if channels_last else (*shape[2:], shape[1])
    if channels != 3:
        return None
    steps: list[dict[str, Any]] = [
        {"op": "resize", "shortest_side": round(max(height, width) / _IMAGENET_CROP)},
        {"op": "crop", "width": width, "height": height},
        {"op": "normalize", "mean": _IMAGENET_MEAN, "scale": _IMAGENET_SCALE},
    ]
    return {"image_inputs": version.options.values.image_inputs | {spec.name: {"steps": steps}}}
