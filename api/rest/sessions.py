"""Routes for sessions."""

from api.context import ServicesDep, new_router
from api.rest.schemas import NewSession, OptionsUpdate, WindowDep
from app.services.records import Page, Session

router = new_router("sessions", "/sessions")


@router.get("")
async def list_sessions(services: ServicesDep, window: WindowDep) -> Page[Session]:
    return services.sessions.page(window)


@router.post("", status_code=201)
async def create_session(body: NewSession, services: ServicesDep) -> Session:
    return await services.sessions.create(body.name, body.options)


@router.get("/{session}")
async def get_session(session: str, services: ServicesDep) -> Session:
    return services.catalog.session(session)


@router.patch("/{session}")
async def update_session(session: str, body: OptionsUpdate, services: ServicesDep) -> Session:
    """Graphs that inherit a changed option are rebuilt in the background."""
    return await services.sessions.update(session, body.options)


@router.delete("/{session}", status_code=204)
async def delete_session(session: str, services: ServicesDep, force: bool = False) -> None:
    """A session that has graphs needs `force`, which deletes them too."""
    await services.sessions.delete(session, force=force)
