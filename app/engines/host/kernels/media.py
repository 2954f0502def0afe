"""ImageDecoder."""

import io

import numpy as np

from app.compiler.dtypes import Array

_FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")
_PILLOW_MODES = {"RGB": "RGB", "BGR": "RGB", "Grayscale": "L"}


def decode_image(encoded: Array, *, pixel_format: str) -> Array:
    """Data that cannot be decoded gives an empty image, as the operator specifies."""
    from PIL import Image  # Few models need it, and the GPU tests run without it.

    if pixel_format not in _PILLOW_MODES:
        raise ValueError(f"pixel_format={pixel_format!r}; expected RGB, BGR or Grayscale")
    mode = _PILLOW_MODES[pixel_format]
    try:
        image: Image.Image = Image.open(io.BytesIO(encoded.tobytes()), formats=_FORMATS)
        if image.mode.startswith("I"):  # 16-bit gray, which `convert` would clip instead of scale
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        pixels = np.atleast_3d(np.array(image.convert(mode)))
    except (OSError, SyntaxError, ValueError):
        return np.empty((0, 0, len(mode)), np.uint8)
    return pixels[..., ::-1] if pixel_format == "BGR" else pixels
