"""What an upload asks of the version that it makes, for graphs and flows alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from app.services.errors import ConflictError
from models.tables import FlowVersionRow, VersionRow

MAX_VERSION = 2**53 - 1
"""The largest integer that JavaScript reads exactly. A version number may be a timestamp."""


class SourceRequirement(StrEnum):
    SAME = "same"
    SAME_OR_UNKNOWN = "same_or_unknown"


@dataclass(frozen=True)
class VersionRequest:
    number: int | None = None
    """None takes the number after the highest ever used."""
    compile: bool = True
    source: str | None = None
    """The uploader's label for where the content came from, such as a file's path."""
    require_source: SourceRequirement | None = None
    """What the last recorded source of an existing graph or flow must be."""

    def choose_number(self, last_number: int) -> int:
        if self.number is not None:
            return self.number
        if last_number >= MAX_VERSION:
            raise ConflictError(
                f"No version number is left after {last_number}. Name an unused one in the path.",
                "version_exists",
            )
        return last_number + 1

    def check_source(self, name: str, versions: Sequence[VersionRow | FlowVersionRow]) -> None:
        """Raise ConflictError if `versions`, those that `name` has, fail `require_source`."""
        if self.require_source is None or not versions:
            return
        recorded = [row for row in versions if row.source is not None]
        source = max(recorded, key=lambda row: row.id).source if recorded else None
        if source is None and self.require_source is SourceRequirement.SAME_OR_UNKNOWN:
            return
        if source is None or source != self.source:
            raise ConflictError(
                f"The name {name!r} is taken by a model from {source or 'an unknown source'}.",
                "source_mismatch",
            )

    def build_content_conflict(self, name: str, difference: str) -> ConflictError:
        return ConflictError(
            f"Version {self.number} of {name!r} exists, with {difference}. Use another number, or "
            "delete that version first.",
            "version_exists",
        )
