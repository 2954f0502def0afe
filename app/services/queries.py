"""Questions about a compiled graph, which its executor answers."""

from dataclasses import dataclass, replace
from typing import Any

import msgspec

from app.compiler import images
from app.compiler.options import Shapes
from app.compiler.signature import TensorSpec
from app.errors import NotFoundError
from app.runtime.reports import DebugDump, DebugFlag, NodeReport, Summary, TaskDetail
from app.services.deployment import Deployment
from app.services.deployments import Deployments
from app.services.errors import ConflictError
from app.services.records import Version
from app.services.shape_options import GearKind
from app.workers import messages
from app.workers.cluster import Device


@dataclass(frozen=True)
class Gear:
    inputs: Shapes
    outputs: tuple[TensorSpec, ...]


@dataclass(frozen=True)
class Gears:
    kind: GearKind | None
    values: list[Any]
    """The option `gears`, as it was given."""
    gears: list[Gear]
    gears_only: bool
    input_order: list[str]
    last_used: int | None
    """The index of the gear that answered last."""


@dataclass(frozen=True)
class ImageInputInfo:
    input: str
    mode: str
    config: dict[str, Any]
    original: TensorSpec
    """The model's own input."""
    before: TensorSpec
    """What a request sends."""
    after: TensorSpec
    """What the steps give: the model's input, with the sizes that they fix."""
    parameters: dict[str, Any]
    """The inputs that a request may add in dynamic mode, with their defaults."""


def image_input(version: Version, name: str) -> ImageInputInfo:
    configured = version.options.compile.image_inputs
    if name not in configured:
        raise NotFoundError(
            f"The graph's image inputs are {list(configured)}, not {name!r:.200}. The option "
            "image_inputs makes one.",
            "image_input_not_found",
        )
    image = configured[name]
    original = next(spec for spec in version.signature.inputs if spec.name == name)
    return ImageInputInfo(
        name,
        image.mode,
        msgspec.to_builtins(image) | {"layout": images.layout_of(image, original)},
        original,
        images.source_specs(image, original)[0],
        images.result_spec(image, original),
        {label: value.tolist() for label, value in image.parameters(name).items()},
    )


class Queries:
    def __init__(self, deployments: Deployments) -> None:
        self._deployments = deployments

    async def summary(self, version: Version) -> Summary:
        summary = await self._ask(version, Summary, messages.Summarize)
        if summary.batchable and (reason := version.options.not_batched_reason):
            return replace(summary, batchable=False, not_batchable_reason=reason)
        return summary

    async def debug(self, version: Version, flags: frozenset[DebugFlag]) -> DebugDump:
        return await self._ask(version, DebugDump, messages.Dump, flags)

    async def node(self, version: Version, name: str) -> NodeReport:
        return await self._ask(version, NodeReport, messages.DescribeNode, name)

    async def task(self, version: Version, task: int) -> TaskDetail:
        return await self._ask(version, TaskDetail, messages.DescribeTask, task)

    async def gears(self, version: Version) -> Gears:
        options = version.options
        if version.build and version.build.options.gears != options.compile.gears:
            raise not_compiled(version)
        report = await self._ask(version, messages.GearReport, messages.DescribeGears)
        return Gears(
            kind=options.gear_kind,
            values=list(options.values.gears),
            gears=[
                Gear(*gear) for gear in zip(options.compile.gears, report.outputs, strict=False)
            ],
            gears_only=options.compile.gears_only,
            input_order=[spec.name for spec in version.interface.inputs],
            last_used=report.last_used,
        )

    async def last_device(self, version: Version) -> Device:
        """The one that answers questions about it."""
        return (await self._deployment(version)).latest().device

    async def _deployment(self, version: Version) -> Deployment:
        if version.serving_options is None:
            raise not_compiled(version)
        return await self._deployments.get(version)

    async def _ask[Report](
        self, version: Version, report: type[Report], question: type[messages.Call], *arguments: Any
    ) -> Report:
        answer = await (await self._deployment(version)).call(question, *arguments)
        assert isinstance(answer, messages.Answer)
        return msgspec.convert(answer.value, report)


def not_compiled(version: Version) -> ConflictError:
    if version.error:
        detail = f"The compile of {version.label} failed: {version.error.detail}"
        return ConflictError(detail, "compile_failed")
    return ConflictError(
        f"This needs {version.label} compiled, but {version.rebuild_reason}. "
        "POST its /compile?wait=true first.",
        "not_compiled",
    )
