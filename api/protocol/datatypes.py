"""The protocol's names for element types, and its encoding of strings."""

import struct
from collections.abc import Iterable

from app.errors import InputError
from app.workers.tensors import is_container

DTYPES = {
    "BOOL": "bool",
    **{f"{sign}int{n}".upper(): f"{sign}int{n}" for sign in ("u", "") for n in (8, 16, 32, 64)},
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "BYTES": "string",
}
_DATATYPES = {dtype: datatype for datatype, dtype in DTYPES.items()}
_LENGTH = struct.Struct("<I")


def datatype_of(dtype: str) -> str:
    """Sequences and maps travel as JSON text. A type that the protocol lacks keeps its name."""
    return _DATATYPES.get(dtype) or ("BYTES" if is_container(dtype) else dtype.upper())


def pack_strings(strings: Iterable[str]) -> bytes:
    return b"".join(_LENGTH.pack(len(each)) + each for each in map(str.encode, strings))


def unpack_strings(name: str, data: memoryview) -> list[str]:
    strings, end = [], 0
    try:
        while end < len(data):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            strings.append(str(data[start:end], "utf-8"))
    except struct.error:
        pass
    except UnicodeDecodeError:
        raise InputError(f"Input {name!r} has an element that is not UTF-8 text.") from None
    if end != len(data):
        raise InputError(
            f"Input {name!r} is not a series of 4-byte lengths, each with its content."
        )
    return strings
