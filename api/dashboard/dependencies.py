"""What the dashboard's routes are given."""

from collections.abc import Callable
from typing import Annotated

from fastapi import Depends, Query, Request

from api.context import ServicesDep
from api.dashboard.traffic import Load, Traffic
from api.rest.schemas import LARGEST_NUMBER
from app.services.options import OptionValues
from app.services.records import Version, Window

RECENT = Window(0, 8)

_ROWS = 50


async def _window(offset: Annotated[int, Query(ge=0, le=LARGEST_NUMBER)] = 0) -> Window:
    return Window(offset, _ROWS)


async def _traffic(request: Request, services: ServicesDep) -> Callable[[Version], Load]:
    traffic: Traffic = request.app.state.traffic
    return lambda version: traffic.load(version.id, services.runs.stats(version))


async def _default_options(request: Request) -> OptionValues:
    defaults: OptionValues = request.app.state.default_options
    return defaults


async def _origin(request: Request) -> str:
    return f"{request.url.scheme}://{request.url.netloc}"


WindowDep = Annotated[Window, Depends(_window)]
TrafficDep = Annotated[Callable[[Version], Load], Depends(_traffic)]
DefaultOptionsDep = Annotated[OptionValues, Depends(_default_options)]
OriginDep = Annotated[str, Depends(_origin)]
