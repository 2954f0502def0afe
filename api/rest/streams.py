"""Routes for streams."""

from api.context import ServicesDep, new_router
from api.rest.paths import SESSION
from api.rest.schemas import WindowDep
from app.services.records import Page
from app.services.streams import StreamInfo

router = new_router("streams", SESSION + "/streams")


@router.get("")
async def list_streams(session: str, services: ServicesDep, window: WindowDep) -> Page[StreamInfo]:
    """The session's streams."""
    return services.streams.page(session, window)


@router.put("/{name}", status_code=201)
async def create_stream(session: str, name: str, services: ServicesDep) -> StreamInfo:
    """Create a stream, unless it exists."""
    return await services.streams.create(session, name)


@router.get("/{name}")
async def get_stream(session: str, name: str, services: ServicesDep) -> StreamInfo:
    """How much work a stream has, and any error."""
    return services.streams.get(session, name)


@router.delete("/{name}", status_code=204)
async def delete_stream(
    session: str, name: str, services: ServicesDep, force: bool = False
) -> None:
    """One that has pending work needs `force`."""
    await services.streams.delete(session, name, force=force)


@router.post("/{name}/synchronize")
async def synchronize_stream(session: str, name: str, services: ServicesDep) -> StreamInfo:
    """Wait for all work so far. Its first error comes as a 409, and the stream then goes on."""
    return await services.streams.synchronize(session, name)
