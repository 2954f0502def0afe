"""Snapshots of what a session holds besides graphs, and of a graph's memory bases."""

import math
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

from app.errors import NotFoundError
from app.workers.device_names import CPU, GPU, HOME_CPU, logical_id, names_gpu
from app.workers.tensors import element_type
from app.workers.wiring import Span

PINNED = "pinned"


def device_of(named: str) -> str:
    """The logical id of a region's device. A name without a node is on the server's machine."""
    if named in (CPU, PINNED):
        return HOME_CPU
    return logical_id(0, named) if named.startswith(GPU) else named


def memory_type_of(named: str) -> str:
    if named == PINNED:
        return PINNED
    return "device" if names_gpu(named) else "host"


@dataclass(frozen=True)
class Variable:
    name: str
    dtype: str
    shape: tuple[int, ...]
    file: str
    revision: int
    updated_at: datetime

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * element_type(self.dtype).itemsize


@dataclass(frozen=True)
class Region:
    id: int
    name: str
    bytes: int
    device: str
    created_at: datetime


@dataclass(frozen=True)
class Stream:
    id: int
    name: str
    created_at: datetime


@dataclass(frozen=True)
class Holdings:
    """Each kind by name, in the order of the names."""

    session: str
    variables: dict[str, Variable]
    regions: dict[str, Region]
    streams: dict[str, Stream]

    def variable(self, name: str) -> Variable:
        return self._find("variable", self.variables, name)

    def region(self, name: str) -> Region:
        return self._find("region", self.regions, name)

    def stream(self, name: str) -> Stream:
        return self._find("stream", self.streams, name)

    def _find[Item](self, kind: str, items: dict[str, Item], name: str) -> Item:
        if name not in items:
            raise NotFoundError(
                f"The session {self.session!r} has no {kind} {name!r:.140}. PUT one under "
                f"/api/v1/sessions/{self.session}/{kind}s/.",
                f"{kind}_not_found",
            )
        return items[name]


class BaseKind(StrEnum):
    CONST = "const"
    FEATURE = "feature"
    FIXED = "fixed"
    REFRESHABLE = "refreshable"


def base_spans(region: int, offset: int, held: int, scratch: int) -> tuple[Span, Span]:
    """The bytes that a graph holds while it is loaded, and the scratch that follows them."""
    return Span(region, offset, offset + held), Span(region, offset + held, offset + held + scratch)
