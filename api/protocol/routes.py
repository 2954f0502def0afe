"""The routes of the inference protocol."""

from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Annotated, Any

from fastapi import Depends, Request, Response

from api import openapi
from api.context import Context, ContextDep, ServicesDep, new_router
from api.protocol import flows, models
from api.protocol.models import FlowModel, Model
from api.protocol.requests import HEADER_LENGTH, InferRequest, read_request
from api.protocol.responses import write_response
from api.rest.schemas import RequestModel
from api.wire import Headers, Reply, read_body
from app.services.assembly import Services
from app.services.errors import RequestError

router = new_router("inference protocol", "/v2")

_EXTENSIONS = [
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "schedule_policy",
    "sequence",
    "statistics",
]


def _model_route[Endpoint: Callable[..., Any]](
    method: str, suffix: str, **details: Any
) -> Callable[[Endpoint], Endpoint]:
    """Declare a route for a model, and again for a version of it."""

    def declare(endpoint: Endpoint) -> Endpoint:
        name = endpoint.__name__
        router.add_api_route(f"/models/{{model}}{suffix}", endpoint, methods=[method], **details)
        router.add_api_route(
            f"/models/{{model}}/versions/{{version}}{suffix}",
            endpoint,
            methods=[method],
            name=f"{name}_of_version",
            dependencies=[Depends(_declare_version)],
            **details,
        )
        return endpoint

    return declare


async def _declare_version(version: str) -> None:
    """Puts the path's parameter in the OpenAPI document."""


async def _version(model: str, request: Request, services: ServicesDep) -> Model:
    number = request.path_params.get("version")
    if flow := flows.find_flow(services, model, number):
        return flows.flow_model(services, flow)
    return models.find_version(services.catalog, model, number)


VersionDep = Annotated[Model, Depends(_version)]


class IndexRequest(RequestModel):
    ready: bool = False


class LoadRequest(RequestModel):
    parameters: dict[str, Any] | None = None


class UnloadParameters(RequestModel):
    unload_dependents: bool = False
    """A flow's stages are its own, so they are unloaded with it in either case."""


class UnloadRequest(RequestModel):
    parameters: UnloadParameters | None = None


@router.get("")
async def get_server_metadata() -> models.ServerMetadata:
    return models.ServerMetadata("graphkiln", metadata.version("graphkiln"), _EXTENSIONS)


@router.get("/health/live")
async def is_server_live() -> dict[str, bool]:
    return {"live": True}


@router.get("/health/ready")
async def is_server_ready(services: ServicesDep) -> dict[str, bool]:
    """200 once the graphs marked `load_at_start` are loaded, while the executors answer."""
    if not services.started.is_set():
        raise RequestError("The server is still loading graphs.", "not_ready")
    if reason := services.devices.get_unready_reason():
        raise RequestError(reason, "not_ready")
    return {"ready": True}


@router.get("/models/stats")
async def get_all_statistics(services: ServicesDep) -> models.Statistics:
    return _statistics(services, _all_models(services))


def _all_models(services: Services) -> list[Model]:
    versions = (each for graph in services.catalog.graphs() for each in graph.versions.values())
    return [*versions, *flows.all_flows(services)]


@_model_route("GET", "/stats")
async def get_statistics(
    version: VersionDep, request: Request, services: ServicesDep
) -> models.Statistics:
    if "version" in request.path_params or isinstance(version, FlowModel):
        return _statistics(services, [version])
    others = services.catalog.graph(version.session, version.graph).versions.values()
    return _statistics(services, sorted(others, key=lambda each: each is not version))


def _statistics(services: Services, versions: Sequence[Model]) -> models.Statistics:
    stats = (v.live.stats if isinstance(v, FlowModel) else services.runs.stats(v) for v in versions)
    return models.Statistics(list(map(models.statistics, versions, stats)))


@_model_route("GET", "")
async def get_model_metadata(version: VersionDep, services: ServicesDep) -> models.ModelMetadata:
    if isinstance(version, FlowModel):
        flow = services.catalog.flow(version.session, version.graph)
        return models.metadata([each.number for each in flow.versions], version)
    graph = services.catalog.graph(version.session, version.graph)
    return models.metadata(list(graph.versions), version)


@_model_route("GET", "/config")
async def get_model_config(version: VersionDep) -> models.ModelConfig:
    return models.config(version)


@_model_route("GET", "/ready")
async def is_model_ready(version: VersionDep, services: ServicesDep) -> dict[str, str | bool]:
    """200 if the model is compiled and has not been unloaded."""
    if reason := _why_not_ready(services, version):
        raise RequestError(f"The model is not ready: {reason}.", "not_ready")
    return {"name": models.model_name(version), "ready": True}


def _why_not_ready(services: Services, version: Model) -> str | None:
    if isinstance(version, FlowModel):
        return version.not_ready
    if services.deployments.is_ready(version):
        return services.devices.get_version_unready_reason(version)
    if version.serving_options is not None:
        return "unloaded"
    return version.error.detail if version.error else "not compiled"


@_model_route("POST", "/infer", **openapi.inference_bodies(InferRequest))
async def infer(model: str, request: Request, context: ContextDep) -> Response:
    headers = dict(request.scope["headers"])
    body = await read_body(request.receive, headers, context.request_limit)
    version = request.path_params.get("version")
    return (await answer_infer(context, headers, body, model, version)).response()


async def answer_infer(
    context: Context, headers: Headers, body: bytes, model: str, number: str | None
) -> Reply:
    if flow := flows.find_flow(context.services, model, number):
        return await flows.infer(context, headers, body, model, flow)
    version = models.find_version(context.services.catalog, model, number)
    document, request = read_request(body, headers.get(HEADER_LENGTH), version.interface)
    outputs = await context.services.runs.run(
        version, context.access.caller(headers).confine(request)
    )
    return write_response(model, version.number, version.interface, document, outputs)


@router.post("/repository/index")
async def list_models(
    services: ServicesDep, body: IndexRequest | None = None
) -> list[models.IndexEntry]:
    entries = []
    for version in _all_models(services):
        name, number = models.model_name(version), str(version.number)
        if (reason := _why_not_ready(services, version)) is None:
            entries.append(models.IndexEntry(name, number, "READY", ""))
        elif not (body and body.ready):
            entries.append(models.IndexEntry(name, number, "UNAVAILABLE", reason))
    return entries


@router.post("/repository/models/{model}/load")
async def load_model(
    model: str, services: ServicesDep, body: LoadRequest | None = None
) -> dict[str, str]:
    if body and body.parameters:
        raise RequestError("A load takes no config or files. Use PUT and PATCH under /api/v1.")
    if flow := flows.find_flow(services, model, None):
        await services.flows.deployments.ready(flow)
    else:
        await services.graphs.load(*models.split_name(model))
    return {"name": model}


@router.post("/repository/models/{model}/unload")
async def unload_model(
    model: str, services: ServicesDep, body: UnloadRequest | None = None
) -> dict[str, str]:
    if flow := flows.find_flow(services, model, None):
        await services.flows.deployments.unload(flow.session, flow.name)
    else:
        await services.graphs.unload(*models.split_name(model))
    return {"name": model}
