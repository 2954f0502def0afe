"""What a program tells about itself: its summary, its debug dump and answers to queries."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal

from app.compiler.signature import TensorSpec
from app.compiler.timing import PassReport


@dataclass(frozen=True)
class GuardReport:
    condition: str
    kind: Literal["expectation", "requirement"]
    node: str


@dataclass(frozen=True)
class VariantReport:
    id: str
    kind: Literal["generic", "gear", "specialized"]
    guards: tuple[GuardReport, ...]
    hits: int
    cause: str
    """Why it was compiled, such as the guard that failed."""


@dataclass(frozen=True)
class SliceReport:
    index: int
    ended_by: str | None
    """What keeps the rest of the graph out of this slice; None for the last one."""
    variants: tuple[VariantReport, ...]
    """Empty while the slice waits for its first request."""
    body_of: str | None = None
    """The Loop or Scan node that repeats it."""


@dataclass(frozen=True)
class NodeReport:
    """One ONNX node, and what became of it."""

    id: int
    name: str
    op_type: str
    attributes: dict[str, str]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    engine: str
    reason: str | None
    """Why it runs on the host engine."""
    tasks: tuple[int, ...]
    """The tasks that it was fused into; none if it was folded away."""
    kernels: tuple[int, ...]
    """Those tasks' kernels."""


@dataclass(frozen=True)
class Summary:
    static: bool
    device: str
    precision: str
    precision_error: float | None
    """For a reduced precision: the largest relative error of an output on made-up inputs."""
    const_bytes: int
    feature_bytes: int
    fixed_feature_bytes: int
    fixed_feature_bytes_by_type: dict[str, int]
    refreshable_feature_bytes: int
    feature_lower_bound_bytes: int
    sized_for: dict[str, int]
    """Where the byte counts hold: a bounded graph's largest sizes, or else the last run's."""
    unbounded_reason: str | None
    engines: dict[str, int]
    host_nodes: tuple[NodeReport, ...]
    slices: tuple[SliceReport, ...]
    compilations: int
    cache_hit: bool
    outputs: tuple[TensorSpec, ...]
    shared_addresses: dict[str, str]
    """Outputs that are an input's own memory, each with that input."""
    stream_count: int
    event_count: int
    external_weights: tuple[str, ...]
    kernel_count: int
    passes: tuple[PassReport, ...]
    batchable: bool
    not_batchable_reason: str | None


@dataclass(frozen=True)
class BufferReport:
    id: int
    name: str
    dtype: str
    shape: tuple[str, ...]
    memory: Literal["input", "output", "const", "fixed", "refreshable"]
    offset: int
    bytes: int
    first_task: int
    last_task: int
    slice: int


@dataclass(frozen=True)
class TaskReport:
    id: int
    slice: int
    frame: Literal["init", "main", "deinit"]
    stage: Literal["first", "body", "last"]
    kind: str
    engine: str
    stream: int
    label: str
    kernel: int | None
    nodes: tuple[str, ...]
    """Names of the ONNX nodes that it computes."""
    reads: tuple[BufferReport, ...]
    writes: tuple[BufferReport, ...]
    not_fused: str | None
    """Why its result goes through memory."""
    takes: tuple[str, ...] = ()
    gives: tuple[str, ...] = ()
    """The names of the tensors that enter and leave a host or loop task, which has no buffers."""


@dataclass(frozen=True)
class KernelReport:
    id: int
    kind: str
    source: str
    """The device-neutral loops, as text."""
    schedule: str
    """How the engine tiled them."""
    code: str | None = None
    """What the engine generated: LLVM IR, or Triton source. A dump has it under the flag `code`."""


@dataclass(frozen=True)
class TaskDetail(TaskReport):
    node_details: tuple[NodeReport, ...] = ()
    kernel_detail: KernelReport | None = None


@dataclass(frozen=True)
class TaskProfile:
    task: int
    label: str
    seconds: float
    flops: int
    bytes: int


class DebugFlag(StrEnum):
    TASKS = "tasks"
    PLAN = "plan"
    PASSES = "passes"
    GUARDS = "guards"
    KERNELS = "kernels"
    CODE = "code"
    PROFILE = "profile"


@dataclass(frozen=True)
class DebugDump:
    """The variants that answered last, in detail. A part that was not asked for is None."""

    traceEvents: tuple[dict[str, Any], ...]  # noqa: N815 - the name that Perfetto looks for
    tasks: tuple[TaskReport, ...] | None
    plan: tuple[BufferReport, ...] | None
    passes: tuple[PassReport, ...] | None
    guards: tuple[SliceReport, ...] | None
    kernels: tuple[KernelReport, ...] | None
    profile: tuple[TaskProfile, ...] | None
