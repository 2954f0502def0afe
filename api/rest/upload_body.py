"""Streams an upload to disk: a model file as the whole body, or a multipart form."""

import asyncio
import json
from collections.abc import Callable
from typing import NamedTuple

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.requests import Request

from api.wire import SizeLimit
from app.errors import OptionError
from app.json_keys import build_unique_object
from app.services.errors import RequestError
from app.services.options import OptionValues
from app.services.uploads import Upload
from app.store import IncomingFile, Staging

_WRITE_BYTES = 1 << 20
_OPTIONS_LIMIT = SizeLimit(1 << 20, "the limit for options")
_MOST_FILES = 20_000


class FormFields(NamedTuple):
    """The names of a form's main file, of the files that go with it, and of its options."""

    main: str
    others: str
    options: str | None


_GRAPH_FORM = FormFields("model", "external_data", "options")


async def read_upload(
    request: Request, staging: Staging, limit: SizeLimit, fields: FormFields = _GRAPH_FORM
) -> Upload:
    limit.check(int(request.headers.get("content-length", 0)))
    kind, parameters = parse_options_header(request.headers.get("content-type"))
    if kind.lower() != b"multipart/form-data":
        model = staging.new_file()
        await _stream(request, model.append, limit)
        return Upload(model)
    try:
        form = _Form(parameters.get(b"boundary", b""), staging, fields)
        await _stream(request, form.parser.write, limit)
    except FormParserError as error:
        raise RequestError(f"The multipart body is malformed: {error}", "invalid_body") from None
    return form.upload()


async def _stream(request: Request, write: Callable[[bytes], object], limit: SizeLimit) -> None:
    pending, size = bytearray(), 0
    async for chunk in request.stream():
        size += len(chunk)
        limit.check(size)
        pending += chunk
        if len(pending) >= _WRITE_BYTES:
            await asyncio.to_thread(write, bytes(pending))
            pending.clear()
    await asyncio.to_thread(write, bytes(pending))


class _Form:
    """A file's name is only ever a label: it is never used as a path."""

    def __init__(self, boundary: bytes, staging: Staging, fields: FormFields) -> None:
        self._fields = fields
        self._staging = staging
        self._single: dict[str, IncomingFile] = {}
        self._external: dict[str, IncomingFile] = {}
        self._header = bytearray()
        self._value = bytearray()
        self._disposition = b""
        self._file: IncomingFile | None = None
        self._whole = False
        self.parser = MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: self._header.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
                "on_header_end": self._end_header,
                "on_headers_finished": self._start_part,
                "on_part_data": self._write,
                "on_end": self._end,
            },
        )

    def _end_header(self) -> None:
        if self._header.lower() == b"content-disposition":
            self._disposition = bytes(self._value)
        self._header.clear()
        self._value.clear()

    def _start_part(self) -> None:
        _, parameters = parse_options_header(self._disposition)
        self._disposition = b""
        field = parameters.get(b"name", b"").decode(errors="replace")
        if field not in self._fields:
            known = ", ".join(filter(None, self._fields))
            raise RequestError(f"The form's fields are {known}, not {field!r:.60}.")
        files, name = self._single, field
        if field == self._fields.others:
            files, name = self._external, parameters.get(b"filename", b"").decode(errors="replace")
        if name in files:
            raise RequestError(f"The form has {name!r:.200} twice.")
        if len(files) >= _MOST_FILES:
            raise RequestError(f"The form has over {_MOST_FILES:,} files. Save the data as one.")
        self._file = files[name] = self._staging.new_file()

    def _write(self, data: bytes, start: int, end: int) -> None:
        assert self._file is not None
        self._file.append(memoryview(data)[start:end])

    def _end(self) -> None:
        self._whole = True

    def upload(self) -> Upload:
        if not self._whole:
            raise RequestError("The multipart body is cut off. Upload it again.", "cut_off")
        main = self._fields.main
        if main not in self._single:
            raise RequestError(f"The form has no {main}. Add it: -F {main}=@FILE.")
        return Upload(self._single[main], self._external, self._options())

    def _options(self) -> OptionValues:
        file = self._single.get("options")
        if file is None or not file.size:
            return {}
        _OPTIONS_LIMIT.check(file.size)
        try:
            text = file.path.read_text("utf-8-sig")
            options = json.loads(text, object_pairs_hook=build_unique_object)
        except (RecursionError, ValueError) as error:
            raise OptionError(f"The form's options are not JSON: {error}") from None
        if not isinstance(options, dict):
            raise OptionError('The form\'s options must be an object, like {"gears": [1, 8]}.')
        return options
