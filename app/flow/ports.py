"""Types and shapes of ports: whether a value fits one, and what batching does to them."""

from app.compiler.signature import Dimension
from app.compiler.sizes import shape_text
from app.compiler.source import numpy_dtype
from app.flow.definition import BatchSpec, Port


def normalized(port: Port) -> Port:
    """With -1 as a dynamic size. Raises ValueError for an unknown type."""
    try:
        known = port.dtype in (None, "string") or numpy_dtype(port.dtype or "").name == port.dtype
    except (AttributeError, KeyError, SyntaxError, TypeError, ValueError):
        known = False
    if not known or port.dtype == "object":
        raise ValueError(f"{port.dtype!r:.40} is not a type, like float32, int64 or string")
    shape = port.shape and tuple(None if size == -1 else size for size in port.shape)
    return Port(port.name, port.dtype, shape)


def describe(port: Port) -> str:
    sizes = ("any" if size is None else size for size in port.shape or ())
    shape = "" if port.shape is None else f" {shape_text(sizes)}"
    return f"{port.dtype or 'any type'}{shape}"


def common(first: Port, second: Port) -> Port | None:
    """What a value that fits both is known to be; None if there is no such value."""
    if first.dtype and second.dtype and first.dtype != second.dtype:
        return None
    shape = second.shape if first.shape is None else first.shape
    if first.shape is not None and second.shape is not None:
        if len(first.shape) != len(second.shape):
            return None
        pairs = list(zip(first.shape, second.shape, strict=True))
        if any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs):
            return None
        shape = tuple(b if isinstance(b, int) or a is None else a for a, b in pairs)
    return Port(first.name, first.dtype or second.dtype, shape)


def before_batching(port: Port, batch: BatchSpec) -> Port | None:
    """What one message is, if a batch of them is `port`; None if no batch can be."""
    if port.shape is None:
        return port
    if not port.shape:
        return None
    rows, rest = port.shape[0], port.shape[1:]
    fixed = isinstance(rows, int) and batch.size
    if batch.mode == "stack":
        return None if fixed and rows != batch.size else Port(port.name, port.dtype, rest)
    each: Dimension = None
    if isinstance(rows, int) and batch.size and batch.padding and rows % batch.size == 0:
        each = rows // batch.size
    return Port(port.name, port.dtype, (each, *rest))


def after_splitting(port: Port, batch: BatchSpec) -> Port | None:
    """One message's share of the output `port`; None if that has no axis to split."""
    if port.shape is None:
        return port
    if not port.shape:
        return None
    rows: tuple[Dimension, ...] = () if batch.mode == "stack" else (None,)
    return Port(port.name, port.dtype, (*rows, *port.shape[1:]))
