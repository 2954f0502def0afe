"""Flows as the protocol sees them."""

from api.context import Context
from api.protocol import models
from api.protocol.models import FlowModel
from api.protocol.requests import HEADER_LENGTH, read_request
from api.protocol.responses import write_response
from api.wire import Headers, Reply
from app.compiler.signature import Signature
from app.services.assembly import Services
from app.services.flow_deployments import LiveFlow


def find_flow(services: Services, model: str, version: str | None) -> LiveFlow | None:
    """What answers for a flow, or for the version of it that is named."""
    flow = services.catalog.find_flow(*models.split_name(model))
    if flow is None:
        return None
    return services.flows.deployments.live_of(flow, models.version_number(version))


def flow_model(services: Services, live: LiveFlow) -> FlowModel:
    status = services.flows.status(services.catalog.flow(live.session, live.name), live.number)
    version, resolution = (
        status.version,
        status.resolution or (live.loaded and live.loaded.resolution),
    )
    reason = None
    if not live.loaded and (status.error or live.parked or not version.build):
        reason = "unloaded" if live.parked else "not compiled"
        reason = status.error.detail if status.error else reason
    interface = resolution.plan.signature if resolution else Signature((), ())
    return FlowModel(version.session, version.name, version.number, interface, live, reason)


def all_flows(services: Services) -> list[FlowModel]:
    live_of = services.flows.deployments.live_of
    return [flow_model(services, live_of(flow, None)) for flow in services.catalog.flows()]


async def infer(
    context: Context, headers: Headers, body: bytes, model: str, live: LiveFlow
) -> Reply:
    flows = context.services.flows
    loaded = live.current or await flows.deployments.ready(live)
    signature = loaded.engine.plan.signature
    document, request = read_request(body, headers.get(HEADER_LENGTH), signature)
    outputs = await flows.runs.run(live, context.access.caller(headers).confine(request))
    return write_response(model, loaded.resolution.version.number, signature, document, outputs)
