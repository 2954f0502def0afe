"""Parses JSON that carries tensors, without making a Python object of each number."""

import codecs
import json
import math
import re
from typing import Any

import msgspec
import numpy as np
import simdjson

from app.json_keys import DuplicateKeyError, build_unique_object
from app.services.errors import RequestError
from app.workers.numbers import EXACT_IN_FLOAT64

_SMALL_BODY_BYTES = 8192
_SMALL_ARRAY = 256
_KEY_END = re.compile(rb'"\s*:')
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")


class JsonBody[Document]:
    """In fields of type Any, a large block of numbers arrives as a NumPy array.

    A key that occurs twice in one object is refused.
    """

    def __init__(self, kind: type[Document], expected: str) -> None:
        self._kind = kind
        self._expected = expected

    def parse(self, body: bytes) -> Document:
        try:
            document = _parse_small(body) if len(body) <= _SMALL_BODY_BYTES else _parse_large(body)
            return msgspec.convert(document, self._kind)
        except (KeyError, RecursionError, RuntimeError, TypeError, ValueError):
            return self._parse_patiently(body)

    def _parse_patiently(self, body: bytes) -> Document:
        """Also takes a byte-order mark, 1.0 for a size, and NaN and Infinity as Python has them."""
        try:
            text = body.decode("utf-8-sig")
            document = json.loads(text, parse_float=_finite, object_pairs_hook=build_unique_object)
            if _SURROGATE.search(body):
                json.dumps(document, ensure_ascii=False).encode()  # Raises for half of a pair.
            return convert_document(document, self._kind)
        except (RecursionError, ValueError) as error:
            raise RequestError(f"Expected {self._expected}, but: {error}", "invalid_body") from None


def convert_document[Document](document: Any, kind: type[Document]) -> Document:
    """Convert parsed JSON to `kind`. 1.0 passes as an integer, and nothing else changes type."""
    try:
        return msgspec.convert(document, kind)
    except msgspec.ValidationError:
        return msgspec.convert(_convert_integral_floats(document), kind)


def _convert_integral_floats(value: Any) -> Any:
    """-0.0 stays a float, and so does a number large enough to have lost digits."""
    if isinstance(value, dict):
        return {key: _convert_integral_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_convert_integral_floats(item) for item in value]
    if isinstance(value, float) and value.is_integer() and abs(value) < EXACT_IN_FLOAT64:
        return int(value) if value or math.copysign(1, value) > 0 else value
    return value


def check_unique_keys(body: bytes) -> None:
    """Refuse a duplicate key. Any other defect is left to the parser that reads `body` next."""
    try:
        json.loads(body, object_pairs_hook=build_unique_object)
    except DuplicateKeyError as error:
        raise RequestError(f"The body is ambiguous: {error}.", "invalid_body") from None
    except (RecursionError, ValueError):
        return


def _finite(text: str) -> float:
    number = float(text)
    if math.isinf(number):
        raise ValueError(f"{text:.40} is too large for any type")
    return number


def _parse_small(body: bytes) -> Any:
    """A colon follows each key, so a document that has a key for every colon has lost none."""
    document = msgspec.json.decode(body)
    key_count = _count_keys(document) if type(document) is dict else 0
    # For one byte, `replace` searches many times faster than `count`.
    colon_count = len(body) - len(body.replace(b":", b""))
    if colon_count != key_count and len(_KEY_END.findall(body)) != key_count:
        json.loads(body, object_pairs_hook=build_unique_object)
    return document


def _count_keys(document: dict[str, Any]) -> int:
    """A lower bound: it enters only the lists that start with an object."""
    count = len(document)
    for value in document.values():
        if type(value) is dict:
            count += _count_keys(value)
        elif type(value) is list and value and type(value[0]) is dict:
            for item in value:
                count += _count_keys(item) if type(item) is dict else 0
    return count


def _parse_large(body: bytes) -> Any:
    reader = _BlockReader()
    document = reader.read(simdjson.Parser().parse(body.removeprefix(codecs.BOM_UTF8)))
    # simdjson flattens whatever it finds; this count shows an array that hid among the numbers.
    if reader.blocks and reader.brackets != np.count_nonzero(np.frombuffer(body, "u1") == ord("[")):
        return msgspec.json.decode(body)
    return document


class _BlockReader:
    def __init__(self) -> None:
        self.blocks = 0
        self.brackets = 0

    def read(self, value: Any) -> Any:
        if isinstance(value, simdjson.Object):
            return build_unique_object([(self.read(key), self.read(value[key])) for key in value])
        if not isinstance(value, simdjson.Array):
            self.brackets += value.count("[") if isinstance(value, str) else 0
            return value
        shape = []
        first: Any = value
        while isinstance(first, simdjson.Array):
            shape.append(len(first))
            first = first[0] if shape[-1] else None
        if type(first) in (int, float) and math.prod(shape) >= _SMALL_ARRAY:
            return self._block(value, shape)
        self.brackets += 1
        return [self.read(item) for item in value]

    def _block(self, value: Any, shape: list[int]) -> np.ndarray:
        self.blocks += 1
        rows = [value]
        for size in shape[1:]:
            self.brackets += len(rows)
            rows = [row for outer in rows for row in outer]
            if set(map(len, rows)) != {size}:
                raise ValueError("rows of unequal length")
        self.brackets += len(rows)
        try:
            return np.frombuffer(value.as_buffer(of_type="i"), np.int64).reshape(shape)
        except TypeError:
            return np.frombuffer(value.as_buffer(of_type="d"), np.float64).reshape(shape)
