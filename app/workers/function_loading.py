"""In a function's process: imports the function, and turns what it gives into tensors."""

import errno
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from app.errors import GraphkilnError, LimitError, RunError
from app.integrity import verify_file
from app.runtime.budget import MEMORY_LIMIT
from app.workers.builtin_functions import BUILT_IN
from app.workers.function_messages import FAILED_CODE, FunctionSpec, OutputSpec, Start
from app.workers.numbers import array_of
from app.workers.tensors import Tensor, element_type, tensor_of

CONTEXT = "context"


class Function:
    """A function gets its params with each message; a class gets them once, when it is made."""

    def __init__(self, spec: FunctionSpec) -> None:
        for param, path in spec.files:
            verify_file(Path(path), f"the function's file {param!r}")
        target, params = _find(spec), msgspec.json.decode(spec.params) | dict(spec.files)
        self._outputs = {output.name: output for output in spec.outputs}
        self.has_state = inspect.isclass(target) and spec.file is not None
        if inspect.isclass(target):
            _check_call(f"the class {spec.name}", target, list(params))
            target, params = target(**params), {}
        if not callable(target):
            raise failure(f"the class {spec.name} has no __call__ method.")
        if both := params.keys() & spec.inputs:
            raise failure(f"{min(both)!r} is both a param and an input.")
        self.takes_context = _takes_context(target) and CONTEXT not in spec.inputs
        _check_call(spec.name, target, [*spec.inputs, *params, *[CONTEXT] * self.takes_context])
        self.call: Callable[..., Any] = partial(target, **params)
        self._flush: Callable[..., Any] | None = getattr(target, "flush", None)

    def flush(self, context: object) -> Any:
        if self._flush is None:
            return None
        return self._flush(context=context) if _takes_context(self._flush) else self._flush()

    def tensors(self, message: Any) -> list[Tensor]:
        """A message is a dict by port or, where there is one output, that value itself."""
        if message is None:
            return []
        if not isinstance(message, Mapping):
            if len(self._outputs) != 1:
                kind, names = type(message).__name__, list(self._outputs)
                raise failure(f"the function gave a {kind}, not a dict of its outputs {names}.")
            message = dict.fromkeys(self._outputs, message)
        for name in message:
            if name not in self._outputs:
                raise failure(
                    f"the function gave the output {name!r:.80}, but the stage declares "
                    f"{list(self._outputs)}."
                )
        return [_output(self._outputs[name], value) for name, value in message.items()]


def failure(detail: str) -> RunError:
    return RunError(detail, FAILED_CODE)


def explained_failure(error: BaseException, start: Start) -> GraphkilnError:
    """What the function raised, with the line of its module at which it did."""
    if isinstance(error, GraphkilnError):
        return error
    spec, share = start.spec, start.memory_bytes
    frames = [
        each for each in traceback.extract_tb(error.__traceback__) if each.filename == spec.file
    ]
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    text = f"{type(error).__name__}: {error!s:.500}{place}"
    text = text.encode(errors="replace").decode()
    if share and (isinstance(error, MemoryError) or os.strerror(errno.ENOMEM) in text):
        detail = f"the function's share of memory_bytes is {share:,} bytes. {text}"
        return LimitError(detail, MEMORY_LIMIT)
    return failure(text)


def _find(spec: FunctionSpec) -> Any:
    if spec.file is None:
        return BUILT_IN[spec.name]
    module_name, _, attribute = spec.name.partition(".")
    sys.path.append(str(Path(spec.file).parent))
    found = importlib.util.spec_from_file_location(f"flow_function_{module_name}", spec.file)
    assert found and found.loader
    module = sys.modules[found.name] = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    target = getattr(module, attribute, None)
    # What a module merely imports is not the operator's choice: `from os import system`.
    if not callable(target) or getattr(target, "__module__", None) != found.name:
        raise failure(f"{module_name}.py defines no function or class {attribute!r}.")
    return target


def _takes_context(function: Callable[..., Any]) -> bool:
    return CONTEXT in inspect.signature(function).parameters


def _check_call(name: str, function: Any, names: list[str]) -> None:
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        raise failure(f"{name} is async. Make it a plain function or generator.")
    try:
        inspect.signature(function).bind(**dict.fromkeys(names))
    except TypeError as error:
        raise failure(f"{name} cannot be called with {names}: {error}.") from None


def as_tensor(name: str, value: Any) -> Tensor:
    array = np.asarray(value, object if _is_text(value) else None)
    if array.dtype.kind in "OUT":
        array = array_of(name, array, np.dtype(object))
        "".join(array.flat).encode()  # Raises for a lone surrogate, which could not be sent.
    elif not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder())
    elif array.dtype.kind in "SMm" or array.dtype.names:
        raise failure(f"{name!r} is of {array.dtype}, which is neither a number nor a str.")
    return tensor_of(name, array)


def _is_text(value: Any) -> bool:
    """NumPy's own strings would lose a trailing NUL, and turn the numbers among them into text."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, str)


def _output(spec: OutputSpec, value: Any) -> Tensor:
    if spec.dtype and not hasattr(value, "dtype"):
        try:
            value = array_of(spec.name, value, element_type(spec.dtype))
        except GraphkilnError as error:
            raise failure(error.detail.replace("Input", "the output", 1)) from None
    tensor = as_tensor(spec.name, value)
    shape = tensor.shape if spec.shape is None else spec.shape
    fits = len(shape) == len(tensor.shape) and all(
        size == real
        for size, real in zip(shape, tensor.shape, strict=True)
        if isinstance(size, int)
    )
    if not fits or spec.dtype not in (None, tensor.dtype):
        raise failure(
            f"the output {spec.name!r} is {tensor.dtype} {list(tensor.shape)}, but the stage "
            f"declares {spec.dtype or tensor.dtype} {list(shape)}."
        )
    return tensor
