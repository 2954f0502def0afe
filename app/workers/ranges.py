"""In the executor: the bytes of regions, and who may touch which of them now."""

import contextlib
import mmap
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from app.compiler.dtypes import Array
from app.errors import NotFoundError
from app.runtime.spans import Bytes, read_bytes, write_bytes
from app.workers.errors import StateLostError
from app.workers.messages import OpenRegion
from app.workers.wiring import Span


@dataclass(frozen=True, eq=False)
class Claim:
    span: Span
    writes: bool
    unload: Callable[[], None] | None = None
    """For a range that a program holds while it is loaded: ends that."""

    def excludes(self, wanted: "Claim") -> bool:
        # A loaded program only reads its ranges.
        writes = wanted.writes or (self.writes and not self.unload)
        return writes and self.span.overlaps(wanted.span)


class RangeHeldError(Exception):
    """A loaded program holds the range. Call `unload`, with no program entered, and try again."""

    def __init__(self, unload: Callable[[], None]) -> None:
        self.unload = unload


@dataclass
class _Region:
    opened: OpenRegion
    content: Bytes | None
    """None until the device has had room for it."""


class Ranges:
    """Whatever the server has allowed, no two users of the same bytes ever run together."""

    def __init__(self, allocate: Callable[[int], Bytes]) -> None:
        self._allocate = allocate
        self._regions: dict[int, _Region] = {}
        self._allocating = threading.Lock()
        self._held: list[Claim] = []
        self._changed = threading.Condition()

    @property
    def mapped_bytes(self) -> int:
        return sum(each.opened.bytes for each in list(self._regions.values()) if each.opened.file)

    def open(self, opened: OpenRegion) -> None:
        """Opening one again keeps its content."""
        if opened.region in self._regions:
            self._regions[opened.region].opened = opened
        elif opened.file is None:
            self._regions[opened.region] = _Region(opened, None)
        else:
            # If the region was deleted since, its path may name nothing, or another file.
            path, inode = opened.file
            with contextlib.suppress(OSError), Path(path).open("r+b", buffering=0) as file:
                if os.fstat(file.fileno()).st_ino == inode:
                    content = np.frombuffer(mmap.mmap(file.fileno(), opened.bytes), np.uint8)
                    self._regions[opened.region] = _Region(opened, content)

    def close(self, region: int) -> None:
        self._regions.pop(region, None)

    def allocate_all(self) -> None:
        for region in list(self._regions):
            self.view(Span(region, 0, 0))

    def view(self, span: Span) -> Bytes:
        region = self._find(span)
        if region.content is None:
            with self._allocating:
                if region.content is None:
                    region.content = self._allocate(region.opened.bytes)
        return region.content[span.start : span.end]

    def content(self, span: Span) -> Array:
        """What was put there: a view of host memory, and a copy of any other."""
        if (opened := self._find(span).opened).lost:
            raise StateLostError(
                f"The content of the region {opened.name!r} was lost with its executor. PUT the "
                "region again, and write it anew.",
                "region_lost",
            )
        return read_bytes(self.view(span))

    def _find(self, span: Span) -> _Region:
        region = self._regions.get(span.region)
        if region is None:
            raise NotFoundError("A region was deleted while this waited.", "region_not_found")
        return region

    def take(self, wanted: Sequence[Claim]) -> None:
        """Waits for runs to end, but not for programs to unload."""
        with self._changed:
            while rivals := [held for held in self._held if any(map(held.excludes, wanted))]:
                for rival in rivals:
                    if rival.unload:
                        raise RangeHeldError(rival.unload)
                self._changed.wait()
            self._held += wanted

    def release(self, claims: Sequence[Claim]) -> None:
        with self._changed:
            self._held = [held for held in self._held if held not in claims]
            self._changed.notify_all()

    @contextlib.contextmanager
    def holding(self, claims: Sequence[Claim]) -> Iterator[None]:
        self.take(claims)
        try:
            yield
        finally:
            self.release(claims)

    def read(self, span: Span) -> bytes:
        with self.holding([Claim(span, writes=False)]):
            return self.content(span).tobytes()

    def write(self, span: Span, data: memoryview) -> None:
        with self.holding([Claim(span, writes=True)]):
            write_bytes(self.view(span), np.frombuffer(data, np.uint8))
