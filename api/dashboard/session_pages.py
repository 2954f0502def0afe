"""The list of sessions, and the pages of one."""

from collections import Counter
from typing import Any

from fastapi import Response

from api.context import ServicesDep, new_router
from api.dashboard.dependencies import RECENT, DefaultOptionsDep, OriginDep, TrafficDep, WindowDep
from api.dashboard.option_form import option_fields
from api.dashboard.region_map import region_maps
from api.dashboard.rendering import page
from app.services.holdings import BaseKind
from app.services.job_table import JobFilter
from app.services.records import Page

router = new_router("dashboard", "/sessions")


@router.get("")
async def all_sessions(services: ServicesDep, window: WindowDep) -> Response:
    return page(
        "sessions.html",
        sessions=services.sessions.page(window),
        counts=Counter(graph.session for graph in services.catalog.graphs()),
        window=window,
    )


@router.get("/{session}")
async def graphs(
    session: str, services: ServicesDep, window: WindowDep, traffic: TrafficDep, origin: OriginDep
) -> Response:
    return page(
        "session/graphs.html",
        session=services.catalog.session(session),
        graphs=await services.graphs.page(session, window),
        jobs=await services.jobs.page(JobFilter(session), RECENT),
        traffic=traffic,
        window=window,
        origin=origin,
    )


@router.get("/{session}/regions")
async def regions(session: str, services: ServicesDep, window: WindowDep) -> Response:
    found = services.regions.page(session, window)
    return page(
        "session/regions.html",
        session=services.catalog.session(session),
        regions=found,
        devices=services.catalog.cluster.devices.values(),
        maps=region_maps(services, session, found.items),
        graphs=services.catalog.graphs(session),
        kinds=BaseKind,
        window=window,
    )


@router.get("/{session}/state")
async def state(session: str, services: ServicesDep, window: WindowDep) -> Response:
    variables = services.variables.page(session, window)
    streams = services.streams.page(session, window)
    sequences = services.sequences.page(session, window)
    lists: list[Page[Any]] = [variables, streams, sequences]
    return page(
        "session/state.html",
        session=services.catalog.session(session),
        variables=variables,
        streams=streams,
        sequences=sequences,
        longest=max(lists, key=lambda each: each.total),
        window=window,
    )


@router.get("/{session}/options")
async def options(session: str, services: ServicesDep, defaults: DefaultOptionsDep) -> Response:
    found = services.catalog.session(session)
    return page(
        "session/options.html", session=found, fields=option_fields(found.options, defaults)
    )
