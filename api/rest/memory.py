"""Routes for regions and memory bases."""

from typing import Annotated

from fastapi import Query, Request, Response

from api import openapi
from api.context import ContextDep, ServicesDep, new_router
from api.rest.paths import GRAPH, SESSION
from api.rest.schemas import LARGEST_SIZE, NewBase, NewRegion, WindowDep
from app.services.bases import BaseInfo, MemoryBases
from app.services.holdings import BaseKind
from app.services.records import Page
from app.services.regions import RegionInfo

router = new_router("memory")

_REGION = SESSION + "/regions/{name}"
_BASES = GRAPH + "/memory-bases"

_Offset = Annotated[int, Query(ge=0, le=LARGEST_SIZE)]


@router.get(SESSION + "/regions")
async def list_regions(session: str, services: ServicesDep, window: WindowDep) -> Page[RegionInfo]:
    """The session's regions."""
    return services.regions.page(session, window)


@router.put(_REGION, status_code=201)
async def create_region(
    session: str, name: str, body: NewRegion, services: ServicesDep
) -> RegionInfo:
    """A new region reads as zeros. An existing one keeps the bytes that still fit."""
    return await services.regions.create(session, name, body.bytes, body.device)


@router.get(_REGION)
async def get_region(session: str, name: str, services: ServicesDep) -> RegionInfo:
    """A region, and the graphs that have memory bases in it."""
    return services.regions.get(session, name)


@router.delete(_REGION, status_code=204)
async def delete_region(
    session: str, name: str, services: ServicesDep, force: bool = False
) -> None:
    """One that is in use needs `force`, which removes the memory bases in it."""
    await services.regions.delete(session, name, force=force)


@router.get(_REGION + "/data", response_class=Response, responses=openapi.BYTES_RESPONSES)
async def read_region(
    session: str,
    name: str,
    context: ContextDep,
    offset: _Offset = 0,
    size: Annotated[int | None, Query(alias="bytes", ge=0, le=LARGEST_SIZE)] = None,
) -> Response:
    """Raw bytes; by default all from the offset on."""
    most = context.request_limit.bytes
    content = await context.services.regions.read(session, name, offset, size, most)
    return Response(content, media_type=openapi.OCTETS)


@router.put(_REGION + "/data", status_code=204, openapi_extra=openapi.BYTES_REQUEST)
async def write_region(
    session: str, name: str, request: Request, context: ContextDep, offset: _Offset = 0
) -> None:
    """Write the body at the offset. The memory of loaded graphs cannot be written."""
    await context.services.regions.write(session, name, offset, await context.body_of(request))


@router.get(_BASES)
async def get_memory_bases(session: str, graph: str, services: ServicesDep) -> MemoryBases:
    """The graph's memory bases, and the bytes that each kind needs."""
    return services.bases.get(session, graph)


@router.put(_BASES + "/{kind}")
async def set_memory_base(
    session: str, graph: str, kind: BaseKind, body: NewBase, services: ServicesDep
) -> BaseInfo:
    """Place one kind of the graph's memory at an offset in a region."""
    return await services.bases.set(session, graph, kind, body.region, body.offset)


@router.delete(_BASES + "/{kind}", status_code=204)
async def delete_memory_base(
    session: str, graph: str, kind: BaseKind, services: ServicesDep
) -> None:
    """Give one kind of the graph's memory back to the device."""
    await services.bases.delete(session, graph, kind)


@router.delete(_BASES, status_code=204)
async def delete_memory_bases(session: str, graph: str, services: ServicesDep) -> None:
    """Give all of the graph's memory back to the device."""
    await services.bases.delete(session, graph, None)
