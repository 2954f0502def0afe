"""What every primitive provides, and what it may ask of the code that inlines it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Protocol

from app.compiler.dtypes import Array, DType
from app.compiler.expressions import Expression, Loop
from app.compiler.sizes import Shape, Size, product, shape_text, symbol


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: Shape

    @property
    def bytes(self) -> Size:
        return product(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype.name}{shape_text(self.shape)}"


class Reader(Protocol):
    """A loop body's access to its node's inputs."""

    @property
    def types(self) -> Sequence[TensorType]: ...

    @property
    def site(self) -> int:
        """Identifies this node in run-time errors."""

    def read(self, position: int, index: Shape) -> Expression:
        """One element of an input."""

    def look_up(self, position: int, index: Shape, found: Mapping[int, Expression]) -> Expression:
        """Like `read`, but the axes in `found` take their index from data, and are checked."""

    def loop(self, extent: Size) -> Loop:
        """A new loop to reduce over."""


class RecordingReader:
    """A `Reader` that only notes what a body reads."""

    site = 0

    def __init__(self, types: Sequence[TensorType]) -> None:
        self.types = types
        self.reads: list[tuple[int, Shape]] = []
        self.extents: list[Size] = []

    def read(self, position: int, index: Shape) -> Expression:
        return self.look_up(position, index, {})

    def look_up(self, position: int, index: Shape, found: Mapping[int, Expression]) -> Expression:
        self.reads.append((position, index))
        return Expression(self.types[position].dtype, (), ())

    def loop(self, extent: Size) -> Loop:
        self.extents.append(extent)
        return Loop(symbol(f"k{len(self.extents)}", 0), extent)


class Primitive(ABC):
    """Subclasses are frozen dataclasses, so that equal operations compare equal."""

    cost = 0
    """Simple instructions per element, to weigh recomputing against storing."""

    rereads_inputs = False
    """Whether it reads each input element many times, so that its inputs are worth storing."""

    @abstractmethod
    def infer(self, *inputs: TensorType) -> TensorType:
        """The result's type. The builder has already guarded that the inputs fit each other."""

    @abstractmethod
    def evaluate(self, *inputs: Array) -> Array:
        """The meaning in NumPy, for known sizes."""

    def body(self, reader: Reader, index: Shape) -> Expression:
        """The element at `index`. Primitives that write their result in parts have none."""
        raise NotImplementedError(f"{self} has no loop body")

    @property
    def sizes(self) -> Shape:
        """For a kernel's core: the sizes in its attributes."""
        return ()

    @property
    def details(self) -> str:
        """For a kernel's core: text that differs whenever the meaning does."""
        return repr(self)

    def __str__(self) -> str:
        values = (getattr(self, field.name) for field in fields(self))  # type: ignore[arg-type]
        return f"{type(self).__name__.lower()}({', '.join(map(str, values))})"


def broadcast_index(index: Shape, shape: Shape) -> Shape:
    """Where an operand of `shape` is read for the element at `index`, by NumPy's rule."""
    aligned = index[len(index) - len(shape) :]
    return tuple(0 if extent == 1 else i for i, extent in zip(aligned, shape, strict=True))


def broadcast_shape(*shapes: Shape) -> Shape:
    """The common shape of operands that are known to fit. Only a literal 1 stretches."""
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(
        min((size for size in column if size != 1), key=lambda s: not isinstance(s, int), default=1)
        for column in columns
    )


def known(shape: Sequence[Size]) -> tuple[int, ...]:
    """The sizes of a primitive that is being evaluated. Raises TypeError for symbolic ones."""
    return tuple(int(size) for size in shape)  # type: ignore[arg-type]


def replaced(shape: Shape, changes: Mapping[int, Size]) -> Shape:
    return tuple(changes.get(axis, size) for axis, size in enumerate(shape))
