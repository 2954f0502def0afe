"""What the server and the process of a flow's function say to each other."""

from dataclasses import dataclass
from typing import NamedTuple

from app.compiler.signature import Dimension
from app.workers.errors import Fault
from app.workers.messages import Message
from app.workers.tensors import Tensor

FAILED_CODE = "function_failed"


@dataclass(frozen=True)
class OutputSpec:
    name: str
    dtype: str | None
    shape: tuple[Dimension, ...] | None


@dataclass(frozen=True)
class FunctionSpec:
    name: str
    file: str | None
    """Of its module; None for a built-in."""
    digest: str
    params: bytes
    """A JSON object."""
    files: tuple[tuple[str, str], ...]
    """More params, each the path of an uploaded file."""
    inputs: tuple[str, ...]
    outputs: tuple[OutputSpec, ...]
    gathers: bool
    """Whether each input is the list of all of a transaction's messages."""


class Holding(NamedTuple):
    """The tensors that may stay on the function's node, as `Held`."""

    outputs: tuple[str, ...] = ()
    invokes: bool = False
    """Whether the inputs of what it invokes may."""


# To the process, which answers in order.


class Start(Message, frozen=True):
    spec: FunctionSpec
    instance: int
    niceness: int
    memory_bytes: int | None
    """The most private memory that it may take."""
    holding: Holding


class Apply(Message, frozen=True):
    transaction: str
    timestamp: float
    inputs: list[Tensor] | None
    """None at the end of a stream."""
    fault: Fault | None = None
    """Why `inputs` could not be sent. The process returns it in `Applied`."""


class Resume(Message, frozen=True):
    wanted: bool


class Invoked(Message, frozen=True):
    outputs: list[Tensor]
    fault: Fault | None


ToFunction = Start | Apply | Resume | Invoked


# From the process.


class Started(Message, frozen=True):
    fault: Fault | None
    has_state: bool = False
    memory_bytes: int = 0
    """What it needed to start."""


class Emitted(Message, frozen=True):
    outputs: list[Tensor]
    waits: bool
    """Whether the function stands still until it gets a `Resume`."""


class Invoke(Message, frozen=True):
    key: str
    inputs: list[Tensor]


class Applied(Message, frozen=True):
    outputs: list[Tensor]
    fault: Fault | None
    busy_ns: int


FromFunction = Started | Emitted | Invoke | Applied
