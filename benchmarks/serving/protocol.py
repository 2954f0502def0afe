"""Tensors in a body of the Open Inference Protocol, as JSON or in binary."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import orjson

LENGTH_HEADER = "Inference-Header-Content-Length"

Side = Literal["inputs", "outputs"]

_DTYPES: dict[str, np.dtype] = {"FP32": np.dtype(np.float32), "INT64": np.dtype(np.int64)}
_DATATYPES = {dtype: name for name, dtype in _DTYPES.items()}


@dataclass(frozen=True)
class Message:
    body: bytes
    headers: dict[str, str]


def encode(side: Side, tensors: Mapping[str, np.ndarray], binary: bool) -> Message:
    """A binary request asks for a binary answer."""
    entries = [
        {"name": name, "shape": array.shape, "datatype": _DATATYPES[array.dtype]}
        | (
            {"parameters": {"binary_data_size": array.nbytes}}
            if binary
            else {"data": array.ravel()}
        )
        for name, array in tensors.items()
    ]
    document: dict[str, object] = {side: entries}
    if binary and side == "inputs":
        document["parameters"] = {"binary_data_output": True}
    text = orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)
    if not binary:
        return Message(text, {"Content-Type": "application/json"})
    body = b"".join([text, *(array.tobytes() for array in tensors.values())])
    return Message(body, {LENGTH_HEADER: str(len(text))})


def decode(side: Side, body: bytes, headers: Mapping[str, str]) -> dict[str, np.ndarray]:
    offset = int(headers.get(LENGTH_HEADER, len(body)))
    entries: list[dict[str, Any]] = orjson.loads(body[:offset])[side]
    tensors = {}
    for entry in entries:
        dtype = _DTYPES[entry["datatype"]]
        if "data" in entry:
            array = np.array(entry["data"], dtype)
        else:
            size = entry["parameters"]["binary_data_size"]
            array = np.frombuffer(body, dtype, size // dtype.itemsize, offset)
            offset += size
        tensors[entry["name"]] = array.reshape(entry["shape"])
    return tensors
