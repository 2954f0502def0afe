"""A random graph while it grows. ONNX Runtime computes each node as it is added.

A size is a tuple with one number for each request, and a tensor has one array for each. Every
tensor also carries an estimate of each element's rounding error (see `errors.py`). A node that
makes too much of that error, such as a comparison of two near values, is left out.
"""

import math
import random
from dataclasses import dataclass, field

import numpy as np
from onnx import TensorProto, helper

from tests.compiler.differential.errors import (
    estimate_cancellation,
    estimate_rounding,
    get_largest,
    get_rounding_unit,
    measure_changes,
)
from tests.oracle import build, oracle

REQUESTS = 3
FLOAT32, INT64, BOOL = map(np.dtype, ("float32", "int64", "bool"))
DTYPES = [*map(np.dtype, ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?"])]

KINDS = ("plain", "scaled", "float16", "bfloat16")
"""A `scaled` graph has badly scaled data. A 16-bit graph is drafted in float32, from values that
its type holds exactly, since float32 between nodes is what it must compute."""

_MOST_ELEMENTS = 80_000
_SIZES = (1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 12, 16, 17, 24, 33, 70)
_LONG_SIZES = (64, 97, 130, 257, 400, 2100)


class RejectedError(Exception):
    """The step does not apply, or its result would not be well defined."""


def need(condition):
    if not condition:
        raise RejectedError


def fixed(*numbers):
    return [(number,) * REQUESTS for number in numbers]


def is_fixed(*sizes):
    return all(len(set(size)) == 1 for size in sizes)


def times(sizes):
    return tuple(math.prod(size[n] for size in sizes) for n in range(REQUESTS))


def per_request(shape):
    return [tuple(size[n] for size in shape) for n in range(REQUESTS)]


@dataclass(eq=False)
class Tensor:
    name: str
    arrays: list
    errors: list = field(default_factory=list)
    """An array for each request, or empty if the tensor is exact."""
    is_parameter: bool = False
    """Whether it is an exact setting, such as a scale, and so is never shaken."""

    def __post_init__(self):
        need(len({array.ndim for array in self.arrays}) == 1)
        self.shape = list(zip(*(array.shape for array in self.arrays), strict=True))
        self.dtype, self.rank = self.arrays[0].dtype, self.arrays[0].ndim
        self.is_float = self.dtype.kind == "f"
        self.is_finite = all(np.isfinite(array).all() for array in self.arrays)
        self.is_filled = all(array.size for array in self.arrays)


class Draft:
    def __init__(self, seed, kind="plain"):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.opset = self.pick(7, 9, 10, 11, 12, 13, 13, 17, 18, 18, 19, 21, 21, 23, 23)
        self.symbols = [self._symbol() for _ in range(self.pick(0, 1, 1, 2, 2, 3))]
        self.has_specials = self.chance(0.12)
        self.half = np.dtype(kind) if kind.endswith("float16") else None
        self.is_scaled = kind == "scaled" or (self.half is not None and self.chance(0.5))
        self.nodes, self.tensors, self.inputs, self.declared, self.weights = [], [], [], {}, {}

    def pick(self, *options):
        need(options)
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def between(self, low, high):
        need(low <= high)
        return self.random.randint(low, high)

    def axis(self, rank, axis=None):
        """Counted from either end, where the opset allows it."""
        axis = self.between(0, rank - 1) if axis is None else axis
        return axis - rank if self.opset >= 11 and self.chance(0.4) else axis

    def some_axes(self, rank):
        return self.random.sample(range(rank), self.between(1, rank))

    def _symbol(self):
        sizes = [self.pick(*_SIZES[2:-1]), self.pick(*_SIZES[:-1]), self.pick(*_SIZES[:9])]
        sizes[0] = self.pick(*_LONG_SIZES) if self.chance(0.1) else sizes[0]
        sizes[-1] *= not self.chance(0.12)
        self.random.shuffle(sizes)
        return tuple(sizes)

    def size(self):
        if self.symbols and self.chance(0.35):
            return self.pick(*self.symbols)
        return fixed(self.pick(0, *_LONG_SIZES) if self.chance(0.04) else self.pick(*_SIZES))[0]

    def shape(self, rank):
        shape = [self.size() for _ in range(rank)]
        if rank and self.symbols and self.chance(0.5):
            shape[0] = self.symbols[0]
        while max(times(shape)) > _MOST_ELEMENTS // 5:
            shape[self.between(0, rank - 1)] = fixed(self.between(1, 4))[0]
        return shape

    # Sources

    def values(self, shape, dtype, specials=False):
        need(math.prod(shape) <= _MOST_ELEMENTS)
        if dtype == BOOL:
            return np.asarray(self.numbers.random(shape) < 0.5)
        if dtype.kind != "f":
            return np.asarray(self.numbers.integers(-9 * (dtype.kind == "i"), 10, shape), dtype)
        array = np.asarray(self.numbers.standard_normal(shape))
        if self.chance(0.2):
            array = np.asarray(np.round(array * 2) / 2)
        if self.is_scaled and dtype.itemsize > 2 and array.size and self.chance(0.7):
            array = self._scale_badly(array)
        for _ in range(self.between(1, 3) if specials and array.size else 0):
            array.flat[self.between(0, array.size - 1)] = self.pick(np.nan, np.inf, -np.inf, -0.0)
        return array.astype(dtype)

    def _scale_badly(self, array):
        """Give it rows or channels of very different sizes, a large offset, or outliers."""
        decades = 3 if self.half is None else 1.5
        if self.chance(0.25):
            array = array + self.pick(-1, 1) * 10 ** self.random.uniform(1, decades)
        for axis in self.random.sample(range(array.ndim), min(array.ndim, self.pick(0, 1, 1, 2))):
            shape = [size if other == axis else 1 for other, size in enumerate(array.shape)]
            array = array * 10 ** self.numbers.uniform(-decades, decades, shape)
        array = np.array(array)
        for _ in range(self.pick(0, 0, 1, 5)):
            array.flat[self.between(0, array.size - 1)] *= 10 ** (decades + 1)
        return array if self.half is None else np.asarray(array.clip(-6e4, 6e4))

    def round_to_half(self, array):
        """In a 16-bit graph, the nearest float32 values that its type holds."""
        if self.half is None or array.dtype != FLOAT32:
            return array
        with np.errstate(over="ignore"):
            return array.astype(self.half).astype(FLOAT32)

    def _tensor(self, arrays, errors=(), name=None):
        self.tensors.append(Tensor(name or f"t{len(self.tensors)}", arrays, list(errors)))
        return self.tensors[-1]

    def input(self, shape, dtype):
        return self.given([self.values(s, dtype, self.has_specials) for s in per_request(shape)])

    def given(self, arrays):
        """An input with these values. Its declared shape may say more or less about them."""
        tensor = self._tensor(list(map(self.round_to_half, arrays)))
        names = {size: f"s{number}" for number, size in enumerate(self.symbols)}
        declared = [size[0] if is_fixed(size) else names.get(size) for size in tensor.shape]
        declared = [None if self.chance(0.06) else size for size in declared]
        self.declared[tensor.name] = (tensor.dtype, None if self.chance(0.02) else declared)
        self.inputs.append(tensor)
        return tensor

    def constant(self, values, dtype=INT64):
        tensor = self._tensor([self.round_to_half(np.asarray(values, dtype))] * REQUESTS)
        self.weights[tensor.name] = tensor.arrays[0]
        return tensor

    def weight(self, shape, dtype, scale=1.0):
        """Mostly a constant, if the shape allows it."""
        if not is_fixed(*shape) or self.chance(0.15):
            return self.input(shape, dtype)
        values = self.values(per_request(shape)[0], dtype)
        return self.constant(values * scale if dtype.kind == "f" else values, dtype)

    def partner(self, shape, dtype):
        """A tensor that is there already, or else a new one."""
        known = [x for x in self.tensors if x.shape == shape and x.dtype == dtype]
        if known and self.chance(0.7):
            return self.pick(*known)
        return self.weight(shape, dtype) if self.chance(0.6) else self.input(shape, dtype)

    def sizes(self, shape):
        """A vector of these sizes: a constant, an input, or worked out from other shapes."""
        if self.chance(0.04):
            return self.given([np.array(sizes, INT64) for sizes in per_request(shape)])
        if is_fixed(*shape):
            return self.constant(per_request(shape)[0])
        return self.node("Concat", *map(self._size_of, shape), axis=0)

    def _size_of(self, size):
        if is_fixed(size):
            return self.constant(size[:1])
        owners = [
            (x, axis) for x in self.tensors for axis in range(x.rank) if x.shape[axis] == size
        ]
        if not owners:
            return self.given([np.array([number], INT64) for number in size])
        x, axis = self.pick(*owners)
        return self.node("Gather", self.node("Shape", x), self.constant([axis]))

    # Nodes

    def node(self, op_type, *inputs, rounds=False, outputs=1, **attributes):
        """`rounds` says that two right implementations may differ in the last bits."""
        names = [f"t{len(self.tensors)}_{number}" for number in range(outputs)]
        proto = helper.make_node(
            op_type, [x.name if x else "" for x in inputs], names, **attributes
        )
        present = list(dict.fromkeys(filter(None, inputs)))
        try:
            types = {x.name: (x.dtype, None) for x in present}
            run = oracle(build([proto], types, names, opset=self.opset))
            results = [run({x.name: x.arrays[n] for x in present}) for n in range(REQUESTS)]
        except Exception as error:
            raise RejectedError from error
        need(all(y.size <= _MOST_ELEMENTS and y.ndim <= 6 for r in results for y in r.values()))
        errors = self._estimate_errors(op_type, run, present, results, rounds)
        if self.half is not None and attributes.get("to") == TensorProto.FLOAT:
            need(not errors)  # it becomes a Cast to 16 bits, which rounds
            results = [{name: self.round_to_half(y) for name, y in r.items()} for r in results]
        self.nodes.append(proto)
        made = [
            self._tensor(arrays, [e[name] for e in errors if name in e], name)
            for name in names
            if (arrays := [result[name] for result in results])
        ]
        return made[0] if outputs == 1 else made

    def node_with(self, op_type, x, since, name, values, **attributes):
        """For an attribute that became the second input in the opset `since`."""
        if self.opset < since:
            return self.node(op_type, x, **{name: values}, **attributes)
        return self.node(op_type, x, self.constant(values), **attributes)

    def _estimate_errors(self, op_type, run, inputs, results, rounds):
        """For each request, the errors of the float results by name. Empty if they are exact."""
        floats = [y for result in results for y in result.values() if y.dtype.kind == "f"]
        largest = max(map(get_largest, floats), default=1)
        need(largest < (1e12 if self.is_scaled else 2e4))
        if not rounds and not any(x.errors for x in inputs):
            return []
        largest_change = min(300 * max(map(get_rounding_unit, floats), default=0), 0.02) * largest
        errors = []
        for number, result in enumerate(results):
            arrays = {x.name: x.arrays[number] for x in inputs}
            input_errors = {
                x.name: np.asarray(
                    x.errors[number] if x.errors else estimate_rounding(arrays[x.name])
                )
                for x in inputs
                if x.is_float and not x.is_parameter and (rounds or x.errors)
            }
            changes = measure_changes(run, arrays, input_errors, result, self.numbers)
            need(all((change <= largest_change).all() for change in changes.values()))
            float_results = {name: y for name, y in result.items() if y.dtype.kind == "f"}
            cancellation = estimate_cancellation(op_type, run, arrays, float_results)
            errors.append(
                {
                    name: changes[name] + estimate_rounding(y) + cancellation[name]
                    for name, y in float_results.items()
                }
            )
        return errors
