"""A checked flow, flattened: one list of stages that name the values which they take.

A value's name is `stage.port`, or `.port` for an input of the flow. A stage of a nested flow is
`outer/inner`, and what a function invokes is `function/key`.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property

from app.compiler.signature import Signature
from app.flow.definition import BatchSpec, Node, Policy, QueueSpec
from app.workers.function_messages import FunctionSpec

FEED = ""
"""The stage that the flow's inputs come from."""


def value_name(stage: str, port: str) -> str:
    return f"{stage}.{port}"


def source_of(value: str) -> str:
    return value.partition(".")[0]


class EngineKind(StrEnum):
    DEVICE = "device"
    """A graph on a GPU."""
    CPU = "cpu"
    FUNCTION = "function"


@dataclass(frozen=True)
class GraphUse:
    """A version of a graph under a stage's options. Equal keys are the same compiled code."""

    key: str
    name: str
    version: int
    signature: Signature
    chainable: bool
    """Whether a run depends on its inputs alone, so that it may be repeated."""
    device: str = "auto"
    precision: str = "fp32"
    padded_row_counts: tuple[int, ...] = ()
    """Ascending. The graph accepts other row counts only above the last of these, if at all."""


@dataclass(frozen=True)
class Stage:
    name: str
    node: Node
    work: GraphUse | FunctionSpec
    inputs: dict[str, str]
    """The value for each port."""
    outputs: tuple[str, ...]
    queue: QueueSpec
    invokes: dict[str, "Plan"] = field(default_factory=dict)

    @property
    def batch(self) -> BatchSpec | None:
        return next((each.batch for each in self.node.connections.values() if each.batch), None)

    def window(self, wanted: int) -> int:
        """How much work an instance has at once. What it already has cannot be overwritten."""
        return 1 if self.queue.policy is Policy.OVERWRITE else wanted

    @property
    def values(self) -> list[str]:
        return [value_name(self.name, port) for port in self.outputs]


@dataclass(frozen=True)
class Plan:
    signature: Signature
    stages: tuple[Stage, ...]
    """Each after all that it takes values from."""
    outputs: dict[str, str]
    """The value for each output of the flow."""

    def all_stages(self) -> Iterator[Stage]:
        """The invoked ones too."""
        for stage in self.stages:
            yield stage
            for plan in stage.invokes.values():
                yield from plan.all_stages()

    def all_plans(self) -> list["Plan"]:
        return [self, *(plan for stage in self.all_stages() for plan in stage.invokes.values())]

    def connect_optional_inputs(self, names: Sequence[str]) -> "Plan":
        """Return this plan of one invoked graph, with the optional inputs `names` as required."""
        (stage,) = self.stages
        optional = self.signature.optional_inputs
        signature = Signature(
            (*self.signature.inputs, *(spec for spec in optional if spec.name in names)),
            self.signature.outputs,
            tuple(spec for spec in optional if spec.name not in names),
        )
        inputs = stage.inputs | {name: value_name(FEED, name) for name in names}
        return Plan(signature, (replace(stage, inputs=inputs),), self.outputs)

    @cached_property
    def windowed_stage(self) -> Stage | None:
        """A stage that makes one message out of several transactions."""
        return next((each for each in self.stages if each.batch and not each.batch.splits), None)

    def groups(self, devices: Mapping[str, object]) -> list[list[Stage]]:
        """The stages, with each run of graphs that can hand over inside the executor together."""
        groups: list[list[Stage]] = []
        for stage in self.stages:
            beside = (each for each in groups if devices[each[0].name] == devices[stage.name])
            group = next((group for group in beside if _continues(group, stage)), None)
            if group is None:
                groups.append([stage])
            else:
                group.append(stage)
        return groups


def _continues(group: list[Stage], stage: Stage) -> bool:
    """A stage with a queue, batch or instances of its own needs its messages in the server."""
    first, last = group[0], group[-1]
    if not (_is_plain_graph(last) and _is_plain_graph(stage)) or stage.node.queue:
        return False
    at_hand = {*first.inputs.values(), *(value for each in group for value in each.values)}
    taken = set(stage.inputs.values())
    return taken <= at_hand and not taken.isdisjoint(last.values)


def _is_plain_graph(stage: Stage) -> bool:
    plain = stage.batch is None and stage.node.instances == 1
    return plain and isinstance(stage.work, GraphUse) and stage.work.chainable
