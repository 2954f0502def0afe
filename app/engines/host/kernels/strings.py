"""StringNormalizer and LabelEncoder."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from app.compiler.dtypes import Array

_TURKIC_LOCALE = re.compile(r"(tr|az)([-_.].*)?")
_TURKIC_LOWER, _TURKIC_UPPER = str.maketrans("I", "\u0131"), str.maketrans("i", "\u0130")
_IRREGULAR_LOWER = str.maketrans("\u0130\u03a3", "i\u03c3")
"""`str.lower` expands the dotted capital I, and maps sigma by its position in the word."""

_NAN_KEY = object()


def normalize_strings(
    x: Array,
    *,
    case_change_action: str,
    is_case_sensitive: int,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Array:
    """Case maps one character to one, as in ONNX Runtime, but needs no installed locale."""
    if x.ndim != 1 and x.shape[:-1] != (1,):
        raise ValueError(f"its input has shape {list(x.shape)}; expected [C] or [1, C]")
    is_turkic = bool(_TURKIC_LOCALE.fullmatch(locale))

    def to_lower(text: str) -> str:
        text = text.translate(_TURKIC_LOWER) if is_turkic else text
        return (text if text.isascii() else text.translate(_IRREGULAR_LOWER)).lower()

    def to_upper(text: str) -> str:
        text = text.translate(_TURKIC_UPPER) if is_turkic else text
        upper = text.upper()
        return upper if len(upper) == len(text) else "".join(map(_to_upper_character, text))

    actions: dict[str, Callable[[str], str]] = {"LOWER": to_lower, "UPPER": to_upper, "NONE": str}
    change_case = actions.get(case_change_action)
    if change_case is None:
        raise ValueError(
            f"case_change_action={case_change_action!r}; expected LOWER, UPPER or NONE"
        )
    texts = x.ravel().tolist()
    if stopwords and texts:
        to_key = str if is_case_sensitive else to_lower
        keys = set(map(to_key, stopwords))
        texts = [text for text in texts if to_key(text) not in keys] or [""]
    return np.array(list(map(change_case, texts)), np.object_).reshape(*x.shape[:-1], len(texts))


def _to_upper_character(character: str) -> str:
    forms = (character.upper(), character.title(), character)
    return next(form for form in forms if len(form) == 1)


def encode_labels(x: Array, **attributes: Any) -> Array:
    """The keys and the values are each in one of several attributes, depending on their type."""
    keys, values = (
        next(value for name, value in attributes.items() if name.startswith(prefix))
        for prefix in ("keys_", "values_")
    )
    values = np.asarray(values, object if isinstance(values[0], str) else None)
    kind = {"O": "string", "f": "float"}.get(values.dtype.kind, "int64")
    fallback = {"string": "_Unused", "float": -0.0, "int64": -1}[kind]
    default = attributes.get("default_tensor", attributes.get(f"default_{kind}", fallback))

    def to_key(label: Any) -> Any:
        return label if label == label else _NAN_KEY

    table = dict(zip(map(to_key, keys), values, strict=True))
    missing = np.asarray(default).item()
    labels = [table.get(to_key(label), missing) for label in x.ravel().tolist()]
    return np.array(labels, values.dtype).reshape(x.shape)
