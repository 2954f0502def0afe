"""Checks a deployment section against the devices that exist, and places every stage."""

import re
from dataclasses import dataclass

from app.errors import GraphkilnError, OptionError
from app.flow.definition import DeploymentSpec, StagePlacement
from app.flow.errors import FlowError
from app.flow.plan import EngineKind, GraphUse, Plan, Stage
from app.workers.cluster import Cluster, Device
from app.workers.device_names import CPU, logical_id

Tiers = tuple[tuple[Device, ...], ...]
"""Each gets work only while no device of an earlier one is healthy."""

_NUMBERS = r"([0-9]{1,6})(?:~([0-9]{1,6}))?"


@dataclass(frozen=True)
class Site:
    tiers: Tiers
    named: bool
    """Whether the deployment section gave them. Otherwise they grow as nodes join."""

    @property
    def devices(self) -> list[Device]:
        return [device for tier in self.tiers for device in tier]


@dataclass(frozen=True)
class Placement:
    sites: dict[str, Site]
    """By stage."""
    memory_limits: dict[Device, int]

    def engine(self, stage: Stage) -> EngineKind:
        if not isinstance(stage.work, GraphUse):
            return EngineKind.FUNCTION
        return EngineKind.DEVICE if self.sites[stage.name].devices[0].is_gpu else EngineKind.CPU

    def groups(self, plan: Plan) -> list[list[Stage]]:
        return plan.groups({name: site.tiers for name, site in self.sites.items()})


def gpu_refusal(device: str) -> OptionError:
    return OptionError(
        f"it asks for a GPU ({device}), but its session is placed on the host. Change the "
        "session's option device.",
        "host_session",
    )


def place(plan: Plan, deployment: DeploymentSpec, cluster: Cluster, *, on_host: bool) -> Placement:
    """A name places that stage and all under it, unless a longer name says otherwise."""
    stages = {stage.name: stage for stage in plan.all_stages()}
    named: dict[str, Tiers] = {}
    sites: dict[str, Site] = {}
    limits: dict[Device, int] = {}
    problems: list[FlowError] = []

    def report(subject: str, error: GraphkilnError) -> None:
        code = None if error.code == OptionError.code else error.code
        problems.append(FlowError(f"The {subject}: {error.detail}", code))

    for name, given in sorted(deployment.stages.items()):
        try:
            within = [each for each in stages if each == name or each.startswith(f"{name}/")]
            if not within:
                raise FlowError(f"there is no such stage. There are {list(stages)!r:.500}.")
            named |= dict.fromkeys(within, _tiers(given, cluster, on_host))
        except GraphkilnError as error:
            report(f"placement of {name!r:.80}", error)
    for name, stage in stages.items():
        try:
            sites[name] = _site(stage, named.get(name), cluster)
        except GraphkilnError as error:
            report(f"placement of {name!r}", error)
    for text, limit in deployment.devices.items():
        try:
            for device in _devices(text, cluster, on_host=False):
                limits[device] = min(limit.memory_bytes, limits.get(device, limit.memory_bytes))
        except GraphkilnError as error:
            report(f"limits of {text!r:.80}", error)
    if problems:
        raise FlowError.listing([each.detail for each in problems], problems[0].code)
    return Placement(sites, limits)


def _site(stage: Stage, named: Tiers | None, cluster: Cluster) -> Site:
    """A graph keeps the named devices that its options allow. A function runs on their CPUs."""
    use = stage.work if isinstance(stage.work, GraphUse) else None
    allowed = cluster.tiers(use.device, use.precision) if use else cluster.tiers(CPU)
    if named is None:
        return Site(tuple(map(tuple, allowed)), named=False)
    unused = {device for tier in allowed for device in tier}
    tiers = []
    for tier in named:
        homes = tier if use else [cluster.device(logical_id(d.node.number, CPU)) for d in tier]
        tiers.append(tuple(device for device in dict.fromkeys(homes) if device in unused))
        unused -= set(homes)
    if use and not tiers[0]:
        raise FlowError(
            f"its options (device {use.device}, precision {use.precision}) do not let it run on "
            f"{', '.join(map(str, named[0])):.300}.",
            "wrong_device",
        )
    return Site(tuple(filter(None, tiers)), named=True)


def _tiers(given: str | StagePlacement, cluster: Cluster, on_host: bool) -> Tiers:
    placement = StagePlacement(given) if isinstance(given, str) else given
    primaries = _devices(placement.devices, cluster, on_host)
    if placement.spares is None:
        return (primaries,)
    spares = _devices(placement.spares, cluster, on_host)
    if both := [device.id for device in spares if device in primaries]:
        raise FlowError(f"{both[0]} cannot be its own spare.")
    return primaries, spares


def _devices(text: str, cluster: Cluster, on_host: bool) -> tuple[Device, ...]:
    """Expands a list like "0:0~3,1:0". It stops at the first device that does not exist."""
    found: dict[Device, None] = {}
    for part in text.split(","):
        match = re.fullmatch(f"{_NUMBERS}:{_NUMBERS}", part.strip())
        nodes, numbers = (_span(*match.group(n, n + 1)) if match else range(0) for n in (1, 3))
        if not nodes or not numbers:
            raise FlowError(f"{part!r:.40} is not node:device, like 0:0 or the range 0:0~3.")
        for node, number in ((node, number) for node in nodes for number in numbers):
            if on_host and number:
                raise gpu_refusal(f"{node}:{number}")
            found[cluster.device(f"{node}:{number}")] = None
    return tuple(found)


def _span(first: str, last: str | None) -> range:
    return range(int(first), int(last or first) + 1)
