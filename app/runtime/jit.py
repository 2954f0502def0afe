"""What an executor and a compile worker tell each other."""

import hashlib
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from pathlib import Path

import msgspec

import app
from app.compiler.options import CompileOptions
from app.compiler.slices import Observed, SliceStart
from app.compiler.source import ModelFiles
from app.integrity import verify_file


def digest_of(*parts: object) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(parts, order="deterministic")).hexdigest()[:32]


def source_digest(*packages: str) -> str:
    """Of every line in these packages of `app`."""
    digest = hashlib.sha256()
    for package in packages:
        for path in sorted((Path(app.__file__).parent / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


@cache
def compiler_digest() -> str:
    """Changes with any line that could change what is compiled, or how it is stored."""
    lines = source_digest("compiler", "engines", "runtime")
    return digest_of(lines, *map(version, ("llvmlite", "onnx", "onnxruntime")))


@dataclass(frozen=True)
class GraphSource:
    files: ModelFiles
    options: CompileOptions
    values: dict[str, str] = field(default_factory=dict)
    """The path of each folded variable's bytes, by their hash."""
    is_stored: bool = False
    """Whether its files are in the store, where each is named by its SHA-256."""

    def verify_files(self) -> None:
        """Raise DamagedFileError if one of its stored files is damaged or missing."""
        if not self.is_stored:
            return
        verify_file(Path(self.files.model), "the model")
        for location, path in self.files.external.items():
            verify_file(Path(path), f"the external data {location!r}")
        for bound in self.options.variables.values():
            if bound.value:
                verify_file(Path(self.values[bound.value]), f"the variable {bound.variable!r}")


@dataclass(frozen=True)
class MemoryNeeds:
    """Bytes, for the variants that were compiled ahead, at the largest sizes that they accept."""

    const: int
    fixed: int
    refreshable: int = 0
    lower_bound: int = 0
    """The most bytes of activations that are alive at once."""
    sizes: dict[str, int] = field(default_factory=dict)
    unbounded: str | None = None
    """Why there is no largest size. Only `const` and `fixed` are known then."""


@dataclass(frozen=True)
class Product:
    """What a graph's compile left in the cache."""

    needs: MemoryNeeds
    files: tuple[str, ...]


@dataclass(frozen=True)
class VariantRequest:
    """Asks for a slice's variant that accepts `sample`: for its shapes only, if `specialized`."""

    graph: str
    start: SliceStart
    sample: dict[str, Observed]
    """If it lacks an optional input of `start`, the default values are needed in the cache too."""
    specialized: bool
    cause: str

    @property
    def key(self) -> str:
        """Requests with equal keys are the same work."""
        return digest_of(self.graph, self.start, self.sample, self.specialized)


class NeedsCompile(Exception):
    """Compile `request`, or the graph itself if that is None, and try again."""

    def __init__(self, request: VariantRequest | None) -> None:
        super().__init__(request.cause if request else "the graph is not in the compile cache")
        self.request = request
