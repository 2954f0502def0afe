"""Finds the function that a stage names, without running any of it."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from app.flow.definition import Node, Port, ports
from app.flow.errors import FlowError
from app.workers.function_messages import FunctionSpec, OutputSpec

_Positive = Annotated[int, Meta(ge=1, le=2**31)]
_Axis = Annotated[int, Meta(ge=-64, le=63)]


class _Merge(msgspec.Struct, forbid_unknown_fields=True):
    axis: _Axis = 0


class _Split(_Merge):
    size: _Positive | None = None
    parts: _Positive | None = None

    def __post_init__(self) -> None:
        if self.size and self.parts:
            raise ValueError("Give size or parts, not both")


class _Tokenizer(msgspec.Struct, forbid_unknown_fields=True):
    max_length: _Positive | None = None
    special_tokens: bool = True


_BUILT_IN: dict[str, type[msgspec.Struct]] = {
    "split": _Split,
    "merge": _Merge,
    "tokenizer": _Tokenizer,
}
_TOKEN_PORTS = ("input_ids", "attention_mask", "token_type_ids")


def declared_outputs(node: Node, given: dict[str, Port]) -> tuple[list[Port], list[Port]]:
    """What a function stage takes and gives. `given` is what is connected to it."""
    anything = [Port(name) for name in given]
    if node.function not in _BUILT_IN:
        return anything, ports(node.outputs)
    if node.outputs or node.invokes or node.gather:
        raise FlowError(f"the built-in {node.function} takes no outputs, invokes or gather.")
    params = _built_in_params(node)
    if node.function == "tokenizer":
        tokens = [Port(name, "int64", ("batch", "length")) for name in _TOKEN_PORTS]
        return [Port("text", "string", ("batch",))], tokens
    return anything, [_resized(name, port, params["axis"]) for name, port in given.items()]


def _built_in_params(node: Node) -> dict[str, Any]:
    try:
        return msgspec.structs.asdict(msgspec.convert(node.params, _BUILT_IN[node.function or ""]))
    except msgspec.ValidationError as error:
        raise FlowError(f"the params of {node.function}: {error!s:.200}.") from None


def _resized(name: str, port: Port, axis: int) -> Port:
    if port.shape is None:
        return Port(name, port.dtype)
    if not -len(port.shape) <= axis < len(port.shape):
        raise FlowError(f"the input {name!r} has {len(port.shape)} axes, so no axis {axis}.")
    shape = list(port.shape)
    shape[axis] = None
    return Port(name, port.dtype, tuple(shape))


def find_function(
    node: Node, outputs: list[Port], folder: str | None, files: Mapping[str, str]
) -> FunctionSpec:
    name = node.function or ""
    for uploaded in node.files.values():
        if uploaded not in files:
            raise FlowError(
                f"the file {uploaded!r:.80} was not uploaded with the flow. Send a form: "
                "-F definition=@flow.json -F files=@FILE."
            )
    paths = {param: files[uploaded] for param, uploaded in node.files.items()}
    if name in _BUILT_IN:
        if paths.keys() != ({"tokenizer"} if name == "tokenizer" else set()):
            example = '{"tokenizer": "tokenizer.json"}' if name == "tokenizer" else "{}"
            raise FlowError(f"the files of the built-in {name} are like {example}.")
        params, file, digest = _built_in_params(node), None, ""
    else:
        params, file = node.params, _module_file(name, folder)
        digest = hashlib.sha256(file.read_bytes()).hexdigest()
    if both := params.keys() & paths.keys():
        raise FlowError(f"{min(both)!r:.80} is both a param and a file.")
    return FunctionSpec(
        name=name,
        file=str(file) if file else None,
        digest=digest,
        params=msgspec.json.encode(params),
        files=tuple(paths.items()),
        inputs=tuple(node.inputs),
        outputs=tuple(OutputSpec(port.name, port.dtype, port.shape) for port in outputs),
        gathers=node.gather or name == "merge",
    )


def _module_file(name: str, folder: str | None) -> Path:
    if not re.fullmatch(r"[A-Za-z]\w{0,99}\.[A-Za-z]\w{0,99}", name, re.ASCII):
        raise FlowError(
            f"a function is module.name, or one of {list(_BUILT_IN)}. {name!r:.80} is neither."
        )
    if folder is None:
        raise FlowError(f"{name} is not built in, and the server has no --functions-dir.")
    file = Path(folder, f"{name.partition('.')[0]}.py")
    if not file.is_file():
        raise FlowError(f"the server's --functions-dir has no {file.name}.")
    return file
