"""Loads one build of a flow: its programs and processes, on their devices and within limits."""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass

import msgspec

from app.errors import GraphkilnError
from app.flow.engine import Engine, Resources
from app.flow.errors import at_stage, combined
from app.flow.graph_runner import Program
from app.flow.hosts import Hosts
from app.flow.memory import Shares, divide
from app.flow.placement import Tiers
from app.flow.plan import GraphUse, Stage
from app.runtime.reports import Summary
from app.services.deployment import Deployment
from app.services.flow_builds import FlowBuilds, FlowTools
from app.services.flow_resolution import Resolution
from app.services.wired_runs import Wires, read_only_wiring
from app.workers import messages
from app.workers.cluster import Device
from app.workers.messages import Quota, Ran
from app.workers.tensors import Tensor


@dataclass(frozen=True, eq=False)
class LoadedFlow:
    resolution: Resolution
    engine: Engine
    resources: Resources
    graph_bytes: int
    closing: ExitStack

    @property
    def memory_bytes(self) -> int:
        processes = (each.process for each in self.engine.functions() if each.process)
        return self.graph_bytes + sum(p.resident_bytes(mapped_files=False) for p in processes)


@dataclass(frozen=True)
class _StageProgram:
    deployment: Deployment
    wires: Wires

    @property
    def number(self) -> int:
        return self.deployment.program

    def devices(self) -> Collection[Device]:
        return [instance.device for instance in self.deployment.active()]

    def pick(self) -> Device:
        return self.deployment.pick().device

    def open_on(self, device: Device) -> None:
        self.deployment.on(device)

    async def run(
        self,
        device: Device,
        inputs: list[Tensor],
        priority: int,
        held: tuple[int, ...],
        batched: bool,
    ) -> Ran:
        version, instance = self.deployment.version, self.deployment.on(device)
        with ExitStack() as files:
            wiring = (
                read_only_wiring(self.wires, version, inputs, files) if version.is_wired else None
            )
            ran = await instance.call(messages.Run, inputs, None, priority, wiring, held, batched)
        assert isinstance(ran, Ran)
        return ran


class FlowLoader:
    def __init__(self, tools: FlowTools, builds: FlowBuilds, max_bytes: int) -> None:
        self._tools, self._builds, self._max_bytes = tools, builds, max_bytes
        self._cluster = tools.workers.cluster
        self.engines: set[Engine] = set()
        self._cluster.subscribe(self._follow_devices)

    def _follow_devices(self) -> None:
        for engine in list(self.engines):
            engine.follow_devices()

    async def load(self, resolution: Resolution) -> LoadedFlow:
        placement = resolution.placement
        with ExitStack() as closing:
            closing.callback(self._tools.wake_janitor)
            closing.enter_context(self._tools.store.holding(resolution.files))
            for graph in resolution.graphs.values():
                closing.enter_context(self._tools.store.holding(graph.files))
            shares = {d: await self._shares(resolution, d) for d in placement.memory_limits}
            programs, deployments = self._open_programs(resolution, shares, closing)
            hosts = Hosts(self._cluster, placement.sites)
            resources = Resources(programs, placement, hosts, shares, self._max_bytes)
            engine = Engine(resolution.plan, resources)
            self.engines.add(engine)
            closing.callback(self.engines.remove, engine)
            closing.callback(engine.close)
            graph_bytes = await _load_programs(deployments)
            await engine.started()
            return LoadedFlow(resolution, engine, resources, graph_bytes, closing.pop_all())

    async def _shares(self, resolution: Resolution, device: Device) -> Shares:
        """Among all the stages that may come to run there."""
        builds, placement = self._tools.builds, resolution.placement
        weights: dict[str, int] = {}
        fixed, activations, functions = 0, 0, []
        for stage in resolution.plan.all_stages():
            site = placement.sites[stage.name]
            if device not in site.devices:
                continue
            if not isinstance(stage.work, GraphUse):
                functions.append((stage, await self._builds.function_bytes(stage, site)))
                continue
            graph = resolution.graphs[stage.work.key]
            source = builds.source(graph, graph.options.compile)
            _, done = await builds.compile_for(source, [[device], *site.tiers])
            assert done.product is not None
            weights[stage.work.key] = done.product.needs.const
            fixed += done.product.needs.fixed * stage.node.instances
            activations = max(activations, done.product.needs.refreshable or 0)
        graphs = sum(weights.values()) + fixed + activations if weights else None
        return divide(device, placement.memory_limits[device], graphs, functions)

    def _open_programs(
        self, resolution: Resolution, shares: dict[Device, Shares], closing: ExitStack
    ) -> tuple[dict[str, list[Program]], dict[Deployment, str]]:
        """Stages with one graph, equal options and the same devices share their programs."""
        tools = self._tools
        quotas = {d: Quota(self._cluster.next_id(), each.graphs) for d, each in shares.items()}
        shared: dict[tuple[str, Tiers | None, int], Program] = {}
        programs: dict[str, list[Program]] = {}
        deployments = {}
        for stage, use, tiers in _graph_stages(resolution):
            keys = [(use.key, tiers, instance) for instance in range(stage.node.instances)]
            for key in (key for key in keys if key not in shared):
                graph = resolution.graphs[use.key]
                source = tools.builds.source(graph, graph.options.compile)
                deployment = Deployment(graph, source, True, tools.workers, tools.store, tiers)
                deployment.quotas = quotas
                closing.callback(deployment.retire, tools.wake_janitor)
                shared[key] = _StageProgram(deployment, tools.wires)
                deployments[deployment] = stage.name
            programs[stage.name] = [shared[key] for key in keys]
        return programs, deployments


def _graph_stages(resolution: Resolution) -> list[tuple[Stage, GraphUse, Tiers | None]]:
    """Each with its devices, or with None if it follows its options as nodes join.

    Stages that hand over to each other must stay together, so they follow only if all would alike.
    """
    found, placement = [], resolution.placement
    for plan in resolution.plan.all_plans():
        for group in placement.groups(plan):
            uses = [(s, s.work) for s in group if isinstance(s.work, GraphUse)]
            alike = len({(use.device, use.precision) for _, use in uses}) == 1
            follows = alike and not any(placement.sites[stage.name].named for stage in group)
            tiers = None if follows else placement.sites[group[0].name].tiers
            found += [(stage, use, tiers) for stage, use in uses]
    return found


async def _load_programs(deployments: dict[Deployment, str]) -> int:
    """The bytes that their plans need."""
    errors, needed = [], {}
    for deployment, stage in deployments.items():
        try:
            await deployment.load()
            answer = await deployment.call(messages.Summarize)
        except GraphkilnError as error:
            errors.append(at_stage(stage, error))
            continue
        assert isinstance(answer, messages.Answer)
        summary = msgspec.convert(answer.value, Summary)
        needed[deployment.source.files.digest] = summary.const_bytes
        needed[str(deployment.program)] = summary.feature_bytes
    if errors:
        raise combined(errors)
    return sum(needed.values())
