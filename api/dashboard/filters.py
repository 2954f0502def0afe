"""How templates write numbers, times and shapes."""

import json
from collections.abc import Callable
from datetime import datetime
from typing import Any

import msgspec

from app.compiler.signature import TensorSpec


def shape(spec: TensorSpec) -> str:
    if spec.shape is None:
        return "any"
    return f"[{', '.join('?' if size is None else str(size) for size in spec.shape)}]"


def size(count: float) -> str:
    for unit, scale in (("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.{int(seconds < 1e-5)}f} µs"
    return f"{seconds * 1e3:.1f} ms" if seconds < 1 else f"{seconds:.1f} s"


def number(value: float) -> str:
    return f"{value:,.0f}" if isinstance(value, int) or value >= 100 else f"{value:.1f}"


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.0995 or not share else f"{share:.1%}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def moment(when: datetime) -> str:
    return when.strftime("%Y-%m-%d %H:%M:%S UTC")


def as_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(msgspec.to_builtins(value), indent=indent, ensure_ascii=False)


FILTERS: dict[str, Callable[..., str]] = {
    "counted": counted,
    "duration": duration,
    "json": as_json,
    "moment": moment,
    "number": number,
    "percent": percent,
    "shape": shape,
    "size": size,
}
