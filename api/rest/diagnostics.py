"""Routes that profile a graph, verify it, and make up inputs for it."""

import asyncio
from typing import Annotated

from fastapi import Query, Request, Response

from api import openapi
from api.context import ContextDep, ServicesDep, new_router
from api.formats import npz, run_body
from api.rest.paths import GRAPH, VersionDep
from api.rest.schemas import JobView
from app.runtime.findings import Verification
from app.runtime.samples import sample_inputs, sample_shapes
from app.services.profiles import Profile
from app.services.records import Version
from app.services.run_requests import check_example
from app.workers.tensors import tensor_of

router = new_router("diagnostics")


@router.post(GRAPH + "/profile")
async def profile_graph(
    version: VersionDep, services: ServicesDep, measure_device: bool = False
) -> Profile:
    """Time each kernel. The device's ceilings are measured once, or under `measure_device`."""
    return await services.profiles.profile(version, measure_device=measure_device)


@router.post(
    GRAPH + "/verify",
    status_code=202,
    openapi_extra=openapi.json_or_file(run_body.RunBody, required=False),
)
async def verify_graph(
    version: VersionDep,
    request: Request,
    context: ContextDep,
    tolerance: Annotated[float | None, Query(ge=0, allow_inf_nan=False)] = None,
) -> JobView:
    """Queue a comparison with the host engine, on the body's inputs or else on generated ones."""
    inputs = []
    if body := await context.body_of(request):
        run = run_body.read_request(body, version.signature, context.request_limit)
        check_example(run, version.signature)
        inputs = run.inputs
    return JobView.of(await context.services.verifications.submit(version, inputs, tolerance))


@router.get("/jobs/{job}/verification")
async def get_verification(job: str, services: ServicesDep, wait: bool = False) -> Verification:
    """The report of a verify job, which names the first tensor that differs."""
    if wait:
        await services.jobs.wait(job)
    return await services.verifications.report(job)


@router.get(GRAPH + "/sample-inputs", response_class=Response, responses=openapi.BYTES_RESPONSES)
async def get_sample_inputs(version: VersionDep) -> Response:
    """Generated inputs that fit the graph, as a .npz file that a run takes."""
    return Response(await asyncio.to_thread(_sample_file, version), media_type=openapi.OCTETS)


def _sample_file(version: Version) -> bytes:
    options = version.options.compile
    values = sample_inputs(version.interface, sample_shapes(version.interface, options))
    for name, image in options.image_inputs.items():
        values |= image.parameters(name)
    return npz.write_npz([tensor_of(name, value) for name, value in values.items()])
