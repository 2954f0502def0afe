"""Puts the OpenAPI document into the form from which generators make clean clients."""

import json
import re
from typing import Any

from api.openapi_examples import Json

_PAGE = re.compile(r'(?<=["/])Page_(\w+)_(?=")')


def tidied(generated: Json) -> Json:
    document: Json = json.loads(_PAGE.sub(r"\1Page", json.dumps(generated)))
    for name, schema in document["components"]["schemas"].items():
        _tidy_schema(schema)
        schema["title"] = name
    for operations in document["paths"].values():
        for operation in operations.values():
            _tidy_operation(operation)
    return document


def _tidy_operation(operation: Json) -> None:
    operation["summary"] = operation["summary"].capitalize()
    for parameter in operation.get("parameters", ()):
        _tidy_schema(parameter["schema"])
    for body in (operation.get("requestBody", {}), *operation["responses"].values()):
        for content in body.get("content", {}).values():
            if "itemSchema" in content:  # One server-sent event. Only OpenAPI 3.2 has the field.
                # Some tools read the schema as one event's, and others as the whole body's.
                content["schema"] = {"anyOf": [content.pop("itemSchema"), {"type": "string"}]}
            schema = content["schema"]
            if schema.get("anyOf", [])[1:] == [{"type": "null"}]:  # A body that may be left out.
                content["schema"] = schema["anyOf"][0]
            _tidy_schema(content["schema"])


def _tidy_schema(schema: Any) -> None:
    """A generator names a class after any title, and those of fields are not unique."""
    if not isinstance(schema, dict):
        return
    schema.pop("title", None)
    if schema.get("type") == "array" and "prefixItems" not in schema:
        schema.setdefault("items", {})
    if schema.get("type") == "object" and "properties" not in schema:
        schema.setdefault("additionalProperties", True)  # TypeScript would take it for empty.
    fields = schema.get("properties", {}).values()
    nested = (schema.get("items"), schema.get("additionalProperties"), *schema.get("anyOf", ()))
    for part in (*fields, *nested, *schema.get("prefixItems", ())):
        _tidy_schema(part)
