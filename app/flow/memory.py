"""Divides each device's memory limit among a flow's graphs and its functions' processes."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from app.flow.errors import FlowError
from app.flow.plan import Stage
from app.runtime.budget import MEMORY_LIMIT
from app.workers.cluster import Device


@dataclass(frozen=True)
class Shares:
    """Of one device's limit. They add up to it, so that each can be enforced on its own."""

    graphs: int = 0
    """For all of them together."""
    functions: dict[str, int] = field(default_factory=dict)
    """For each process of these stages."""


def divide(
    device: Device, limit: int, graph_bytes: int | None, functions: list[tuple[Stage, int]]
) -> Shares:
    """Each gets what it needs to start, and an equal part of the rest. None is no graphs."""
    needed = (graph_bytes or 0) + sum(stage.node.instances * size for stage, size in functions)
    if needed > limit:
        parts = [f"its graphs {graph_bytes:,}"] if graph_bytes is not None else []
        parts += [f"{s.name!r} {s.node.instances} x {size:,}" for s, size in functions]
        raise FlowError(
            f"The flow needs {needed:,} bytes on the device {device.id} ({', '.join(parts):.500}), "
            f"and its memory_bytes is {limit:,}.",
            MEMORY_LIMIT,
        )
    takers = (graph_bytes is not None) + sum(stage.node.instances for stage, _ in functions)
    spare = (limit - needed) // max(takers, 1)
    return Shares(
        0 if graph_bytes is None else graph_bytes + spare,
        {stage.name: size + spare for stage, size in functions},
    )


def share_of(shares: Mapping[Device, Shares], device: Device, stage: Stage) -> int | None:
    return shares[device].functions.get(stage.name) if device in shares else None
