"""The path of a graph, and the parameters that pick one of its versions."""

from typing import Annotated

from fastapi import Depends, Query

from api.context import ServicesDep
from app.services.records import Version
from app.services.version_requests import MAX_VERSION

SESSION = "/sessions/{session}"
GRAPHS = SESSION + "/graphs"
GRAPH = GRAPHS + "/{graph}"

VersionNumber = Annotated[int | None, Query(ge=0, le=MAX_VERSION)]


async def _version(
    session: str, graph: str, services: ServicesDep, version: VersionNumber = None
) -> Version:
    return services.catalog.graph(session, graph).version(version)


VersionDep = Annotated[Version, Depends(_version)]
