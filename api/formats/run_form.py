"""A run's inputs as a multipart form, or as one picture file: what `curl -F` and browsers send."""

from collections.abc import Mapping
from typing import Any, Protocol

from python_multipart import FormParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from api.formats import npz, pictures
from api.formats.json_body import JsonBody
from api.formats.run_body import read_input
from api.wire import SizeLimit
from app.compiler.images import ImageInput
from app.compiler.signature import Signature, TensorSpec
from app.errors import InputError
from app.services.errors import RequestError
from app.services.run_requests import RunRequest
from app.workers.tensors import Tensor

FORM = b"multipart/form-data"

_MOST_PARTS = 4096
_VALUE: JsonBody[Any] = JsonBody(Any, "a picture, a .npy file or JSON in each field of the form")


class Takes(Protocol):
    """A graph's version, or a flow."""

    @property
    def interface(self) -> Signature: ...

    @property
    def image_inputs(self) -> Mapping[str, ImageInput]: ...


def read_picture(body: bytes, model: Takes, limit: SizeLimit) -> RunRequest:
    names = list(model.image_inputs)
    if len(names) != 1:
        raise InputError(
            f"A picture as the whole body needs a graph with one image input, but this has "
            f"{names}. Set the option image_inputs, or name the input: curl -F NAME=@picture.jpg."
        )
    return _read_fields({names[0]: [body]}, model, limit)


def read_form(body: bytes, content_type: bytes, model: Takes, limit: SizeLimit) -> RunRequest:
    return _read_fields(_fields(body, content_type), model, limit)


def _read_fields(fields: Mapping[str, list[bytes]], model: Takes, limit: SizeLimit) -> RunRequest:
    specs, reader = (
        {spec.name: spec for spec in model.interface.all_inputs},
        pictures.PictureReader(limit),
    )
    inputs = []
    for name, parts in fields.items():
        if name not in specs:
            names = model.interface.describe_inputs()
            detail = f"The model takes the inputs {names}, but the form has {name!r:.200}."
            raise InputError(detail, "unknown_input")
        image = model.image_inputs.get(name)
        if image and not parts[0].lstrip().startswith((npz.NPY_MAGIC, b"[", b"{")):
            inputs.append(reader.read(name, image, parts))
        else:
            inputs.append(_read_tensor(specs[name], parts))
    return RunRequest(inputs)


def _read_tensor(spec: TensorSpec, parts: list[bytes]) -> Tensor:
    if parts[0].startswith(pictures.MAGIC):
        raise InputError(
            f"The input {spec.name!r} got a picture, but takes {spec.dtype} numbers. Set the "
            "option image_inputs to say how a picture becomes those."
        )
    if len(parts) > 1:
        raise InputError(f"The form has the input {spec.name!r} {len(parts)} times.")
    if parts[0].startswith(npz.NPY_MAGIC):
        return npz.read_npy(parts[0], Signature((spec,), ()))[0]
    return read_input(spec, _VALUE.parse(parts[0]))


def _fields(body: bytes, content_type: bytes) -> dict[str, list[bytes]]:
    found: list[tuple[bytes, bytes]] = []
    ends: list[None] = []

    def add(name: bytes | None, content: bytes | None) -> None:
        found.append((name or b"", content or b""))
        if len(found) > _MOST_PARTS:
            raise RequestError(f"A form may have up to {_MOST_PARTS:,} fields.")

    def add_file(file: Any) -> None:
        add(file.field_name, file.file_object.getvalue())

    try:
        parser = FormParser(
            FORM.decode(),
            lambda field: add(field.field_name, field.value),
            add_file,
            lambda: ends.append(None),
            parse_options_header(content_type)[1].get(b"boundary"),
            config={"MAX_MEMORY_FILE_SIZE": len(body) + 1},
        )
        parser.write(body)
    except FormParserError as error:
        raise RequestError(f"The multipart body is malformed: {error}", "invalid_body") from None
    if not ends:
        raise RequestError("The multipart body is cut off. Send it again.", "cut_off")
    fields: dict[str, list[bytes]] = {}
    for name, content in found:
        fields.setdefault(name.decode(errors="replace"), []).append(content)
    return fields
