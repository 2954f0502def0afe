"""A compiled variant of one slice: what it accepts, its plan, and what comes after it."""

from dataclasses import dataclass

from app.compiler.formulas import Formula, Slot
from app.compiler.guards import Relation
from app.compiler.plan import Plan
from app.compiler.signature import Dimension
from app.compiler.slices import Port, SliceStart
from app.compiler.timing import PassReport


@dataclass(frozen=True)
class SymbolSource:
    """A symbol takes its value from an axis of a port, or from an element, and must be in range."""

    name: str
    port: int
    position: int
    from_value: bool
    low: int
    high: int


@dataclass(frozen=True)
class PortPattern:
    dtype: str
    shape: tuple[Slot, ...]
    values: tuple[Slot, ...] | None


@dataclass(frozen=True)
class CompiledGuard:
    """See `Guard`."""

    conditions: tuple[tuple[Slot, Relation, Slot], ...]
    text: str
    node: str
    requirement: str | None


@dataclass(frozen=True)
class HostStep:
    """What the host engine does after the plan has run."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    reasons: dict[int, str]
    """For each ONNX node in it, why it is there."""


@dataclass(frozen=True)
class Carried:
    """A value that each iteration hands to the next, by its four names."""

    initial: str
    before: str
    after: str
    final: str


@dataclass(frozen=True)
class Scanned:
    """A tensor outside a loop, of which each iteration reads or gives one part."""

    whole: str
    part: Port
    axis: int = 0
    backward: bool = False
    declared_shape: tuple[Dimension, ...] | None = None
    """For an output: the shape of `part` as the body states it, which may be wrong."""


@dataclass(frozen=True)
class SliceShapes:
    """The shapes of what one slice of a loop's body gives, as formulas of its ports."""

    ports: tuple[str, ...]
    symbols: tuple[SymbolSource, ...]
    formulas: tuple[Formula, ...]
    results: dict[str, PortPattern]
    loops: tuple["LoopStep", ...]


@dataclass(frozen=True)
class LoopStep:
    """A Loop or Scan node, whose body is slices of its own."""

    node: int
    label: str
    body: SliceStart
    captured: tuple[str, ...]
    carried: tuple[Carried, ...]
    stacked: tuple[Scanned, ...]
    scanned: tuple[Scanned, ...] = ()
    appended: tuple[Carried, ...] = ()
    """Sequences, to which each iteration adds its `after`. The body never sees them."""
    limit: str = ""
    condition: Carried | None = None
    """A Loop has one, and then the body's first two ports are the count and the condition."""
    lengths: str | None = None
    """The Scan of opset 8 runs once for each row of its inputs, for these lengths ("" if full)."""
    shapes: tuple[SliceShapes, ...] = ()
    """For each slice of the body. They give the results their shapes if the body never runs."""


@dataclass(frozen=True)
class Variant:
    symbols: tuple[SymbolSource, ...]
    hints: dict[str, int]
    patterns: tuple[PortPattern | None, ...]
    guards: tuple[CompiledGuard, ...]
    plan: Plan
    aliases: dict[str, str]
    """Results that are a port under another name."""
    host: HostStep | None
    loops: tuple[LoopStep, ...]
    """They run last."""
    following: SliceStart | None
    ended_by: str | None
    native_nodes: tuple[int, ...]
    not_batchable: str | None
    passes: tuple[PassReport, ...]

    @property
    def successors(self) -> tuple[SliceStart, ...]:
        """The slices that run next: the bodies of its loops, then the one that follows."""
        return (*(loop.body for loop in self.loops), *filter(None, [self.following]))
