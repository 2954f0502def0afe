"""The rules that a memory base must meet: when it is set, and after each change of its graph."""

from dataclasses import asdict

from app.compiler.memory import ALIGNMENT
from app.errors import GraphkilnError, OptionError
from app.runtime.jit import MemoryNeeds
from app.services.errors import ConflictError
from app.services.holdings import BaseKind, base_spans, memory_type_of
from app.services.records import Base, Failure, Version
from app.services.rows import read_base
from app.workers.wiring import Span
from models.tables import BaseRow, GraphRow


def sizes_of(kind: BaseKind, needs: MemoryNeeds) -> tuple[int, int]:
    """The bytes that a base holds while its graph is loaded, and the scratch after them."""
    return {
        BaseKind.CONST: (needs.const, 0),
        BaseKind.FEATURE: (needs.fixed, needs.refreshable),
        BaseKind.FIXED: (needs.fixed, 0),
        BaseKind.REFRESHABLE: (0, needs.refreshable),
    }[kind]


def check_aligned(subject: str, offset: int) -> None:
    if offset % ALIGNMENT:
        raise OptionError(
            f"The offset of {subject} must be a multiple of {ALIGNMENT}, such as "
            f"{offset - offset % ALIGNMENT}, but is {offset}.",
            "misaligned",
        )


def check_fits(subject: str, span: Span, region: str, size: int) -> None:
    if span.end > size:
        raise OptionError(
            f"{subject} takes {span.end - span.start:,} bytes, which from offset {span.start:,} "
            f"end at {span.end:,}, but the region {region!r} has {size:,}.",
            "out_of_range",
        )


def overlap_error(subject: str, span: Span, graph: str, base: Base) -> ConflictError:
    return ConflictError(
        f"{subject} ({span}) overlaps the {base.kind} memory of the graph {graph!r} ({base.whole}) "
        f"in the region {base.region!r}. Only refreshable memory can be shared.",
        "overlap",
    )


def fit(base: BaseRow, graph: GraphRow, needs: MemoryNeeds) -> None:
    """Size one of the graph's bases for `needs`, or raise the rule that this would break."""
    subject, region = f"The {base.kind} memory of the graph {graph.name!r}", base.region
    if needs.unbounded:
        raise ConflictError(
            f"A memory base needs a graph with bounded sizes, but {needs.unbounded}. Set the "
            "option shape_ranges, input_shapes or gears.",
            "sizes_unbounded",
        )
    if memory_type_of(region.device) != base.memory_type:
        raise OptionError(
            f"{subject} is {base.memory_type} memory, but the region {region.name!r} is "
            f"{memory_type_of(region.device)} memory.",
            "wrong_memory_type",
        )
    check_aligned("a memory base", base.offset)
    sizes = sizes_of(BaseKind(base.kind), needs)
    held, scratch = base_spans(region.id, base.offset, *sizes)
    whole = Span(region.id, held.start, scratch.end)
    check_fits(subject, whole, region.name, region.bytes)
    for owner in graph.session.graphs:
        for other in (read_base(row) for row in owner.bases if row is not base):
            if held.overlaps(other.whole) or scratch.overlaps(other.held):
                raise overlap_error(subject, whole, owner.name, other)
    base.held_bytes, base.scratch_bytes = sizes


def refit(graph: GraphRow, serving: Version) -> None:
    """A base that the code has outgrown keeps its old bytes, and says why."""
    if serving.product and serving.serving_options:
        for base in graph.bases:
            try:
                fit(base, graph, serving.product.needs)
                base.error = None
            except GraphkilnError as error:
                base.error = asdict(Failure.of(error))


def check_usable(version: Version) -> None:
    for base in version.bases:
        if base.error:
            raise ConflictError(
                f"The graph's sizes have changed. {base.error.detail} Move or DELETE its "
                f"{base.kind} memory base.",
                base.error.code,
            )
