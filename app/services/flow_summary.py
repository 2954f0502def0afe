"""A flow as one relation of stages and queues, with what each has done since it was loaded."""

from collections.abc import Iterator
from dataclasses import dataclass

from app.compiler.signature import TensorSpec
from app.flow.definition import Policy
from app.flow.memory import Shares
from app.flow.placement import Placement
from app.flow.plan import EngineKind, GraphUse, Plan, Stage
from app.flow.station import Station
from app.flow.work import StageStats
from app.services.errors import ConflictError
from app.services.flow_loading import LoadedFlow
from app.services.flow_resolution import Resolution
from app.services.flows import FlowStatus


@dataclass(frozen=True)
class StageReport:
    name: str
    engine: EngineKind
    graph: str | None
    graph_version: int | None
    function: str | None
    inputs: dict[str, str]
    """For each port, `stage.port` or an input of the flow."""
    outputs: tuple[str, ...]
    invoked_by: str | None
    handed_over_by: str | None
    """The stage that passes it its inputs inside the executor, so that it has no queue."""
    instances: int
    priority: int | None
    devices: tuple[str, ...]
    spares: tuple[str, ...]
    running_on: list[str]
    """The devices that get its work now."""
    cache_hit: bool
    runs: int
    failures: int
    busy_seconds: float
    pids: list[int]
    restarts: int


@dataclass(frozen=True)
class QueueReport:
    stage: str
    sources: list[str]
    depth: int
    policy: Policy
    length: int
    running: int
    """Runs that the stage's instances have in hand."""
    joining: int
    batching: int
    dropped: int
    mean_wait_seconds: float


@dataclass(frozen=True)
class ResultsReport:
    depth: int
    policy: Policy
    length: int
    dropped: int


@dataclass(frozen=True)
class FlowSummary:
    version: int
    loaded: bool
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    output_sources: dict[str, str]
    stages: list[StageReport]
    queues: list[QueueReport]
    results: ResultsReport
    compiled_stages: tuple[str, ...]
    """Those that the last compile did not find in the cache."""
    open_transactions: int
    waiting_transactions: int
    """Those that have not yet found room in the first queues."""
    bottleneck: str | None
    """The stage that has been busiest for each of its instances."""
    memory_bytes: int
    memory_limits: dict[str, int]
    memory_shares: dict[str, Shares]
    """How each limit is divided, while the flow is loaded."""


def summarize(status: FlowStatus) -> FlowSummary:
    """Of the build that is loaded, unless a newer one has compiled."""
    loaded, resolution = status.live.loaded, status.resolution
    if loaded and resolution and not status.rebuild_reason:
        loaded = loaded if loaded.resolution.identity == resolution.identity else None
    elif loaded:
        resolution = loaded.resolution
    if resolution is None:
        assert status.error is not None
        raise ConflictError(f"The flow is broken: {status.error.detail}", status.error.code)
    plan, version, mailbox = resolution.plan, resolution.version, status.live.mailbox
    stations = {each.stage.name: each for each in loaded.engine.stations()} if loaded else {}
    stages, queues = [], []
    for invoker, group in _groups(plan, resolution.placement, None):
        station = stations.get(group[0].name)
        queues.append(_queue(group[0], station))
        for before, stage in zip([None, *group], group, strict=False):
            stages.append(_stage(stage, invoker, before, resolution, loaded))
    results = version.definition.results
    return FlowSummary(
        version=version.number,
        loaded=loaded is not None,
        inputs=plan.signature.inputs,
        outputs=plan.signature.outputs,
        output_sources={name: _shown(value) for name, value in plan.outputs.items()},
        stages=stages,
        queues=queues,
        results=ResultsReport(results.depth, results.policy, len(mailbox), mailbox.dropped),
        compiled_stages=version.build.compiled if version.build else (),
        open_transactions=loaded.engine.open if loaded else 0,
        waiting_transactions=len(loaded.engine.waiting) if loaded else 0,
        bottleneck=_bottleneck(stages),
        memory_bytes=loaded.memory_bytes if loaded else 0,
        memory_limits={d.id: size for d, size in resolution.placement.memory_limits.items()},
        memory_shares={d.id: each for d, each in loaded.resources.shares.items()} if loaded else {},
    )


def _groups(
    plan: Plan, placement: Placement, invoker: str | None
) -> Iterator[tuple[str | None, list[Stage]]]:
    for group in placement.groups(plan):
        yield invoker, group
        for invoked in group[0].invokes.values():
            yield from _groups(invoked, placement, group[0].name)


def _shown(value: str) -> str:
    return value.removeprefix(".")


def _stage(
    stage: Stage,
    invoker: str | None,
    before: Stage | None,
    resolution: Resolution,
    loaded: LoadedFlow | None,
) -> StageReport:
    graph = stage.work if isinstance(stage.work, GraphUse) else None
    stats = loaded.resources.stats[stage.name] if loaded else StageStats()
    runners = [r for r in loaded.engine.functions() if r.stage.name == stage.name] if loaded else []
    build, placement = resolution.version.build, resolution.placement
    primaries, *spares = placement.sites[stage.name].tiers
    programs = loaded.resources.programs.get(stage.name, []) if loaded else []
    running = [device for program in programs for device in program.devices()]
    running += [each.device for each in runners if each.device and each.healthy]
    return StageReport(
        name=stage.name,
        engine=placement.engine(stage),
        graph=graph.name if graph else None,
        graph_version=graph.version if graph else None,
        function=stage.node.function,
        inputs={port: _shown(value) for port, value in stage.inputs.items()},
        outputs=stage.outputs,
        invoked_by=invoker,
        handed_over_by=before.name if before else None,
        instances=stage.node.instances,
        priority=stage.node.priority,
        devices=tuple(device.id for device in primaries),
        spares=tuple(device.id for tier in spares for device in tier),
        running_on=list(dict.fromkeys(device.id for device in running)),
        cache_hit=build is not None and stage.name not in build.compiled,
        runs=stats.runs,
        failures=stats.failures,
        busy_seconds=stats.busy_ns / 1e9,
        pids=[each.process.pid for each in runners if each.process and each.healthy],
        restarts=sum(each.restarts for each in runners),
    )


def _queue(stage: Stage, station: Station | None) -> QueueReport:
    return QueueReport(
        stage=stage.name,
        sources=list(dict.fromkeys(map(_shown, stage.inputs.values()))),
        depth=stage.queue.depth,
        policy=stage.queue.policy,
        length=station.length if station else 0,
        running=sum(runner.load for runner in station.runners) if station else 0,
        joining=len(station.join or ()) if station else 0,
        batching=len(station.batcher or ()) if station else 0,
        dropped=station.dropped if station else 0,
        mean_wait_seconds=station.waited_ns / max(station.taken, 1) / 1e9 if station else 0,
    )


def _bottleneck(stages: list[StageReport]) -> str | None:
    """A function's time in what it invokes counts for the invoked stage."""
    own = {stage.name: stage.busy_seconds for stage in stages}
    for stage in stages:
        if stage.invoked_by:
            own[stage.invoked_by] -= stage.busy_seconds
    busiest = max(stages, key=lambda stage: own[stage.name] / stage.instances)
    return busiest.name if busiest.busy_seconds else None
