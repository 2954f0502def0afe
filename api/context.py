"""What routes are given, and the router that they are declared on."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Depends, Request

from api.access import Access
from api.routing import StrictRoute
from api.wire import SizeLimit, read_body
from app.services.assembly import Services


@dataclass(frozen=True)
class Context:
    services: Services
    access: Access
    request_limit: SizeLimit
    upload_limit: SizeLimit

    async def body_of(self, request: Request) -> bytes:
        """A body that may hold tensors."""
        return await read_body(request.receive, dict(request.scope["headers"]), self.request_limit)


async def _context(request: Request) -> Context:
    context: Context = request.app.state.context
    return context


async def _services(request: Request) -> Services:
    return (await _context(request)).services


ContextDep = Annotated[Context, Depends(_context)]
ServicesDep = Annotated[Services, Depends(_services)]


def new_router(tag: str, prefix: str = "") -> APIRouter:
    return APIRouter(prefix=prefix, tags=[tag], route_class=StrictRoute)
