"""Decodes files that are built byte by byte, so that the expected pixels are known."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from api.formats.pictures import PictureReader
from api.wire import SizeLimit
from app.compiler.images import ImageInput
from app.errors import InputError
from app.services.errors import TooLargeError
from app.workers.tensors import value_of

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)
GREY, RGB, PALETTE, GREY_ALPHA, RGBA = 0, 2, 3, 4, 6
XMP = b'<rdf:Description tiff:Orientation="6"/>'


def decode_picture(content, pixel_format="rgb888"):
    reader = PictureReader(SizeLimit(1 << 20, "the test's limit"))
    return value_of(reader.read("x", ImageInput(format=pixel_format), [content]))[0]


def build_chunk(chunk_type, data):
    checksum = zlib.crc32(chunk_type + data)
    return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", checksum)


def build_png(samples, color_type=RGB, depth=8, before=b"", after=b"", size=None):
    """`before` and `after` are chunks around the pixel data."""
    samples = np.asarray(samples)
    bits = samples.reshape(len(samples), -1, 1) >> np.arange(depth)[::-1] & 1
    rows = b"".join(b"\0" + np.packbits(row).tobytes() for row in bits)
    header = struct.pack(">IIBB3x", *(size or samples.shape[1::-1]), depth, color_type)
    chunks = (
        build_chunk(b"IHDR", header),
        before,
        build_chunk(b"IDAT", zlib.compress(rows)),
        after,
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks) + build_chunk(b"IEND", b"")


def save_jpeg(picture=None, kind="JPEG", **options):
    content = io.BytesIO()
    (picture or Image.fromarray(PIXELS)).save(content, kind, **options)
    return content.getvalue()


def insert_segment(jpeg, marker, payload):
    return jpeg[:2] + struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload + jpeg[2:]


def build_exif(*entries, order="<"):
    """Each entry is a tag, a type, a count and a 16-bit value or offset."""
    header = (b"II" if order == "<" else b"MM") + struct.pack(order + "HIH", 42, 8, len(entries))
    return header + b"".join(struct.pack(order + "HHIH2x", *entry) for entry in entries) + bytes(4)


ROTATED = (0x0112, 3, 1, 6)


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("order", "<>")
def test_each_orientation_matches_pillow(orientation, order):
    jpeg = save_jpeg(exif=b"Exif\0\0" + build_exif((0x0112, 3, 1, orientation), order=order))
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(jpeg)))
    np.testing.assert_array_equal(decode_picture(jpeg), np.asarray(expected))


@pytest.mark.parametrize(
    "exif",
    [
        build_exif(ROTATED, (0x011A, 2, 3, int.from_bytes(b"72", "little"))),
        build_exif((0x010F, 2, 100, 60_000), ROTATED),
        build_exif(ROTATED, (0x8769, 4, 1, 60_000), (0x8825, 2, 1, 0)),
        build_exif((0x0112, 4, 1, 6), (0x0128, 99, 1, 0)),
        build_exif(ROTATED, ROTATED)[:-10],
    ],
    ids=["text_resolution", "bad_offset", "bad_directories", "long_and_bad_type", "truncated"],
)
def test_orientation_is_applied_despite_malformed_tags(exif):
    jpeg = save_jpeg()
    stored = np.asarray(Image.open(io.BytesIO(jpeg)))
    result = decode_picture(insert_segment(jpeg, 0xE1, b"Exif\0\0" + exif))
    np.testing.assert_array_equal(result, np.rot90(stored, -1))
    png = build_png(PIXELS, after=build_chunk(b"eXIf", exif))
    np.testing.assert_array_equal(decode_picture(png), np.rot90(PIXELS, -1))


@pytest.mark.parametrize(
    ("chunk_type", "data"),
    [
        (b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + XMP),
        (b"iTXt", b"XML:com.adobe.xmp\0\1\0en\0\0" + zlib.compress(XMP + b" " * 1_200_000)),
        (
            b"zTXt",
            b"Raw profile type exif\0\0"
            + zlib.compress(b"\nexif\n 32\n" + (b"Exif\0\0" + build_exif(ROTATED)).hex().encode()),
        ),
    ],
    ids=["xmp", "large_xmp", "imagemagick"],
)
def test_orientation_in_png_text_is_applied(chunk_type, data):
    png = build_png(PIXELS, before=build_chunk(chunk_type, data))
    np.testing.assert_array_equal(decode_picture(png), np.rot90(PIXELS, -1))


def test_exif_orientation_takes_precedence_over_xmp():
    assert decode_picture(save_jpeg(xmp=XMP)).shape == (10, 6, 3)
    upright = b"Exif\0\0" + build_exif((0x0112, 3, 1, 1))
    assert decode_picture(save_jpeg(xmp=XMP, exif=upright)).shape == (6, 10, 3)


@pytest.mark.parametrize(
    "chunk",
    [
        build_chunk(b"zTXt", b"Comment\0\0" + zlib.compress(bytes(2 << 20))) * 40,
        build_chunk(b"iCCP", b"profile\0\0" + zlib.compress(bytes(2 << 20))),
        build_chunk(b"zTXt", b"XML:com.adobe.xmp\0\0not zlib"),
        build_chunk(b"tEXt", b"Raw profile type exif\0\nexif\n 2\nnot hex"),
        build_chunk(b"eXIf", b"not TIFF"),
        build_chunk(b"pHYs", b"\0"),
        build_chunk(b"tEXt", b"a\0b")[:-4] + bytes(4),
    ],
    ids=["large_text", "large_profile", "bad_zlib", "bad_hex", "bad_exif", "short", "checksum"],
)
def test_large_or_malformed_png_metadata_is_ignored(chunk):
    np.testing.assert_array_equal(
        decode_picture(build_png(PIXELS, before=chunk, after=chunk)), PIXELS
    )


@pytest.mark.parametrize(
    ("marker", "payload"),
    [(0xE1, b"Exif\0\0junk"), (0xE2, b"ICC_PROFILE\0"), (0xE2, b"MPF\0II"), (0xED, bytes(60_000))],
    ids=["exif", "profile", "mpf", "large"],
)
def test_large_or_malformed_jpeg_metadata_is_ignored(marker, payload):
    jpeg = save_jpeg(progressive=True)
    result = decode_picture(insert_segment(jpeg, marker, payload) + b"a trailing video")
    np.testing.assert_array_equal(result, np.asarray(Image.open(io.BytesIO(jpeg))))


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("CMYK", {}),
        ("RGB", {"keep_rgb": True}),
        ("RGB", {"kind": "MPO", "save_all": True, "append_images": [Image.new("RGB", (2, 2))]}),
    ],
    ids=["cmyk", "untransformed_rgb", "mpo"],
)
def test_jpeg_keeps_its_color(mode, options):
    picture = Image.new("RGB", (8, 8), (200, 30, 90)).convert(mode)
    result = decode_picture(save_jpeg(picture, quality=100, **options))
    np.testing.assert_allclose(result[4, 4], (200, 30, 90), atol=2)


@pytest.mark.parametrize("depth", [8, 16])
@pytest.mark.parametrize(("color_type", "channel_count"), [(GREY_ALPHA, 2), (RGBA, 4)])
def test_alpha_channel_is_composited_on_white(color_type, channel_count, depth):
    samples = np.random.default_rng(1).integers(0, 256, (8, 8, channel_count))
    samples[0, :2, -1] = 0, 255
    alpha = samples[..., -1:] / 255
    expected = np.rint(samples[..., :-1] * alpha + 255 * (1 - alpha))
    png = build_png(samples * (257 if depth == 16 else 1), color_type, depth)
    np.testing.assert_array_equal(decode_picture(png), np.broadcast_to(expected, (8, 8, 3)))
    assert decode_picture(png, "grey")[0, 0].tolist() == [255]


@pytest.mark.parametrize(
    ("alphas", "expected"), [(b"\0\x80", [255, 127, 0]), (b"\xff\0", [0, 255, 0])]
)
@pytest.mark.parametrize("depth", [2, 8])
def test_palette_alpha_is_composited_on_white(depth, alphas, expected):
    chunks = build_chunk(b"PLTE", bytes(9)) + build_chunk(b"tRNS", alphas)
    png = build_png([[0, 1, 2]], PALETTE, depth, chunks)
    assert decode_picture(png, "grey").ravel().tolist() == expected


@pytest.mark.parametrize("depth", [1, 2, 4, 8, 16])
def test_transparent_grey_level_becomes_white(depth):
    levels = np.arange(min(2**depth, 16))
    opaque = levels * 255 // (2**depth - 1)
    for key in levels:
        png = build_png([levels], GREY, depth, build_chunk(b"tRNS", struct.pack(">H", key)))
        np.testing.assert_array_equal(
            decode_picture(png)[0, :, 0], np.where(levels == key, 255, opaque)
        )


@pytest.mark.parametrize(("depth", "scale"), [(8, 1), (16, 256)])
def test_only_the_exact_transparent_color_becomes_white(depth, scale):
    key = np.array([1, 2, 3]) * scale
    chunk = build_chunk(b"tRNS", struct.pack(">3H", *key))
    result = decode_picture(build_png([[key, np.add(key, [0, 0, 1])]], RGB, depth, chunk))
    assert result.tolist() == [[[255, 255, 255], [1, 2, 4 if depth == 8 else 3]]]


def test_oversized_png_is_refused_before_it_is_decoded():
    with pytest.raises(TooLargeError, match="50000 x 50000"):
        decode_picture(build_png(PIXELS, size=(50_000, 50_000)))


def test_corrupted_file_is_decoded_or_refused_as_a_bad_request():
    generator, exif = np.random.default_rng(2), build_exif(ROTATED)
    png = build_png(PIXELS, depth=16, before=build_chunk(b"tRNS", bytes(6)))
    refusal_count = 0
    for original in (png, save_jpeg(exif=b"Exif\0\0" + exif, xmp=XMP)):
        for _ in range(300):
            content = bytearray(original[: generator.integers(1, 2 * len(original))])
            content[generator.integers(len(content))] = generator.integers(256)
            try:
                assert decode_picture(bytes(content)).shape[-1] == 3
            except (InputError, TooLargeError):
                refusal_count += 1
    assert 0 < refusal_count < 600
