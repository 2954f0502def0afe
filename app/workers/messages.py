"""What the server and its workers say to each other."""

from dataclasses import dataclass
from typing import Any

import msgspec

from app.compiler.signature import Signature, TensorSpec
from app.compiler.source import ModelFiles
from app.runtime.findings import Ceilings, Verification
from app.runtime.hardware import Inventory, Target
from app.runtime.jit import GraphSource, Product, VariantRequest
from app.runtime.reports import DebugFlag
from app.workers.errors import Fault
from app.workers.tensors import Tensor
from app.workers.wiring import Setup, Span, Wiring

DEFAULT_PRIORITY = 5


@dataclass(frozen=True)
class CompileLimits:
    workers: int
    seconds: float
    bytes: int


@dataclass(frozen=True)
class WorkerConfig:
    """What a worker is started with."""

    cache_dir: str
    cache_bytes: int
    threads: int | None
    max_run_bytes: int
    max_run_seconds: float
    max_nodes: int
    compile_limits: CompileLimits
    budget_bytes: int | None = None
    gpu_share: float = 1
    """Of a GPU's memory, for its budget."""
    device: str = "cpu"
    """An executor's."""
    max_nesting: int = 100


class Message(msgspec.Struct, array_like=True, frozen=True, tag=True):
    """The base of all that crosses a channel."""


# To and from a compile worker, which has one task at a time.


class Inspect(Message, frozen=True):
    """Check an upload. `files.external` is keyed by the names under which the files came."""

    files: ModelFiles


class Compile(Message, frozen=True):
    source: GraphSource
    request: VariantRequest | None
    target: Target


class Locate(Message, frozen=True):
    """Is this in the cache? The answer is `Compiled`, with no product if it is not."""

    source: GraphSource
    target: Target


class FindHardware(Message, frozen=True):
    pass


class Verify(Message, frozen=True):
    source: GraphSource
    inputs: list[Tensor]
    tolerance: float | None
    folder: str
    """For the files that it needs meanwhile."""
    target: Target | None = None


class MeasureDevice(Message, frozen=True):
    again: bool
    target: Target


class Progress(Message, frozen=True):
    fraction: float
    stage: str


class Inspected(Message, frozen=True):
    signature: Signature
    external: dict[str, str]
    """For each location that the model names, the name of the uploaded file that is it."""


class Compiled(Message, frozen=True):
    cache_hit: bool
    product: Product | None
    """Of a whole graph."""


class Verified(Message, frozen=True):
    verification: Verification


class Measured(Message, frozen=True):
    ceilings: Ceilings


class Found(Message, frozen=True):
    inventory: Inventory


class TaskFailed(Message, frozen=True):
    fault: Fault


ToCompiler = Inspect | Compile | Verify | MeasureDevice | FindHardware | Locate
FromCompiler = Progress | Inspected | Compiled | Verified | Measured | Found | TaskFailed


# To an executor: notices, then calls, each of which gets one reply with its id.


@dataclass(frozen=True)
class Quota:
    """Bytes of a device that some programs have between them."""

    id: int
    bytes: int


class Open(Message, frozen=True):
    program: int
    source: GraphSource
    setup: Setup
    cache_hit: bool
    instances: int | None
    """This device's share of the setup's."""
    quota: Quota | None = None


class Limit(Message, frozen=True):
    program: int
    instances: int | None


class Close(Message, frozen=True):
    program: int


class OpenRegion(Message, frozen=True):
    region: int
    name: str
    bytes: int
    file: tuple[str, int] | None
    """The path and inode of bytes that the server keeps. Without one, the device has them."""
    lost: bool = False
    """Whether an earlier executor took its content with it."""


class CloseRegion(Message, frozen=True):
    region: int


class EndSequence(Message, frozen=True):
    """Free one variable's value in one sequence."""

    handle: int


class Cancel(Message, frozen=True):
    """Drop a run that has not started."""

    id: int


class Call(Message, frozen=True):
    id: int
    program: int


class Run(Call, frozen=True):
    inputs: list[Tensor]
    outputs: list[str] | None
    priority: int
    wiring: Wiring | None = None
    held: tuple[int, ...] = ()
    """The positions of the outputs that may stay on the node, as `Held`."""
    batched: bool = False
    """Whether its inputs are several requests, stacked. It fails unless they are independent."""


class ChainStep(msgspec.Struct, array_like=True, frozen=True, gc=False):
    program: int
    inputs: list[tuple[str, int]]
    """For each input, its place among the chain's values."""
    priority: int | None


class Route(msgspec.Struct, array_like=True, frozen=True, gc=False):
    steps: list[ChainStep]
    outputs: list[int]
    batched: bool = False
    """As in `Run`, for each step."""


class Chain(Call, frozen=True):
    """Runs in a row. Its values are `inputs`, and then the outputs of each step."""

    inputs: list[Tensor]
    route: bytes
    """A `Route`, encoded once for all the calls that take it."""
    priority: int
    held: tuple[int, ...] = ()


class Load(Call, frozen=True):
    pass


class Unload(Call, frozen=True):
    pass


class Adopt(Call, frozen=True):
    """Pick up a compiled variant or, with no request, the graph itself."""

    request: VariantRequest | None


class Summarize(Call, frozen=True):
    pass


class Dump(Call, frozen=True):
    flags: frozenset[DebugFlag]


class DescribeNode(Call, frozen=True):
    name: str


class DescribeTask(Call, frozen=True):
    task: int


class DescribeGears(Call, frozen=True):
    pass


class DescribeDevice(Call, frozen=True):
    pass


class ReadRegion(Call, frozen=True):
    span: Span


class WriteRegion(Call, frozen=True):
    span: Span
    data: memoryview


Command = Load | Unload | Adopt | Summarize | Dump | DescribeNode | DescribeTask | DescribeGears
Notice = Open | Limit | Close | OpenRegion | CloseRegion | EndSequence | Cancel
ToExecutor = Notice | Run | Chain | DescribeDevice | ReadRegion | WriteRegion | Command


# From an executor: replies, then events.


class Ran(Message, frozen=True):
    id: int
    outputs: list[Tensor]
    executions: int
    """1 for the first request of a batch, 0 for the rest."""
    queue_ns: int
    input_ns: int
    infer_ns: int
    output_ns: int


class Relayed(Message, frozen=True):
    id: int
    outputs: list[Tensor]
    busy_ns: list[int]
    """For each step that ran."""
    fault: Fault | None
    """Of the step after those."""


class Answer(Message, frozen=True):
    id: int
    value: Any


class Missed(Message, frozen=True):
    """The call can be made again once `request` (None: the graph itself) is compiled."""

    id: int
    request: VariantRequest | None


class CallFailed(Message, frozen=True):
    id: int
    fault: Fault


class Hot(Message, frozen=True):
    """A variant that would be worth compiling, for which nobody waits."""

    program: int
    request: VariantRequest


class Residency(Message, frozen=True):
    program: int
    loaded: bool


class Leaving(Message, frozen=True):
    """The executor ends on purpose, through no fault of the calls still open."""


class Started(Message, frozen=True):
    """Its first message. With a fault, the device cannot be used, and the executor ends."""

    fault: Fault | None


Reply = Ran | Relayed | Answer | Missed | CallFailed
FromExecutor = Reply | Hot | Residency | Leaving | Started


@dataclass(frozen=True)
class GearReport:
    last_used: int | None
    outputs: list[tuple[TensorSpec, ...]]


@dataclass(frozen=True)
class DeviceReport:
    threads: int
    scratch_bytes: int
    budget_used_bytes: int
