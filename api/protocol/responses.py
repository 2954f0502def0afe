"""Writes an inference response."""

from typing import Any

import orjson

from api.formats.json_tensors import dump_plain, write_values
from api.protocol.classification import rank_classes
from api.protocol.datatypes import datatype_of, pack_strings
from api.protocol.requests import HEADER_LENGTH, InferRequest
from api.wire import Reply
from app.compiler.signature import Signature
from app.workers.tensors import Tensor, is_container


def write_response(
    model: str, version: int, signature: Signature, request: InferRequest, outputs: list[Tensor]
) -> Reply:
    all_binary = bool(request.parameters and request.parameters.binary_data_output)
    entries = []
    blocks: list[bytes | memoryview] = []
    for index, tensor in enumerate(outputs):
        binary = all_binary
        if is_container(tensor.dtype):
            tensor = _as_json_strings(tensor)
        if asked := request.outputs and request.outputs[index].parameters:
            binary = all_binary if asked.binary_data is None else asked.binary_data
            if asked.classification:
                tensor = rank_classes(tensor, asked.classification, signature)
        datatype = datatype_of(tensor.dtype)
        entry: dict[str, Any] = {"name": tensor.name, "datatype": datatype, "shape": tensor.shape}
        if binary:
            data = tensor.content
            blocks.append(pack_strings(data) if isinstance(data, list) else data)
            entry["parameters"] = {"binary_data_size": len(blocks[-1])}
        else:
            entry["data"] = write_values(tensor, flat=True)
        entries.append(entry)
    document = {"model_name": model, "model_version": str(version), "outputs": entries}
    if request.id is not None:
        document["id"] = request.id
    head = orjson.dumps(document)
    if not blocks:
        return Reply(head)
    length = [(HEADER_LENGTH, b"%d" % len(head))]
    return Reply(b"".join([head, *blocks]), b"application/octet-stream", 200, length)


def _as_json_strings(container: Tensor) -> Tensor:
    """One string for each item of a sequence, or one for any other container."""
    value = container.content[0]
    items = value if isinstance(value, list) else [value]
    return Tensor(container.name, "string", (len(items),), [dump_plain(i).decode() for i in items])
