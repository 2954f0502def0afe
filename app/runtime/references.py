"""The CPU's answer to a made-up request, which a GPU must match before it serves a graph."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from app.compiler.dtypes import NATIVE, is_float
from app.compiler.options import Precision, Shapes
from app.compiler.signature import Signature
from app.errors import RunError
from app.runtime.cache import CompileCache
from app.runtime.comparison import relative_error
from app.runtime.jit import NeedsCompile
from app.runtime.records import checked_name, error_name, reference_name
from app.runtime.samples import sample_inputs

ROUNDING: dict[Precision, float] = {
    "fp32": 2**-22,
    "strict": 2**-22,
    "tf32": 2**-10,
    "fp16": 2**-10,
    "bf16": 2**-8,
}
"""What a precision may lose in one product."""
REDUCED = ("tf32", "fp16", "bf16")


@dataclass(frozen=True)
class Expected:
    dtype: str
    shape: tuple[int, ...]
    content: bytes
    tolerance: float


@dataclass(frozen=True)
class Reference:
    shapes: Shapes
    outputs: dict[str, Expected]
    """It is empty if the CPU could not run made-up inputs."""


def check_first_load(
    key: str,
    cache: CompileCache,
    signature: Signature,
    precision: Precision,
    run: Callable[[Mapping[str, Any]], dict[str, Any]],
) -> None:
    """Raises RunError on a mismatch. A reduced precision's error is stored for the summary."""
    if cache.touch(checked_name(key)):
        return
    reference = cache.read(reference_name(key), Reference)
    if reference is None:
        raise NeedsCompile(None)
    results = run(sample_inputs(signature, reference.shapes)) if reference.outputs else {}
    errors = []
    for name, expected in reference.outputs.items():
        actual, dtype = results[name], NATIVE[expected.dtype]
        if actual.shape != expected.shape:
            raise _mismatch(name, f"has the shape {list(actual.shape)}, not {list(expected.shape)}")
        error = relative_error(actual, np.frombuffer(expected.content, dtype))
        if error > expected.tolerance:
            raise _mismatch(name, f"is off by {error:.2g}, and may be by {expected.tolerance:.2g}")
        errors += [error] * is_float(dtype)
    with contextlib.suppress(OSError):  # it is then checked again
        if errors and precision in REDUCED:
            cache.write(error_name(key), max(errors))
        cache.write(checked_name(key), True)


def _mismatch(output: str, problem: str) -> RunError:
    return RunError(
        f"The GPU does not give the CPU's answer to a made-up request: the output {output!r} "
        f"{problem}. Verify the graph to find the node, or set the option `device` to `cpu`.",
        "device_mismatch",
    )
