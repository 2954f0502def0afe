"""Markdown for the results, and the machine that gave them."""

import math
import platform
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

from app.system import usable_cores

MISSING = "-"
_NOTABLE_FEATURES = ("avx2", "avx512f", "avx512_vnni", "avx_vnni", "avx512_bf16", "asimd")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    lines.insert(1, "|" + "---|" * len(header))
    return "\n".join(lines)


def figure(value: float | None, unit: str = "") -> str:
    """`value` with at least three significant digits and no exponent."""
    if value is None:
        return MISSING
    decimals = max(0, 2 - math.floor(math.log10(abs(value)))) if value else 0
    return f"{value:,.{decimals}f}{unit}"


def quotient(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None


def ratio(value: float | None) -> str:
    return MISSING if value is None else f"{value:.2f}x"


def machine(*packages: str, **other_versions: str) -> str:
    """The processor, and the versions of `packages` and of those in other environments."""
    fields = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    cpu = {key.strip(): value.strip() for key, _, value in fields}
    name = cpu.get("model name", platform.machine())
    if "cpu family" in cpu:
        name += f" (family {cpu['cpu family']}, model {cpu['model']})"
    features = cpu.get("flags", cpu.get("Features", "")).split()
    notable = ", ".join(feature for feature in _NOTABLE_FEATURES if feature in features)
    versions = {package: version(package) for package in packages} | other_versions
    software = ", ".join(" ".join(entry) for entry in versions.items())
    return (
        f"Hardware: {usable_cores()} cores of {name} with {notable or 'no wide vectors'}. "
        f"Python {platform.python_version()}, {software}."
    )


def finish(parts: Iterable[str], faults: Sequence[str]) -> None:
    """Prints the report, and ends with status 1 if there were `faults`."""
    print(*filter(None, parts), sep="\n\n")
    if faults:
        print("", *(f"- **Fault:** {fault}" for fault in faults), sep="\n")
        raise SystemExit(1)
