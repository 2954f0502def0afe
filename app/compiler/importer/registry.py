"""The table of operator importers, and what an importer is given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnx import helper

from app.compiler.builder import Builder, UnsupportedError
from app.compiler.dtypes import NATIVE, Array, DType
from app.compiler.graph import Node
from app.compiler.importer.ports import Ports
from app.compiler.sizes import Size


class InvalidNodeError(Exception):
    """No engine should run this node."""


@dataclass(frozen=True)
class Call:
    """One ONNX node, with its inputs already imported."""

    op_type: str
    opset: int
    given: Sequence[Node | None]
    attributes: Mapping[str, Any]
    """With the schema's defaults. Strings are `str`, and tensors are arrays."""
    wanted: Sequence[bool]
    """For each output, whether the node names it."""
    ports: Ports

    @property
    def inputs(self) -> list[Node]:
        return [node for node in self.given if node is not None]

    def __getitem__(self, position: int) -> Node:
        node = self.optional(position)
        if node is None:
            raise UnsupportedError(f"input {position} is missing")
        return node

    def optional(self, position: int) -> Node | None:
        return self.given[position] if position < len(self.given) else None

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def choice(self, name: str, *allowed: str) -> str:
        """An attribute that names one of a few modes. The first one is the default."""
        if (value := self.get(name, allowed[0])) not in allowed:
            raise InvalidNodeError(f"{name} is {value!r}, and must be one of {allowed}")
        return str(value)

    def wants(self, output: int) -> bool:
        return output < len(self.wanted) and self.wanted[output]

    def sizes(self, position: int, attribute: str = "") -> list[Size] | None:
        """Integers that decide a shape: from an input, or from the attribute that it replaced."""
        if (node := self.optional(position)) is not None:
            return list(self.ports.sizes(node).flat)
        return list(self.attributes[attribute]) if attribute in self.attributes else None

    def integers(self, position: int, attribute: str = "") -> list[int] | None:
        """Like `sizes`, for values that the code must be specialised to."""
        sizes = self.sizes(position, attribute)
        return None if sizes is None else [self.ports.fix(size) for size in sizes]

    def constant(self, position: int) -> Array | None:
        node = self.optional(position)
        return None if node is None else self.ports.constant(node)

    def with_fixed_shape(self, b: Builder, x: Node) -> Node:
        """The code is specialised to the sizes of `x`."""
        return b.reshape(x, tuple(map(self.ports.fix, x.shape)))

    def axis(self, rank: int, default: int = 0) -> int:
        return normal_axis(self.get("axis", default), rank)


Importer = Callable[[Builder, Call], Node | Sequence[Node]]


@dataclass(frozen=True)
class Operator:
    build: Importer
    since: int
    """The first opset that it handles."""
    computes: bool
    """If so, 16-bit floats are widened to float32 on the way in and rounded on the way out."""
    unless: str
    """For the manual: when it goes to the host engine all the same."""


OPERATORS: dict[str, Operator] = {}

NEWEST_OPSET = 29
"""An operator that changed after this opset may mean something else, so it goes to the host."""


def operator(
    *names: str, since: int = 1, computes: bool = True, unless: str = ""
) -> Callable[[Importer], Importer]:
    def register(build: Importer) -> Importer:
        for name in names:
            assert name not in OPERATORS, name
            OPERATORS[name] = Operator(build, since, computes, unless)
        return build

    return register


@dataclass(frozen=True)
class Extension:
    """An operator outside of ONNX's main set."""

    operator: Operator
    defaults: Mapping[str, Any]
    """For each attribute that it understands."""


EXTENSIONS: dict[tuple[str, str], Extension] = {}
"""By domain and name."""


def extension(
    domain: str, *names: str, computes: bool = True, **defaults: Any
) -> Callable[[Importer], Importer]:
    def register(build: Importer) -> Importer:
        for name in names:
            EXTENSIONS[domain, name] = Extension(Operator(build, 1, computes, ""), defaults)
        return build

    return register


InputCheck = Callable[[Builder, Call], Mapping[int, Node]]

INPUT_CHECKS: dict[str, InputCheck] = {}
"""For an operator that compiles through its definition: what the definition fails to check.

Each returns, by position, the checked inputs that the definition reads instead of the node's own.
"""


def input_check(name: str) -> Callable[[InputCheck], InputCheck]:
    def register(check: InputCheck) -> InputCheck:
        INPUT_CHECKS[name] = check
        return check

    return register


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is outside a tensor of rank {rank}")
    return axis % rank


def native_dtype(element_type: int) -> DType:
    dtype = helper.tensor_dtype_to_np_dtype(element_type)
    if dtype.name not in NATIVE:
        raise UnsupportedError(f"native code has no {dtype.name}")
    return dtype
