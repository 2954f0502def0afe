"""Routes for variables, and for the sequences that have their own values of them."""

from fastapi import Request, Response

from api import openapi
from api.context import ContextDep, ServicesDep, new_router
from api.formats import run_body, variable_body
from api.formats.variable_body import VariableValue, VariableValues
from api.rest.paths import SESSION
from api.rest.schemas import WindowDep
from app.services.records import Page
from app.services.sequences import SequenceInfo
from app.services.variables import VariableInfo

router = new_router("variables", SESSION)


@router.get("/variables")
async def list_variables(
    session: str, services: ServicesDep, window: WindowDep
) -> Page[VariableInfo]:
    """The session's variables, without their values."""
    return services.variables.page(session, window)


@router.patch("/variables", openapi_extra=openapi.json_or_file(VariableValues))
async def set_variables(session: str, request: Request, context: ContextDep) -> Page[VariableInfo]:
    """Create or replace several at once: a run sees all of the old values, or all of the new."""
    body = await context.body_of(request)
    existing = context.services.catalog.holdings(session).variables
    values = variable_body.read_several(body, context.request_limit, existing)
    written = await context.services.variables.set(session, values)
    return Page(written, len(written))


@router.put(
    "/variables/{name}",
    openapi_extra=openapi.json_or_file(VariableValue),
    responses={201: {"model": VariableInfo}},
)
async def set_variable(
    session: str, name: str, request: Request, response: Response, context: ContextDep
) -> VariableInfo:
    """Create it (201), or replace its value."""
    body = await context.body_of(request)
    existing = context.services.catalog.holdings(session).variables
    value = variable_body.read_one(name, body, context.request_limit, existing)
    (written,) = await context.services.variables.set(session, [value])
    response.status_code = 201 if written.revision == 1 else 200
    return written


@router.get("/variables/{name}")
async def get_variable(session: str, name: str, services: ServicesDep) -> VariableInfo:
    """A variable's type and shape, and the graphs that are bound to it."""
    return services.variables.get(session, name)


@router.get("/variables/{name}/data", responses=openapi.json_or_file_responses(VariableValue))
async def get_variable_data(
    session: str, name: str, request: Request, services: ServicesDep
) -> Response:
    """As JSON, or with `Accept: application/octet-stream` as a .npy file."""
    as_file = run_body.wants_npz(dict(request.scope["headers"]))
    return variable_body.write_one(await services.variables.read(session, name), as_file).response()


@router.delete("/variables/{name}", status_code=204)
async def delete_variable(
    session: str, name: str, services: ServicesDep, force: bool = False
) -> None:
    """One that a graph is bound to needs `force`."""
    await services.variables.delete(session, name, force=force)


@router.get("/sequences")
async def list_sequences(
    session: str, services: ServicesDep, window: WindowDep
) -> Page[SequenceInfo]:
    """The sequences that are open."""
    return services.sequences.page(session, window)


@router.delete("/sequences/{sequence_id:path}", status_code=204)
async def end_sequence(session: str, sequence_id: str, services: ServicesDep) -> None:
    """End a sequence, and free its state."""
    services.sequences.delete(session, sequence_id)
