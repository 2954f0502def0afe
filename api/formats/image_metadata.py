"""Separates a JPEG or PNG file's metadata from its pixel data, and reads the orientation.

Pillow parses all metadata, and refuses a file if any of it is large or malformed. So it gets only
the parts that the pixels depend on.
"""

import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress

JPEG_MAGIC = b"\xff\xd8\xff"
PNG_MAGIC = b"\x89PNG\r\n\x1a\n"

_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
_PNG_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
_PNG_XMP_KEYWORD = b"XML:com.adobe.xmp"
_PNG_HEX_EXIF_KEYWORD = b"Raw profile type exif"
_MAX_INFLATED_BYTES = 256 << 10
"""Only this much of a compressed text chunk is searched, which bounds the cost of a zlib bomb."""

_JPEG_SEGMENT = re.compile(rb"[^\xff]*+\xff++([\xc0-\xcf\xdb-\xfe])(..)", re.DOTALL)
"""Any padding, the marker and the length of a segment before the first scan."""
_JPEG_METADATA_MARKERS = frozenset((*range(0xE1, 0xEE), 0xEF, 0xFE))
"""Comments and APPn, except APP0 (JFIF) and APP14 (Adobe), which select the colour space."""
_JPEG_APP1 = 0xE1
_JPEG_XMP_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"

_EXIF_PREFIX = b"Exif\0\0"
_TIFF_BYTE_ORDERS = {b"II": "<", b"MM": ">"}
_TIFF_INTEGER_FORMATS = {1: "B", 3: "H", 4: "I", 6: "b", 8: "h", 9: "i"}
_TIFF_ENTRY_BYTES = 12
_ORIENTATION_TAG = 0x0112
_XMP_ORIENTATION = re.compile(rb"""tiff:Orientation(?:=["']|>)([1-8])""")


def strip_metadata(content: bytes) -> tuple[bytes, int | None]:
    """Return the file without its metadata, and the orientation from EXIF, or else from XMP."""
    if content.startswith(PNG_MAGIC):
        stripped, exif, xmp = _split_png(content)
    elif content.startswith(JPEG_MAGIC):
        stripped, exif, xmp = _split_jpeg(content)
    else:
        return content, None
    orientation = _read_exif_orientation(exif)
    if orientation is None and (match := _XMP_ORIENTATION.search(xmp)):
        orientation = int(match[1])
    return stripped, orientation


def _split_jpeg(content: bytes) -> tuple[bytes, bytes, bytes]:
    """Return the stripped file, its EXIF and its XMP."""
    stripped, exif, xmp, offset = bytearray(content[:2]), b"", b"", 2
    while match := _JPEG_SEGMENT.match(content, offset):
        marker, end = match[1][0], match.start(2) + max(int.from_bytes(match[2]), 2)
        payload = content[match.end() : end]
        if marker not in _JPEG_METADATA_MARKERS:
            stripped += content[offset:end]
        elif marker == _JPEG_APP1 and payload.startswith(_EXIF_PREFIX):
            exif = exif or payload.removeprefix(_EXIF_PREFIX)
        elif marker == _JPEG_APP1 and payload.startswith(_JPEG_XMP_PREFIX):
            xmp = payload
        offset = end
    return b"".join((stripped, memoryview(content)[offset:])), exif, xmp


def _split_png(content: bytes) -> tuple[bytes, bytes, bytes]:
    """Return the stripped file, its EXIF and its XMP."""
    stripped, exif = bytearray(PNG_MAGIC), b""
    text_chunks: dict[bytes, tuple[bytes, bytes]] = {}
    for chunk_type, chunk in _iterate_png_chunks(content):
        if chunk_type in _PNG_PIXEL_CHUNKS:
            stripped += chunk
        elif chunk_type == b"eXIf":
            exif = bytes(chunk[8:-4])
        elif chunk_type in _PNG_TEXT_CHUNKS:
            keyword, _, payload = bytes(chunk[8:-4]).partition(b"\0")
            if keyword in (_PNG_XMP_KEYWORD, _PNG_HEX_EXIF_KEYWORD):
                text_chunks[keyword] = chunk_type, payload
    texts = {keyword: _decode_png_text(*chunk) for keyword, chunk in text_chunks.items()}
    if not exif and (profile := texts.get(_PNG_HEX_EXIF_KEYWORD)):
        # ImageMagick writes the profile's name and length, then its bytes in hexadecimal.
        digits = b"".join(profile.split()[2:])
        with suppress(ValueError):
            exif = bytes.fromhex(digits[: len(digits) // 2 * 2].decode())
    return bytes(stripped), exif, texts.get(_PNG_XMP_KEYWORD, b"")


def _iterate_png_chunks(content: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Yield each chunk's type and all of its bytes: length, type, data and checksum."""
    view, offset, chunk_type = memoryview(content), len(PNG_MAGIC), b""
    while offset + 8 <= len(content) and chunk_type != b"IEND":
        length, chunk_type = struct.unpack_from(">I4s", content, offset)
        yield chunk_type, view[offset : offset + length + 12]
        offset += length + 12


def _decode_png_text(chunk_type: bytes, payload: bytes) -> bytes:
    """`payload` is what follows the keyword and its terminator."""
    if chunk_type == b"iTXt":
        is_compressed, text = payload[:1] == b"\1", payload[2:].split(b"\0", 2)[-1]
    else:
        is_compressed = chunk_type == b"zTXt"
        text = payload[1:] if is_compressed else payload
    try:
        return zlib.decompressobj().decompress(text, _MAX_INFLATED_BYTES) if is_compressed else text
    except zlib.error:
        return b""


def _read_exif_orientation(exif: bytes) -> int | None:
    """Read that one entry of the first directory, so that no other tag's defect can hide it."""
    tiff = exif.removeprefix(_EXIF_PREFIX)
    with suppress(KeyError, struct.error):
        order = _TIFF_BYTE_ORDERS[tiff[:2]]
        (directory,) = struct.unpack_from(order + "I", tiff, 4)
        (entry_count,) = struct.unpack_from(order + "H", tiff, directory)
        for index in range(entry_count):
            offset = directory + 2 + index * _TIFF_ENTRY_BYTES
            tag, field_type, _, value = struct.unpack_from(order + "HHI4s", tiff, offset)
            if tag == _ORIENTATION_TAG:
                return int(struct.unpack_from(order + _TIFF_INTEGER_FORMATS[field_type], value)[0])
    return None
