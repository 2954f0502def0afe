"""The tensors that enter a slice, and the symbols that stand for their sizes and values."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from app.compiler.builder import Builder, UnsupportedError
from app.compiler.dtypes import BOOL, NATIVE, Array
from app.compiler.engine import THREADS
from app.compiler.expressions import LOOP_NAME
from app.compiler.folding import (
    SizeFolder,
    UndecidedError,
    constant_of,
    holds_sizes,
    size_array,
    sizes_of,
)
from app.compiler.graph import Node
from app.compiler.guards import NeedsRequestError as NeedsRequestError
from app.compiler.guards import equal
from app.compiler.primitives.base import TensorType
from app.compiler.primitives.sources import Input
from app.compiler.sizes import LARGEST_DIMENSION, Polynomial, Size, symbol, symbols
from app.compiler.slices import LARGEST_SIZE_TENSOR, Observed, SliceStart

_RESERVED = re.compile(f"{LOOP_NAME.pattern}|{THREADS}|min|max")
_DEEPEST_SIZE_CHAIN = 64
_MOST_CONSTANT_SIZES = 1 << 16


class ComputedValueError(Exception):
    """A shape depends on a value that this slice computes, so the slice must end before it."""


@dataclass(frozen=True)
class Binding:
    """A symbol takes its value from a port: from an axis, or else from an element."""

    symbol: Polynomial
    port: int
    position: int
    from_value: bool = False


class Ports:
    """Makes a slice's input nodes, and follows sizes back to them."""

    def __init__(
        self,
        builder: Builder,
        start: SliceStart,
        sample: Mapping[str, Observed] | None,
        from_outside: Collection[str],
    ) -> None:
        self._outer_ports = {n for n, port in enumerate(start.ports) if port.name in from_outside}
        self._outer_symbols: set[str] = set()
        self._builder, self._sizes = builder, builder.sizes
        ports, self._guesses = start.ports, dict(start.guesses)
        self._ports, self._sample, self._in_loop = ports, sample, start.loop is not None
        self._named: dict[tuple[str, int | None], Polynomial] = {}
        self._names: set[str] = set()
        self._resolved: dict[Node, Array] = {}
        self.bindings: list[Binding] = []
        self.patterns: list[TensorType | None] = [self._pattern(n) for n in range(len(ports))]
        """What each port must look like; None for what native code cannot read."""
        self.values: dict[int, Array] = {}
        """For the ports whose elements matter to shapes: what those must be."""

    def node(self, position: int) -> Node | None:
        pattern = self.patterns[position]
        if pattern is None:
            return None
        node = self._builder.add(Input(position, pattern))
        if self._ports[position].values is not None and holds_sizes(node.type):
            return self._builder.size_tensor(self._elements(node), node.dtype)
        return self._builder.full(node.shape, 0, node.dtype) if 0 in node.shape else node

    def sizes(self, node: Node) -> Array:
        """The node's elements as `Size` objects, guarded if need be."""
        if (array := constant_of(node)) is not None:
            if array.size > _MOST_CONSTANT_SIZES:
                raise UnsupportedError(f"it takes {array.size} values as sizes")
            return array.astype(np.int64).astype(object)
        if isinstance(node.primitive, Input):
            return self._elements(node)
        try:
            return self._resolve(node, _DEEPEST_SIZE_CHAIN)
        except UndecidedError:
            raise ComputedValueError from None

    def constant(self, node: Node) -> Array:
        """The node's value, to which this variant is then specialised."""
        if (array := constant_of(node)) is not None:
            return array
        sizes = self.sizes(node)
        fixed = np.array([self.fix(size) for size in sizes.flat], np.int64).reshape(sizes.shape)
        return fixed.astype(f"i{node.dtype.itemsize}").view(node.dtype)

    def fix(self, size: Size) -> int:
        """The size's value, to which this variant is then specialised."""
        if self._in_loop and not self.is_from_outside(size):
            raise UnsupportedError("each iteration of its loop could need code of its own")
        return self._fix(size)

    def is_from_outside(self, size: Size) -> bool:
        """Whether the request sets it, or in a loop's body, the graph around the loop."""
        return self._outer_symbols.issuperset(symbols(self._sizes.simplify(size)))

    def _fix(self, size: Size) -> int:
        size = self._sizes.simplify(size)
        if isinstance(size, int):
            return size
        if self._sample is None:
            raise NeedsRequestError
        value = self._sizes.hint(size)
        self._sizes.guard(equal(size, value))
        return value

    def _resolve(self, node: Node, depth: int) -> Array:
        if node not in self._resolved:
            if (array := sizes_of(node)) is None:
                if not holds_sizes(node.type) or not depth:
                    raise UndecidedError
                if isinstance(node.primitive, Input):
                    return self._elements(node)
                inputs = [self._resolve(given, depth - 1) for given in node.inputs]
                array = SizeFolder(self._sizes, True).fold(node.primitive, inputs, node.type)
            self._resolved[node] = array
        return self._resolved[node]

    def _pattern(self, position: int) -> TensorType | None:
        port = self._ports[position]
        seen = None if self._sample is None else self._sample[port.name]
        if seen is None and ((port.shape is None and port.dtype in NATIVE) or not port.dtype):
            raise NeedsRequestError
        dtype = port.dtype if seen is None else seen.dtype
        if dtype not in NATIVE or (port.dtype and port.dtype not in NATIVE):
            return None
        declared = port.shape
        if seen is not None and (declared is None or len(declared) != len(seen.shape)):
            declared = (None,) * len(seen.shape)
        assert declared is not None
        shape: list[Size] = []
        for axis, dimension in enumerate(declared):
            real = None if seen is None else seen.shape[axis]
            if real == 0 or (isinstance(dimension, int) and real in (None, dimension)):
                shape.append(0 if real == 0 else int(dimension or 0))
                continue
            low, high = port.ranges[axis] if port.ranges else (1, None)
            low, high = max(low, 1), min(high or LARGEST_DIMENSION, LARGEST_DIMENSION)
            guess = min(max(_usual_size(axis, len(declared)), low), high)
            label = dimension if isinstance(dimension, str) else None
            where = Binding(symbol(f"{port.name}_{axis}", low, high), position, axis)
            shape.append(self._symbol(label, where, real, guess))
        return TensorType(NATIVE[dtype], tuple(shape))

    def _elements(self, node: Node) -> Array:
        assert isinstance(node.primitive, Input)
        position = node.primitive.position
        if position in self.values:
            return self.values[position]
        port, shape = self._ports[position], tuple(map(self._fix, node.shape))
        count = math.prod(shape)
        if count > LARGEST_SIZE_TENSOR:
            raise UnsupportedError(f"its shape depends on more than {LARGEST_SIZE_TENSOR} values")
        seen = None if self._sample is None else self._sample[port.name].bits
        if self._sample is not None and seen is None and count:
            raise ComputedValueError  # a sample of hot shapes has only the values that mattered
        low, high = (0, 1) if node.dtype == BOOL else (-(2**63), 2**63 - 1)
        labels = port.values if port.values and len(port.values) == count else (None,) * count
        elements: list[Size] = []
        for number, label in enumerate(labels):
            where = Binding(symbol(f"{port.name}_v{number}", low, high), position, number, True)
            real = None if seen is None else seen[number]
            guess = min(high, _usual_size(1, 2))
            elements.append(
                label if isinstance(label, int) else self._symbol(label, where, real, guess)
            )
        self.values[position] = size_array(elements, shape)
        return self.values[position]

    def _symbol(
        self, label: str | None, where: Binding, real: int | None, guess: int
    ) -> Polynomial:
        """Equal labels are expected to be equal sizes, unless the request shows otherwise."""
        made = None if label is None else self._named.get((label, real))
        if made is None:
            made = self._new_symbol(label, where, real, guess)
        if where.port in self._outer_ports:
            self._outer_symbols.update(symbols(made))
        return made

    def _new_symbol(
        self, label: str | None, where: Binding, real: int | None, guess: int
    ) -> Polynomial:
        ((atom,), _), *_ = where.symbol.terms
        base = re.sub(r"\W+", "_", label or atom.text, flags=re.ASCII).strip("_")[:40]
        name = base = base if base[:1].isalpha() and not _RESERVED.fullmatch(base) else "n_" + base
        while name in self._names:
            name = f"{base}_{len(self._names)}" if name == base else name + "_"
        self._names.add(name)
        made = symbol(name, atom.low, atom.high)
        self._sizes.hints[name] = self._guesses.get(name, guess) if real is None else real
        self.bindings.append(Binding(made, where.port, where.position, where.from_value))
        if label is not None:
            self._named[label, real] = made
        return made


def _usual_size(axis: int, rank: int) -> int:
    """A guess for a dynamic size: a small batch, a length, or the side of an image."""
    if axis == 0 and rank > 1:
        return 2
    return 224 if rank == 4 and axis > 1 else 128
