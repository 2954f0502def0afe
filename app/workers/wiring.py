"""What ties a run to more than its own message: variables, a sequence, and ranges of regions."""

from dataclasses import dataclass, field

SEQUENCE_LOST = "sequence_lost"


@dataclass(frozen=True, order=True)
class Span:
    """Bytes of the region with an id."""

    region: int
    start: int
    end: int

    def overlaps(self, other: "Span") -> bool:
        shared = max(self.start, other.start) < min(self.end, other.end)
        return shared and self.region == other.region

    def __str__(self) -> str:
        return f"bytes {self.start:,} to {self.end:,}"


@dataclass(frozen=True)
class StoredValue:
    """A variable's value, in a file that never changes."""

    tensor: str
    """The input that takes it."""
    variable: str
    path: str
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class PlacedInput:
    span: Span
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class SequenceStep:
    handles: dict[str, int]
    """By variable: the sequence's own values that the run reads or writes."""
    starts: bool
    """Whether the variables that it writes begin at their stored values."""
    writes: dict[str, str]
    """The variable that each of these outputs becomes, for this sequence."""


@dataclass(frozen=True)
class Wiring:
    variables: tuple[StoredValue, ...] = ()
    sequence: SequenceStep | None = None
    refreshable: Span | None = None
    inputs: dict[str, PlacedInput] = field(default_factory=dict)
    outputs: dict[str, Span] = field(default_factory=dict)

    @property
    def is_private(self) -> bool:
        """Whether the run must not be batched with others."""
        return bool(self.sequence or self.inputs or self.outputs)


@dataclass(frozen=True)
class Setup:
    """How a program runs, for as long as it is open."""

    batching: bool = True
    instances: int | None = None
    """The most runs in flight; None for one on each thread."""
    const: Span | None = None
    fixed: Span | None = None
