"""What the OpenAPI document says of errors, and of bodies that routes read or write themselves."""

from collections.abc import Callable
from functools import cache
from typing import Any

import msgspec
from fastapi import FastAPI
from pydantic import TypeAdapter

from api.formats.npz import NPZ
from api.openapi_examples import add_examples
from api.openapi_tidying import tidied
from api.problems import PROBLEM_JSON, Problem

_REFERENCE = "#/components/schemas/{name}"
_BINARY = {"schema": {"type": "string", "format": "binary"}}
OCTETS = "application/octet-stream"


class ProtocolError(msgspec.Struct):
    error: str
    code: str


class RunOutputs(msgspec.Struct):
    outputs: dict[str, Any]


class InferResponseOutput(msgspec.Struct):
    name: str
    datatype: str
    shape: list[int]
    data: list[Any] | msgspec.UnsetType = msgspec.UNSET
    parameters: dict[str, int] | msgspec.UnsetType = msgspec.UNSET


class InferResponse(msgspec.Struct):
    model_name: str
    model_version: str
    outputs: list[InferResponseOutput]
    id: str | msgspec.UnsetType = msgspec.UNSET


def _schema(kind: type) -> dict[str, Any]:
    return {"schema": {"$ref": _REFERENCE.format(name=kind.__name__)}}


def errors(kind: type) -> dict[int | str, dict[str, Any]]:
    content = {PROBLEM_JSON if kind is Problem else "application/json": _schema(kind)}
    return {
        "4XX": {"description": "The request was refused.", "content": content},
        "5XX": {"description": "The server failed, or a timeout expired.", "content": content},
    }


def _request(content: dict[str, Any], required: bool = True) -> dict[str, Any]:
    return {"requestBody": {"required": required, "content": content}}


def run_request(kind: type, required: bool = True) -> dict[str, Any]:
    form = {"schema": {"type": "object", "additionalProperties": _BINARY["schema"]}}
    file = {"schema": _BINARY["schema"] | {"description": "A .npz, .npy, JPEG or PNG file."}}
    content = {"application/json": _schema(kind), OCTETS: file, "multipart/form-data": form}
    return _request(content, required)


def json_or_file(kind: type, required: bool = True) -> dict[str, Any]:
    return _request({"application/json": _schema(kind), OCTETS: _BINARY}, required)


BYTES_REQUEST = _request({OCTETS: _BINARY})
BYTES_RESPONSES: dict[int | str, dict[str, Any]] = {200: {"content": {OCTETS: _BINARY}}}


RUN_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"content": {"application/json": _schema(RunOutputs), NPZ.decode(): _BINARY}}
}


def json_or_file_responses(kind: type) -> dict[int | str, dict[str, Any]]:
    return {200: {"content": {"application/json": _schema(kind), OCTETS: _BINARY}}}


def inference_bodies(kind: type) -> dict[str, Any]:
    return {"openapi_extra": json_or_file(kind), "responses": json_or_file_responses(InferResponse)}


_UPLOAD_FORM = {
    "type": "object",
    "required": ["model"],
    "properties": {
        "model": _BINARY["schema"],
        "external_data": {"type": "array", "items": _BINARY["schema"]},
        "options": {"type": "string", "description": "Options, as JSON."},
    },
}
UPLOAD_REQUEST = _request({OCTETS: _BINARY, "multipart/form-data": {"schema": _UPLOAD_FORM}})


def flow_upload(definition: type) -> dict[str, Any]:
    files = {"type": "array", "items": _BINARY["schema"]}
    properties = {"definition": _BINARY["schema"], "files": files}
    form = {"type": "object", "required": ["definition"], "properties": properties}
    return _request(
        {"application/json": _schema(definition), "multipart/form-data": {"schema": form}}
    )


def json_bodies(request: type, response: type) -> dict[str, Any]:
    """Each field of `request` but `inputs` is also a query parameter."""
    fields = msgspec.json.schema_components([request])[1][request.__name__]["properties"]
    parameters = [
        {"name": name, "in": "query", "required": False, "schema": _drop_default(schema)}
        for name, schema in fields.items()
        if name != "inputs"
    ]
    return {
        "openapi_extra": json_or_file(request, required=False) | {"parameters": parameters},
        "responses": {200: {"content": {"application/json": _schema(response)}}},
    }


def _drop_default(schema: dict[str, Any]) -> dict[str, Any]:
    """A generated client would send a parameter's default, which overrides the body's field."""
    return {key: value for key, value in schema.items() if key != "default"}


def completed(
    app: FastAPI, bodies: list[type], needs_token: bool, base_url: str
) -> Callable[[], dict[str, Any]]:
    """The app's document, with the schemas that FastAPI does not meet in any route's signature."""
    generate = app.openapi

    @cache
    def document() -> dict[str, Any]:
        generated = generate()
        kinds = [ProtocolError, RunOutputs, InferResponse, *bodies]
        components = generated["components"]
        components["schemas"] |= msgspec.json.schema_components(kinds, ref_template=_REFERENCE)[1]
        components["schemas"]["Problem"] = TypeAdapter(Problem).json_schema()
        if needs_token:
            components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
            generated["security"] = [{"token": []}]
        finished = tidied(generated)
        add_examples(finished, base_url)
        return finished

    return document
