"""Where each node of a graph runs, whichever way a request goes, and the slices that hold them."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from app.compiler.slices import Outlook, SliceStart
from app.compiler.variant import Variant
from app.runtime.records import GraphRecord
from app.runtime.routes import Leg, usual_entry
from app.runtime.slices import Context, Slice


@dataclass(frozen=True)
class Coverage:
    reasons: Outlook
    """For each node that any request can reach: why it runs on the host engine, or None."""
    slices: list[tuple[Slice, Variant | None]]
    """Those of the route, then those that add nodes. One that waits for a request has None."""


def cover(context: Context, record: GraphRecord, legs: Sequence[Leg]) -> Coverage:
    """The route has the first word on a node, then other variants, and then the outlook."""
    reasons = {node: why for leg in legs for node, why in _reasons(leg.variant).items()}
    slices: list[tuple[Slice, Variant | None]] = [(leg.piece, leg.variant) for leg in legs]
    on_route = {leg.piece for leg in legs}
    for piece in _reachable(context, record.start):
        before = len(reasons)
        for entry in piece.entries:
            reasons = _reasons(entry.generic) | reasons
        if piece in on_route:
            continue
        if usual := usual_entry(piece):
            slices += [(piece, usual.generic)] if len(reasons) > before else []
        elif _is_next(piece.start, record.start, legs):
            slices.append((piece, None))
    return Coverage(msgspec.msgpack.decode(record.outlook, type=Outlook) | reasons, slices)


def _is_next(waiting: SliceStart, first: SliceStart, legs: Sequence[Leg]) -> bool:
    return waiting == first or any(waiting in leg.entry.generic.successors for leg in legs)


def _reasons(variant: Variant) -> Outlook:
    return {**dict.fromkeys(variant.native_nodes), **(variant.host.reasons if variant.host else {})}


def _reachable(context: Context, start: SliceStart) -> list[Slice]:
    """The slices that any known variant leads to, whichever way a request goes."""
    starts = [start]
    for each in starts:
        entries = context.slice_at(each).entries
        successors = dict.fromkeys(s for entry in entries for s in entry.generic.successors)
        starts += [successor for successor in successors if successor not in starts]
    return [context.slice_at(each) for each in starts]
