import io

import numpy as np
from PIL import Image

from tests.engines.host.running import run_single_node


def encode_png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return np.frombuffer(file.getvalue(), np.uint8)


def test_16_bit_gray_is_scaled_to_8_bits():
    encoded = encode_png(np.uint16([[0, 0x4040, 0xFFFF]]))
    pixels = run_single_node("ImageDecoder", encoded, pixel_format="Grayscale")
    assert pixels.tolist() == [[[0], [0x40], [0xFF]]]


def test_a_truncated_file_gives_an_empty_image():
    encoded = encode_png(np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8))
    assert run_single_node("ImageDecoder", encoded[:300]).shape == (0, 0, 3)
