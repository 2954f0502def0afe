"""Operators that make a tensor from attributes or from sizes."""

import math

import numpy as np

from app.compiler.builder import Builder, UnsupportedError
from app.compiler.dtypes import FLOAT32, INT64, NATIVE, is_float
from app.compiler.folding import scalar_of, size_array, sizes_of
from app.compiler.graph import Node
from app.compiler.guards import at_least, equal
from app.compiler.importer.registry import Call, native_dtype, operator
from app.compiler.primitives.maps import Map
from app.compiler.sizes import Shape, Size, ceil_divide, product


def checked_shape(b: Builder, sizes: list[Size] | None) -> Shape:
    """Sizes that came from a tensor, as a shape."""
    if sizes is None:
        raise UnsupportedError("its shape is missing")
    for size in sizes:
        b.sizes.require("the size {} is negative", at_least(size, 0))
    return tuple(map(b.extent, sizes))


@operator("Constant", computes=False)
def constant(b: Builder, call: Call) -> Node:
    ((kind, value),) = call.attributes.items()
    plain = {"value_float": FLOAT32, "value_int": INT64, "value_string": np.dtype(object)}
    return b.constant(np.asarray(value, plain.get(kind.removesuffix("s"))))


@operator("ConstantOfShape", computes=False)
def constant_of_shape(b: Builder, call: Call) -> Node:
    value = call.get("value", np.zeros(1, FLOAT32))
    if value.dtype.name not in NATIVE:
        raise UnsupportedError(f"native code has no {value.dtype.name}")
    return b.expand(b.constant(value.reshape(())), checked_shape(b, call.sizes(0)))


@operator("Shape", computes=False)
def shape(b: Builder, call: Call) -> Node:
    sizes = call[0].shape[call.get("start") : call.get("end")]
    return b.size_tensor(size_array(sizes, (len(sizes),)), INT64)


@operator("Size", computes=False)
def size(b: Builder, call: Call) -> Node:
    return b.size(product(call[0].shape), INT64)


@operator("Range", unless="float bounds come with the request")
def range_(b: Builder, call: Call) -> Node:
    start, _, delta = map(b.only_element, call.inputs)
    count: Size
    values = [value for x in call.inputs if (value := scalar_of(x)) is not None]
    if is_float(start.dtype) and len(values) == len(call.inputs):
        count = math.ceil((values[1] - values[0]) / values[2])
    else:
        first, limit, step = (_whole_number(call, x) for x in call.inputs)
        b.sizes.require("the step is {}", equal(step, 0).negated())
        sign = 1 if b.sizes.guard(at_least(step, 1), usual=True) else -1
        count = ceil_divide((limit - first) * sign, step * sign)
    steps = b.cast(b.iota(b.extent(count)), start.dtype)
    return b.map("add", b.map("mul", steps, delta), start)


def _whole_number(call: Call, x: Node) -> Size:
    """The value of an integer, or of a float that is a whole constant or was cast from a size."""
    if is_float(x.dtype):
        if (value := scalar_of(x)) is not None and value % 1 == 0:
            return int(value)
        if x.primitive != Map("cast", x.dtype) or sizes_of(x.inputs[0]) is None:
            raise UnsupportedError("its length depends on floating-point values")
        (x,) = x.inputs
    size: Size = call.ports.sizes(x).item()
    return size


@operator("EyeLike", computes=False)
def eye_like(b: Builder, call: Call) -> Node:
    dtype = native_dtype(call.get("dtype")) if "dtype" in call.attributes else call[0].dtype
    rows, columns = call[0].shape
    diagonal = b.map("add", b.iota(rows, 0, 2), call.get("k"))
    return b.cast(b.map("eq", diagonal, b.iota(columns, 1, 2)), dtype)
