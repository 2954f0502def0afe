"""JPEG and PNG files as the pixels that an image input takes."""

import io
import struct
import warnings
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageFile, UnidentifiedImageError

from api.formats.image_metadata import JPEG_MAGIC, PNG_MAGIC, strip_metadata
from api.wire import SizeLimit
from app.compiler.images import ImageInput
from app.errors import InputError
from app.services.errors import TooLargeError
from app.workers.tensors import Tensor, tensor_of

MAGIC = (JPEG_MAGIC, PNG_MAGIC)

_MODES = {"rgb888": "RGB", "grey": "L"}
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""By EXIF orientation."""

# The limits on a request apply instead, before any pixel is decoded.
Image.MAX_IMAGE_PIXELS = None
warnings.filterwarnings("ignore", module=r"PIL\.")


class PictureReader:
    """Reads the pictures of one request, which together stay within its limit."""

    def __init__(self, limit: SizeLimit) -> None:
        self._limit = limit
        self._bytes = self._pixels = 0

    def read(self, name: str, image: ImageInput, files: Sequence[bytes]) -> Tensor:
        """Several files form a batch."""
        if image.format not in _MODES:
            raise InputError(f"The input {name!r} takes {image.format} bytes, not a picture file.")
        pictures = [self._decode(name, file, _MODES[image.format]) for file in files]
        if len(sizes := {picture.shape[1::-1] for picture in pictures}) > 1:
            raise InputError(
                f"The pictures of the input {name!r} have the sizes {sorted(sizes)[:3]}. One "
                "request takes one size: send them as several."
            )
        return tensor_of(name, np.stack(pictures) if len(pictures) > 1 else pictures[0][None])

    def _decode(self, name: str, content: bytes, mode: str) -> np.ndarray:
        stripped, orientation = strip_metadata(content)
        try:
            with _open_picture(stripped) as picture:
                self._count(picture.width, picture.height, len(mode))
                result = _composite_on_white(_reduce_to_8_bits(picture, stripped)).convert(mode)
            if orientation in _TRANSPOSES:
                result = result.transpose(_TRANSPOSES[orientation])
            return np.atleast_3d(np.asarray(result))
        except UnidentifiedImageError:
            problem = f"it starts with {content[:8]!r}"
        except (OSError, SyntaxError, ValueError, EOFError, struct.error) as error:
            problem = str(error)
        raise InputError(
            f"The input {name!r} is not a whole JPEG or PNG file: {problem}.", "invalid_image"
        )

    def _count(self, width: int, height: int, channels: int) -> None:
        self._pixels += width * height
        if self._limit.pixels and self._pixels > self._limit.pixels:
            raise TooLargeError(
                f"With this picture of {width} x {height}, the request has over "
                f"{self._limit.pixels:,} pixels (GRAPHKILN_MAX_IMAGE_PIXELS)."
            )
        self._bytes += width * height * channels
        if self._bytes > self._limit.bytes:
            raise TooLargeError(
                f"With this picture of {width} x {height}, the request's pixels are over "
                f"{self._limit.bytes:,} bytes ({self._limit.setting})."
            )


def _open_picture(content: bytes) -> ImageFile.ImageFile:
    return Image.open(io.BytesIO(content), formats=("JPEG", "PNG"))


def _reduce_to_8_bits(picture: ImageFile.ImageFile, content: bytes) -> Image.Image:
    """Keep the high byte of 16-bit samples, and make pixels of the transparent colour white.

    Pillow would clip 16-bit grey, and compare the 16-bit transparent colour with 8-bit samples.
    """
    transparent_color = picture.info.get("transparency")
    if picture.mode.startswith("I"):
        samples = np.atleast_3d(np.asarray(picture))
    elif transparent_color is not None and picture.tile and picture.tile[0].args == "RGB;16B":
        with _open_picture(content) as low_bytes:
            # Read as little-endian, the byte that Pillow keeps of each sample is the low one.
            low_bytes.tile = [tile._replace(args="RGB;16L") for tile in low_bytes.tile]
            samples = np.asarray(picture, np.uint16) << 8 | np.asarray(low_bytes)
    else:
        return picture
    levels = (samples >> 8).astype(np.uint8)
    if transparent_color is not None:
        levels[(samples == transparent_color).all(axis=-1)] = 255
    return Image.fromarray(levels if picture.mode == "RGB" else levels[..., 0])


def _composite_on_white(picture: Image.Image) -> Image.Image:
    if not picture.has_transparency_data:
        return picture
    foreground = picture.convert("RGBA")
    background = Image.new("RGB", picture.size, "white")
    background.paste(foreground, mask=foreground)
    return background
