"""Routes that tell what the compiler made of a graph, and what devices there are."""

from typing import Annotated

from fastapi import Depends, Path, Query

from api.context import ServicesDep, new_router
from api.rest.paths import GRAPH, VersionDep
from api.rest.schemas import LARGEST_NUMBER, WindowDep
from app.runtime.reports import DebugDump, DebugFlag, NodeReport, Summary, TaskDetail
from app.services.devices import DeviceInfo
from app.services.errors import RequestError
from app.services.queries import Gears, ImageInputInfo, image_input
from app.services.records import Page

router = new_router("queries")

_FLAGS = ",".join(DebugFlag)
_USUAL_FLAGS = frozenset(DebugFlag) - {DebugFlag.CODE, DebugFlag.PROFILE}


async def _flags(
    flags: Annotated[list[str] | None, Query(description=f"Some of `{_FLAGS}`.")] = None,
) -> frozenset[DebugFlag]:
    """With no flags, every part but the generated code and the profile."""
    names = [name.strip() for each in flags or () for name in each.split(",") if name.strip()]
    try:
        return frozenset(map(DebugFlag, names)) or _USUAL_FLAGS
    except ValueError:
        raise RequestError(f"The flags are {_FLAGS}, not {','.join(names)!r:.200}.") from None


FlagsDep = Annotated[frozenset[DebugFlag], Depends(_flags)]


@router.get(GRAPH + "/summary")
async def get_summary(version: VersionDep, services: ServicesDep) -> Summary:
    return await services.queries.summary(version)


@router.get(GRAPH + "/debug")
async def get_debug_dump(version: VersionDep, flags: FlagsDep, services: ServicesDep) -> DebugDump:
    """The compiled graph in detail. Its `traceEvents` open in Perfetto."""
    return await services.queries.debug(version, flags)


@router.get(GRAPH + "/gears")
async def get_gears(version: VersionDep, services: ServicesDep) -> Gears:
    return await services.queries.gears(version)


@router.get(GRAPH + "/nodes/{name:path}")
async def get_node(name: str, version: VersionDep, services: ServicesDep) -> NodeReport:
    """An ONNX node, by its name or its id."""
    return await services.queries.node(version, name)


@router.get(GRAPH + "/tasks/{task}")
async def get_task(
    task: Annotated[int, Path(ge=0, le=LARGEST_NUMBER)], version: VersionDep, services: ServicesDep
) -> TaskDetail:
    """A task with its buffers, its ONNX nodes and its generated code."""
    return await services.queries.task(version, task)


@router.get(GRAPH + "/image-inputs/{name:path}")
async def get_image_input(name: str, version: VersionDep) -> ImageInputInfo:
    """An image input's steps, and its dimensions before and after them."""
    return image_input(version, name)


@router.get("/devices")
async def list_devices(services: ServicesDep, window: WindowDep) -> Page[DeviceInfo]:
    devices = await services.devices.describe()
    return Page(window.of(devices), len(devices))
