"""Detects duplicate keys in JSON objects, which parsers otherwise resolve silently."""

from collections import Counter
from typing import Any


class DuplicateKeyError(ValueError):
    """One JSON object has the same key more than once."""


def build_unique_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` for `json.loads` that raises DuplicateKeyError."""
    members = dict(pairs)
    if len(members) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise DuplicateKeyError(f"the key {key!r:.80} is given twice in one object")
    return members
