"""The option `image_inputs`: how pixels become a model's input."""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec
import numpy as np

from app.compiler.dtypes import FLOAT32, INT64, Array
from app.compiler.signature import Dimension, TensorSpec
from app.errors import OptionError

LARGEST_SIDE = 1 << 16

Format = Literal["rgb888", "xrgb8888", "nv12", "nv21", "grey"]
Layout = Literal["nchw", "nhwc"]

_Side = Annotated[int, msgspec.Meta(ge=1, le=LARGEST_SIDE)]
_Margin = Annotated[int, msgspec.Meta(ge=0, le=LARGEST_SIDE)]
_Channel = Annotated[int, msgspec.Meta(ge=0, le=3)]
_Number = Annotated[float, msgspec.Meta(ge=-1e38, le=1e38)]
_Triple = tuple[_Number, _Number, _Number]
_PerChannel = _Number | Annotated[tuple[_Number, ...], msgspec.Meta(min_length=1, max_length=4)]

_BYTES_PER_PIXEL = {"rgb888": 3, "xrgb8888": 4, "grey": 1}

COLOR_PRESETS = {
    "yuv_to_rgb": (
        ((1.0, 0.0, 1.402), (1.0, -0.344136, -0.714136), (1.0, 1.772, 0.0)),
        (-179.456, 135.458816, -226.816),
    ),
    "video_yuv_to_rgb": (
        ((1.164384, 0.0, 1.596027), (1.164384, -0.391762, -0.812968), (1.164384, 2.017232, 0.0)),
        (-222.921566, 135.575295, -276.835851),
    ),
    "rgb_to_yuv": (
        ((0.299, 0.587, 0.114), (-0.168736, -0.331264, 0.5), (0.5, -0.418688, -0.081312)),
        (0.0, 128.0, 128.0),
    ),
}
"""BT.601: with the full range that JPEG uses, or with video's 16 to 235."""


class _Step(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag_field="op", tag=str.lower):
    @property
    def op(self) -> str:
        return type(self).__name__.lower()


class Swap(_Step, frozen=True):
    """Channel n of the result is channel `order[n]`."""

    order: Annotated[tuple[_Channel, ...], msgspec.Meta(min_length=1, max_length=4)] = (2, 1, 0)


class Crop(_Step, frozen=True):
    """It is centred along each axis whose start is not given."""

    width: _Side
    height: _Side
    left: _Margin | None = None
    top: _Margin | None = None


class Resize(_Step, frozen=True):
    width: _Side | None = None
    height: _Side | None = None
    shortest_side: _Side | None = None
    filter: Literal["bilinear", "bicubic"] = "bilinear"

    def __post_init__(self) -> None:
        if not (self.width is None) == (self.height is None) != (self.shortest_side is None):
            raise ValueError("Give width and height, or else shortest_side")


class Color(_Step, frozen=True):
    """`matrix @ pixel + bias`."""

    preset: Literal["yuv_to_rgb", "video_yuv_to_rgb", "rgb_to_yuv"] | None = None
    matrix: tuple[_Triple, _Triple, _Triple] | None = None
    bias: _Triple | None = None

    def __post_init__(self) -> None:
        if (self.preset is None) == (self.matrix is None):
            raise ValueError("Give a preset, or else a matrix")


class Normalize(_Step, frozen=True):
    """`(x - mean - min) * scale`."""

    mean: _PerChannel = 0.0
    min: _PerChannel = 0.0
    scale: _PerChannel = 1.0


class Pad(_Step, frozen=True):
    left: _Margin = 0
    top: _Margin = 0
    right: _Margin = 0
    bottom: _Margin = 0
    value: _Number = 0.0


Step = Swap | Crop | Resize | Color | Normalize | Pad


class ImageInput(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    format: Format = "rgb888"
    mode: Literal["static", "dynamic"] = "static"
    layout: Layout | None = None
    """Of the model's own input. If it is not given, that input's shape shows it."""
    steps: Annotated[tuple[Step, ...], msgspec.Meta(max_length=32)] = ()

    def named_steps(self, name: str) -> Iterator[tuple[str, Step]]:
        """Names such as "x.crop", and "x.crop2" for a second crop."""
        counts: Counter[str] = Counter()
        for step in self.steps:
            counts[step.op] += 1
            yield f"{name}.{step.op}{counts[step.op] if counts[step.op] > 1 else ''}", step

    def parameters(self, name: str) -> dict[str, Array]:
        """The inputs that dynamic mode adds, each with its default."""
        steps = self.named_steps(name) if self.mode == "dynamic" else ()
        return {
            f"{label}.{field}": value
            for label, step in steps
            for field, value in parameters_of(step).items()
        }


def parameters_of(step: Step) -> dict[str, Array]:
    """The numbers that a step states."""
    fields = msgspec.structs.asdict(step)
    if isinstance(step, Color):
        matrix, bias = COLOR_PRESETS[step.preset] if step.preset else (step.matrix, (0, 0, 0))
        fields = {"matrix": matrix, "bias": step.bias or bias}
    of_pixels = isinstance(step, Color | Normalize)
    return {
        field: np.array(value, FLOAT32 if of_pixels or field == "value" else INT64)
        for field, value in fields.items()
        if value is not None and not isinstance(value, str)
    }


def layout_of(image: ImageInput, original: TensorSpec) -> Layout:
    shape = original.shape or (None,) * 3
    channels_last = shape[-1] in (1, 3, 4) and shape[-3] not in (1, 3, 4)
    return image.layout or ("nhwc" if channels_last else "nchw")


def source_specs(image: ImageInput, original: TensorSpec) -> tuple[TensorSpec, ...]:
    """What a request sends in place of the model's own input: the pixels, then any parameters."""
    name, shape = original.name, (None,) * 4 if original.shape is None else original.shape
    if len(shape) not in (3, 4) or not original.dtype.removeprefix("b").startswith(
        ("float", "int", "uint")
    ):
        raise OptionError(
            f"image_inputs needs an input of numbers with 3 or 4 axes, but {name!r} is "
            f"{original.dtype}{list(shape)}."
        )
    batch: Dimension = shape[0] if len(shape) == 4 else 1
    sides: tuple[Dimension, ...] = (f"{name}_rows", f"{name}_width")
    if image.format in _BYTES_PER_PIXEL:
        sides = (f"{name}_height", f"{name}_width", _BYTES_PER_PIXEL[image.format])
    parameters = image.parameters(name).items()
    return (
        TensorSpec(name, "uint8", (batch, *sides)),
        *(TensorSpec(label, value.dtype.name, value.shape) for label, value in parameters),
    )


def result_spec(image: ImageInput, original: TensorSpec) -> TensorSpec:
    """The model's input, with each dynamic size that static steps fix."""
    height: int | None = None
    width: int | None = None
    channels = 1 if image.format == "grey" else 3
    for step in image.steps:
        if isinstance(step, Swap):
            channels = len(step.order)
        elif isinstance(step, Crop | Resize) and image.mode == "static":
            height, width = step.height, step.width
        elif isinstance(step, Pad) and height and width:
            height, width = height + step.top + step.bottom, width + step.left + step.right
    nhwc = layout_of(image, original) == "nhwc"
    found = (None, height, width, channels) if nhwc else (None, channels, height, width)
    declared = original.shape or (None,) * 4
    pairs = zip(declared, found[-len(declared) :], strict=True)
    shape = tuple(size if isinstance(size, int) else fixed or size for size, fixed in pairs)
    return TensorSpec(original.name, original.dtype, shape)
