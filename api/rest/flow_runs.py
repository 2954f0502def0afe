"""Routes that run a flow, feed it, and fetch its results."""

import asyncio
from collections.abc import Coroutine
from typing import Any

import msgspec
from fastapi import Request, Response
from starlette.requests import ClientDisconnect

from api import openapi
from api.context import Context, ContextDep, new_router
from api.formats import flow_bodies, run_body
from api.formats.flow_bodies import Accepted, FeedBody, FetchBody, Fetched
from api.rest.flows import FLOW
from api.rest.paths import VersionNumber
from api.rest.runs import OverridesDep, read_run
from api.wire import Headers, Reply
from app.flow.definition import Definition

BODIES = [Definition, FeedBody, FetchBody, Accepted, Fetched]

router = new_router("flows", FLOW)


@router.post(
    "/run", openapi_extra=openapi.run_request(run_body.RunBody), responses=openapi.RUN_RESPONSES
)
async def run_flow(
    session: str,
    flow: str,
    request: Request,
    context: ContextDep,
    overrides: OverridesDep,
    version: VersionNumber = None,
) -> Response:
    """Send one transaction through the flow. An output's messages are concatenated."""
    headers = dict(request.scope["headers"])
    body = await context.body_of(request)
    reply = await answer_flow_run(context, headers, body, session, flow, version, overrides)
    return reply.response()


async def answer_flow_run(
    context: Context,
    headers: Headers,
    body: bytes,
    session: str,
    flow: str,
    version: int | None = None,
    overrides: dict[str, Any] | None = None,
) -> Reply:
    flows = context.services.flows
    live = flows.deployments.live_of(context.services.catalog.flow(session, flow), version)
    loaded = live.current or await flows.deployments.ready(live)
    request = await read_run(headers, body, loaded.resolution, context.request_limit)
    if overrides:
        request = msgspec.structs.replace(request, **overrides)
    outputs = await flows.runs.run(live, context.access.caller(headers).confine(request))
    return run_body.write_outputs(outputs, run_body.wants_npz(headers, body))


@router.post("/feed", **openapi.json_bodies(FeedBody, Accepted))
async def feed_flow(session: str, flow: str, request: Request, context: ContextDep) -> Response:
    """Queue all the inputs of a transaction, or none. Fields may also be query parameters."""
    flows, limit = context.services.flows, context.request_limit
    headers = dict(request.scope["headers"])
    body = await context.body_of(request)
    live = flows.deployments.live(session, flow)
    model = (await flows.deployments.ready(live)).resolution
    if flow_bodies.is_json(headers, body):
        document, inputs = flow_bodies.read_json_feed(body, model.interface)
    else:
        document, inputs = FeedBody(), (await read_run(headers, body, model, limit)).inputs
    feed = flow_bodies.feed_of(document, dict(request.query_params), inputs)
    name = await _while_connected(request, flows.runs.feed(live, feed))
    return Reply(msgspec.json.encode(Accepted(name))).response()


@router.post("/fetch", **openapi.json_bodies(FetchBody, Fetched))
async def fetch_result(session: str, flow: str, request: Request, context: ContextDep) -> Response:
    """Take the next result, or the next of one transaction."""
    flows, headers = context.services.flows, dict(request.scope["headers"])
    body = await context.body_of(request)
    name, seconds = flow_bodies.read_fetch(body, dict(request.query_params))
    live = flows.deployments.live(session, flow)
    result = await _while_connected(request, flows.runs.fetch(live, name, seconds))
    return flow_bodies.write_result(result, run_body.wants_npz(headers)).response()


async def _while_connected[Outcome](
    request: Request, work: Coroutine[Any, Any, Outcome]
) -> Outcome:
    """A caller that has hung up must not take a result, or feed what it will feed again."""
    working = asyncio.ensure_future(work)
    hung_up = asyncio.ensure_future(request.receive())
    hung_up.add_done_callback(lambda _: working.cancel())
    try:
        return await working
    except asyncio.CancelledError:
        if hung_up.done():
            raise ClientDisconnect from None
        raise
    finally:
        hung_up.cancel()
