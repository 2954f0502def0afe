"""A flow as its user writes it, and the checks that need nothing but that text."""

import json
import re
from enum import StrEnum
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from app.flow.errors import FlowError
from app.json_keys import DuplicateKeyError, build_unique_object

LARGEST_BYTES = 1 << 20
MOST_MESSAGES = 65_536
"""In a queue or in a batch."""

_FEW = Meta(max_length=1024)
_Count = Annotated[int, Meta(ge=1, le=MOST_MESSAGES)]
_Seconds = Annotated[float, Meta(ge=1e-6, le=10**7)]
_Size = Annotated[int, Meta(ge=-1, lt=2**62)]


class _Strict(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Policy(StrEnum):
    BLOCK = "block"
    OVERWRITE = "overwrite"


class QueueSpec(_Strict, frozen=True):
    depth: _Count = 128
    policy: Policy = Policy.BLOCK


class BatchSpec(_Strict, frozen=True):
    """Has a `size`, to batch by count, or `window_seconds`, to batch by timestamp."""

    size: _Count | None = None
    timeout_seconds: _Seconds | None = None
    padding: bool = False
    stride: _Count | None = None
    split: bool | None = None
    window_seconds: _Seconds | None = None
    drop_remainder: bool = False
    mode: Literal["concatenate", "stack"] = "concatenate"

    @property
    def splits(self) -> bool:
        """Whether each message gets its own rows of the result."""
        return self.size is not None and self.stride is None and self.split is not False


class Port(_Strict, frozen=True):
    name: str
    dtype: str | None = None
    shape: Annotated[tuple[_Size | str | None, ...], Meta(max_length=64)] | None = None


class Connection(_Strict, frozen=True):
    source: str = msgspec.field(name="from")
    batch: BatchSpec | None = None


class Target(_Strict, frozen=True):
    """A graph or a flow of the same session."""

    graph: str | None = None
    version: int | None = None
    options: dict[str, Any] = {}
    flow: str | None = None


class Key(_Strict, frozen=True):
    input: str


class Node(Target, frozen=True):
    function: str | None = None
    params: dict[str, Any] = {}
    files: dict[str, str] = {}
    invokes: dict[str, Target] = {}
    inputs: Annotated[dict[str, str | Connection], _FEW] = {}
    outputs: Annotated[list[str | Port], _FEW] = []
    gather: bool = False
    timeout_seconds: _Seconds | None = None
    queue: QueueSpec | None = None
    batch: BatchSpec | None = None
    instances: Annotated[int, Meta(ge=1, le=64)] = 1
    key: Literal["transaction"] | Key | None = None
    ordered: bool = True
    priority: Annotated[int, Meta(ge=1, le=20)] | None = None

    @property
    def connections(self) -> dict[str, Connection]:
        return {
            port: Connection(given, self.batch)
            if isinstance(given, str)
            else Connection(given.source, given.batch or self.batch)
            for port, given in self.inputs.items()
        }


class StagePlacement(_Strict, frozen=True):
    devices: str
    spares: str | None = None


class DeviceLimits(_Strict, frozen=True):
    memory_bytes: Annotated[int, Meta(ge=1, lt=2**62)]


class DeploymentSpec(_Strict, frozen=True):
    stages: Annotated[dict[str, str | StagePlacement], _FEW] = {}
    devices: dict[str, DeviceLimits] = {}


class Definition(_Strict, frozen=True):
    inputs: Annotated[list[str | Port], _FEW]
    nodes: Annotated[dict[str, Node], _FEW]
    outputs: Annotated[dict[str, str], _FEW]
    queue: QueueSpec = QueueSpec()
    results: QueueSpec = QueueSpec()
    deployment: DeploymentSpec = DeploymentSpec()


def ports(given: list[str | Port]) -> list[Port]:
    return [Port(each) if isinstance(each, str) else each for each in given]


def parse(text: bytes) -> Definition:
    """Read a definition, and report all that is wrong with its form."""
    try:
        document = json.loads(text.decode("utf-8-sig"), object_pairs_hook=build_unique_object)
        json.dumps(document, ensure_ascii=False, allow_nan=False).encode()
    except DuplicateKeyError as error:
        raise FlowError(f"In the flow's definition, {error}.") from None
    except (RecursionError, ValueError) as error:
        raise FlowError(f"The flow's definition is not JSON: {error}") from None
    problems: list[str] = []
    nodes = document.get("nodes") if isinstance(document, dict) else None
    for name, given in nodes.items() if isinstance(nodes, dict) else ():
        found: list[str] = []
        if (node := _converted(given, Node, found)) is not None:
            found += _node_problems(name, node)
        problems += [f"Stage {name!r:.80}: {problem}" for problem in found]
    definition = None if problems else _converted(document, Definition, problems)
    if definition is None or (problems := _flow_problems(definition)):
        raise FlowError.listing(problems)
    return definition


def _repeated(names: list[str]) -> list[str]:
    last = {name: index for index, name in enumerate(names)}
    return [name for index, name in enumerate(names) if last[name] != index]


def _converted[Part](document: Any, kind: type[Part], problems: list[str]) -> Part | None:
    try:
        return msgspec.convert(document, kind)
    except msgspec.ValidationError as error:
        problems.append(f"{error!s:.300}.")
        return None


_GRAPH_FIELDS = {"graph", "version", "options"}
_RUNNING_FIELDS = {"inputs", "queue", "batch", "instances", "key", "ordered", "priority"}
_FUNCTION_FIELDS = {"function", "params", "files", "invokes", "outputs", "gather"}
_FIELDS = {
    "graph": _GRAPH_FIELDS | _RUNNING_FIELDS,
    "flow": {"flow", "version", "inputs"},
    "function": _FUNCTION_FIELDS | _RUNNING_FIELDS | {"timeout_seconds"},
}


def _kind_problems(target: Target, kinds: list[str]) -> list[str]:
    given = msgspec.to_builtins(target).keys()
    named = [kind for kind in kinds if kind in given]
    if len(named) != 1:
        return [f"it needs exactly one of {kinds}, but has {named}."]
    return [f"a {named[0]} takes no {field!r}." for field in given - _FIELDS[named[0]]]


def _node_problems(name: str, node: Node) -> list[str]:
    problems = _kind_problems(node, list(_FIELDS))
    for each in (name, *node.invokes):
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", each):
            problems.append(f"{each!r:.80} is not 1 to 64 letters, digits, '_' and '-'.")
    for key, target in node.invokes.items():
        found = _kind_problems(target, ["graph", "flow"])
        problems += [f"the invoked {key!r:.80}: {problem}" for problem in found]
    if not node.inputs:
        problems.append("it has no inputs, so nothing would start it.")
    if isinstance(node.key, Key) and node.key.input not in node.inputs:
        problems.append(f"its key {node.key.input!r:.80} is none of its inputs.")
    names = [port.name for port in ports(node.outputs)]
    problems += [f"it has the output {each!r:.80} twice." for each in _repeated(names)]
    batches = [connection.batch for connection in node.connections.values()]
    distinct = {batch for batch in batches if batch}
    if len(distinct) > 1:
        problems.append("its inputs are joined first, so those that are batched must be alike.")
    for batch in distinct:
        problems += _batch_problems(batch)
        if batch.splits and None in batches:
            problems.append('batch all of its inputs, or make a window with "split": false.')
        if node.key:
            problems.append("a batch would mix messages of different keys.")
        if node.gather or node.function == "merge":
            problems.append("it cannot both gather and batch.")
    return problems


def _batch_problems(batch: BatchSpec) -> list[str]:
    if (batch.size is None) == (batch.window_seconds is None):
        return ["a batch needs either size or window_seconds."]
    given = msgspec.to_builtins(batch).keys()
    if batch.size is None:
        unknown = given - {"window_seconds", "drop_remainder", "mode"}
        return [f"a batch by time takes no {field!r}." for field in unknown]
    if batch.drop_remainder:
        return ["a batch by count takes no 'drop_remainder'."]
    if batch.stride and (batch.stride > batch.size or batch.split):
        return ["a batch's stride is at most its size, and its result cannot be split."]
    return []


def _flow_problems(definition: Definition) -> list[str]:
    empty = [part for part in ("inputs", "nodes", "outputs") if not getattr(definition, part)]
    names = [port.name for port in ports(definition.inputs)]
    return [
        *(f"The flow has no {part}." for part in empty),
        *(f"The flow has the input {name!r:.80} twice." for name in _repeated(names)),
    ]
