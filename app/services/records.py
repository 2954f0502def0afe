"""Snapshots of sessions, graphs and versions, and what follows from their contents."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from datetime import datetime
from functools import cache, cached_property

from app import system
from app.compiler.images import ImageInput
from app.compiler.options import CompileOptions
from app.compiler.signature import Signature
from app.errors import GraphkilnError, NotFoundError
from app.runtime.jit import Product, compiler_digest, digest_of
from app.services.errors import RequestError
from app.services.holdings import BaseKind
from app.services.options import OptionValues, Resolved
from app.workers.device_names import AUTO
from app.workers.wiring import Setup, Span

DEFAULT_SESSION = "default"

_OPTION_NAMES = {
    "variables": "read_variables or fold_variables",
    "state_outputs": "write_variables",
}


def check_name(kind: str, name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,128}", name) or not name.strip("."):
        raise RequestError(
            f"A {kind}'s name is 1 to 128 letters, digits, '.', '_' and '-', and not only dots. "
            f"{name!r:.140} is not.",
            "invalid_name",
        )


@dataclass(frozen=True)
class Window:
    """The part of a list that a caller asks for."""

    offset: int = 0
    limit: int = 100

    def of[Item](self, items: list[Item]) -> list[Item]:
        return items[self.offset : self.offset + self.limit]


@dataclass(frozen=True)
class Page[Item]:
    items: list[Item]
    total: int

    def map[Other](self, convert: Callable[[Item], Other]) -> "Page[Other]":
        return Page([convert(item) for item in self.items], self.total)


@dataclass(frozen=True)
class Failure:
    code: str
    detail: str

    @classmethod
    def of(cls, error: GraphkilnError) -> "Failure":
        return cls(error.code, error.detail)


@dataclass(frozen=True)
class Build:
    """What a version was compiled against."""

    options: CompileOptions
    compiler: str
    cpu: str
    device: str = AUTO
    """The option."""
    target: str | None = field(default=None, compare=False)
    """A digest of the hardware that the version's product describes."""

    @classmethod
    def here(cls, options: CompileOptions, device: str) -> "Build":
        return cls(options, *_environment(), device)


@cache
def _environment() -> tuple[str, str]:
    return compiler_digest(), digest_of(system.cpu_features())


@dataclass(frozen=True)
class FailedBuild:
    build: Build
    error: Failure


@dataclass(frozen=True)
class Base:
    kind: BaseKind
    memory_type: str
    region: str
    device: str
    """The region's, as a logical id."""
    held: Span
    """The graph's alone, from load to unload."""
    scratch: Span
    error: Failure | None
    """The rule that the graph's present sizes break."""

    @property
    def whole(self) -> Span:
        return Span(self.held.region, self.held.start, self.scratch.end)


@dataclass(frozen=True)
class Version:
    id: int
    session: str
    graph: str
    number: int
    model_file: str
    external_files: dict[str, str]
    size_bytes: int
    signature: Signature
    own_options: OptionValues
    options: Resolved
    build: Build | None
    product: Product | None
    failed_build: FailedBuild | None
    created_at: datetime
    bases: tuple[Base, ...] = ()
    """The graph's, if this is the version that serves."""
    anchor: str | None = None
    """The device on which its graph has memory bases."""

    @property
    def interface(self) -> Signature:
        return self.options.interface

    @property
    def image_inputs(self) -> dict[str, ImageInput]:
        return self.options.compile.image_inputs

    @cached_property
    def variables(self) -> set[str]:
        """The names of those that it reads or writes."""
        values = self.options.values
        return {*values.read_variables.values(), *values.write_variables.values()}

    @cached_property
    def is_wired(self) -> bool:
        return bool(self.variables or self.bases)

    @cached_property
    def setup(self) -> Setup:
        held = {b.kind is BaseKind.CONST: b.held for b in self.bases if b.held.end > b.held.start}
        batching = self.options.not_batched_reason is None
        return Setup(batching, self.options.values.instances, held.get(True), held.get(False))

    @property
    def label(self) -> str:
        return f"version {self.number} of the graph {self.graph!r}"

    @property
    def files(self) -> set[str]:
        return {self.model_file, *self.external_files.values()}

    @cached_property
    def wanted(self) -> Build:
        return Build.here(self.options.compile, self.options.values.device)

    @cached_property
    def error(self) -> Failure | None:
        """Why it cannot be compiled as things stand."""
        failed = self.failed_build
        return failed.error if failed and failed.build == self.wanted else None

    @cached_property
    def rebuild_reason(self) -> str | None:
        if self.build is None:
            return "it has not been compiled"
        old, new = self.build.options, self.wanted.options
        if changed := _differences(old, new):
            names = ", ".join(_OPTION_NAMES.get(name, name) for name in changed)
            return _variable_change(old, new) or f"options changed: {names}"
        if self.build.device != self.wanted.device:
            return "options changed: device"
        if self.build.compiler != self.wanted.compiler:
            return "the compiler changed"
        return None if self.build.cpu == self.wanted.cpu else "the CPU changed"

    @cached_property
    def serving_options(self) -> CompileOptions | None:
        """The options of the code that may answer now: older code only if it answers the same."""
        if self.build is None or self.build != Build.here(self.build.options, self.wanted.device):
            return None
        old, new = self.build.options, self.wanted.options
        harmless = {"max_variants", "specialize", *([] if new.gears_only else ["gears"])}
        return old if harmless.issuperset(_differences(old, new)) else None


def _variable_change(old: CompileOptions, new: CompileOptions) -> str | None:
    for tensor, now in new.variables.items():
        was, subject = old.variables.get(tensor, now), f"the variable {now.variable!r}"
        if was.variable != now.variable:
            continue
        if was.dtype != now.dtype:
            return f"the type of {subject} changed" if now.dtype else f"{subject} was deleted"
        if (was.value is None) == (now.value is None) and was != now:
            return (
                f"the {'folded value' if was.shape == now.shape else 'shape'} of {subject} changed"
            )
    return None


def _differences(old: CompileOptions, new: CompileOptions) -> list[str]:
    return [f.name for f in fields(old) if getattr(old, f.name) != getattr(new, f.name)]


@dataclass(frozen=True)
class Graph:
    session: str
    name: str
    versions: dict[int, Version]
    """By number, oldest first. Never empty."""
    pinned: int | None
    created_at: datetime

    @property
    def latest(self) -> Version:
        return next(reversed(self.versions.values()))

    @cached_property
    def serving(self) -> Version:
        """The version that answers: the pinned one, or else the newest that has compiled."""
        if self.pinned is not None:
            return self.versions[self.pinned]
        newest_first = reversed(self.versions.values())
        return next((version for version in newest_first if version.build), self.newest_sound)

    @property
    def newest_sound(self) -> Version:
        """The newest version that is not known to be uncompilable, if there is one."""
        newest_first = reversed(self.versions.values())
        return next((v for v in newest_first if v.build or not v.error), self.latest)

    def version(self, number: int | None) -> Version:
        if number is None:
            return self.serving
        if number not in self.versions:
            raise NotFoundError(
                f"The graph {self.name!r} has no version {number}. It has {list(self.versions)}.",
                "version_not_found",
            )
        return self.versions[number]


@dataclass(frozen=True)
class Session:
    name: str
    options: OptionValues
    created_at: datetime
