"""Binds a flow's definition to the graphs, flows and functions that its session has now."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from app.compiler.images import ImageInput
from app.compiler.options import CompileOptions
from app.compiler.signature import Signature, TensorSpec
from app.errors import OptionError
from app.flow.definition import Node, Target
from app.flow.flatten import Source, flatten
from app.flow.placement import Placement, gpu_refusal, place
from app.flow.plan import FEED, GraphUse, Plan, source_of
from app.runtime.inputs import batch_limits
from app.runtime.jit import digest_of
from app.services import options, placing
from app.services.catalog import Catalog
from app.services.flow_rows import FlowVersion
from app.services.records import Version
from app.store import Store
from app.workers.device_names import AUTO, CPU, GPU_PRECISIONS, names_gpu
from app.workers.function_messages import FunctionSpec


@dataclass(frozen=True)
class Resolution:
    version: FlowVersion
    plan: Plan
    placement: Placement
    graphs: dict[str, Version]
    """By `GraphUse.key`, each with its stage's options."""
    flows: set[str]
    files: set[str]
    uses: dict[str, str]
    """Changes whenever the flow would run other code."""

    @property
    def interface(self) -> Signature:
        return self.plan.signature

    @property
    def image_inputs(self) -> dict[str, ImageInput]:
        """The flow's inputs that go straight to a graph's image input."""
        return {
            value.removeprefix("."): image
            for stage in self.plan.stages
            if isinstance(stage.work, GraphUse)
            for port, image in self.graphs[stage.work.key].image_inputs.items()
            if source_of(value := stage.inputs[port]) == FEED
        }

    @property
    def identity(self) -> tuple[int, dict[str, str]]:
        return self.version.id, self.uses

    @property
    def rebuild_reason(self) -> str | None:
        if self.version.build is None:
            return "it has not been compiled"
        old = self.version.build.uses
        changed = [name for name, now in self.uses.items() if old.get(name) != now]
        return f"{changed[0]} has changed" if changed else None


class _Library:
    def __init__(
        self, catalog: Catalog, store: Store, session: str, functions_dir: str | None
    ) -> None:
        self.functions_dir = functions_dir
        self.graphs: dict[str, Version] = {}
        self.flows: set[str] = set()
        self.files: set[str] = set()
        self.uses: dict[str, str] = {}
        self._catalog, self._store, self._session = catalog, store, session
        device = catalog.session_options(session).device
        self.on_host = device != AUTO and not names_gpu(device)

    def source(self, version: FlowVersion) -> Source:
        self.files.update(version.files.values())
        paths = {name: str(self._store.path(file)) for name, file in version.files.items()}
        return Source(version.name, version.definition, paths)

    def flow(self, name: str, number: int | None) -> Source:
        version = self._catalog.flow(self._session, name).version(number)
        self.flows.add(name)
        which = "" if number is None else f"version {number} of "
        self.uses[f"{which}the flow {name!r}"] = str(version.id)
        return self.source(version)

    def graph(self, target: Target) -> GraphUse:
        version = self._catalog.graph(self._session, target.graph or "").version(target.version)
        resolved = version.options
        values = options.patched(resolved.values.model_dump(), target.options)
        if self.on_host:
            asked = options.check(values)
            if names_gpu(asked.device) or asked.precision in GPU_PRECISIONS:
                raise gpu_refusal(f"device {asked.device}, precision {asked.precision}")
            values["device"] = CPU if asked.device == AUTO else asked.device
        if target.options or values.get("device", AUTO) != resolved.values.device:
            variables = self._catalog.holdings(self._session).variables
            resolved = options.resolve(values, version.signature, variables)
        if resolved.values.write_variables:
            raise OptionError(
                "a graph that writes variables cannot be a stage. Keep the state in a function."
            )
        # A memory base belongs to the graph's own program, and a stage has another.
        version = replace(version, options=resolved, bases=(), anchor=None)
        placing.allowed(self._catalog.cluster, version)
        key = digest_of(version.id, version.wanted, version.setup)
        self.graphs[key] = version
        label = f"the graph {version.graph!r}"
        self.uses[label] = digest_of(self.uses.get(label), key)
        ports = _ports(version, target.inputs if isinstance(target, Node) else ())
        where = resolved.values.device, resolved.values.precision
        row_counts = _find_padded_row_counts(ports, resolved.compile)
        return GraphUse(
            key, version.graph, version.number, ports, not version.is_wired, *where, row_counts
        )


def _find_padded_row_counts(ports: Signature, compile_options: CompileOptions) -> tuple[int, ...]:
    """Return the sizes of the only gears allowed, or else the minimum size of the first axis."""
    if gear_sizes := batch_limits(compile_options)[1]:
        return tuple(sorted(gear_sizes))
    minimums = [0]
    for spec in ports.inputs:
        if spec.shape and isinstance(spec.shape[0], int):
            minimums.append(spec.shape[0])
        elif ranges := compile_options.shape_ranges.get(spec.name):
            minimums.append(ranges[0][0])
    return (max(minimums),)


def _ports(version: Version, connected: Collection[str]) -> Signature:
    """Its interface, with the sizes that its options fix. A `connected` input is required."""
    defaults = {key for name, each in version.image_inputs.items() for key in each.parameters(name)}
    needed = [s for s in version.interface.inputs if s.name in connected or s.name not in defaults]
    needed += [s for s in version.interface.optional_inputs if s.name in connected]
    needed_names = {spec.name for spec in needed}
    optional = tuple(s for s in version.interface.all_inputs if s.name not in needed_names)

    def pinned(spec: TensorSpec) -> TensorSpec:
        ranges = version.options.compile.shape_ranges.get(spec.name)
        if ranges is None or spec.shape is None:
            return spec
        pairs = zip(spec.shape, ranges, strict=True)
        return replace(
            spec, shape=tuple(low if low == high else size for size, (low, high) in pairs)
        )

    return Signature(tuple(map(pinned, needed)), version.interface.outputs, optional)


def resolve(
    version: FlowVersion, catalog: Catalog, store: Store, functions_dir: str | None
) -> Resolution:
    """Raises a FlowError that lists every problem."""
    library = _Library(catalog, store, version.session, functions_dir)
    plan = flatten(library.source(version), library)
    placement = place(plan, version.definition.deployment, catalog.cluster, on_host=library.on_host)
    for stage in plan.all_stages():
        if isinstance(stage.work, FunctionSpec):
            library.uses[f"the function {stage.work.name}"] = stage.work.digest
    return Resolution(
        version, plan, placement, library.graphs, library.flows, library.files, library.uses
    )
