"""The parameters of the routes that add a version of a graph or flow."""

from typing import Annotated, Any

from fastapi import Depends, Path, Query

from app.services.version_requests import MAX_VERSION, SourceRequirement, VersionRequest

VersionInPath = Annotated[int, Path(ge=0, le=MAX_VERSION)]

_Source = Query(min_length=1, max_length=4096, description="Where the model is from, as a label.")
_RequireSource = Query(description="Refuse unless the last recorded `source` is this upload's.")


async def _read_version_request(
    compile: bool = True,
    source: Annotated[str | None, _Source] = None,
    require_source: Annotated[SourceRequirement | None, _RequireSource] = None,
) -> VersionRequest:
    return VersionRequest(None, compile, source, require_source)


VersionRequestDep = Annotated[VersionRequest, Depends(_read_version_request)]


def describe_unchanged(view: type) -> dict[int | str, dict[str, Any]]:
    return {200: {"model": view, "description": "The version exists, with the same content."}}
