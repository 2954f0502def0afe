"""What the compile cache holds for a graph, and the names that it is held under."""

from dataclasses import dataclass, replace
from typing import Literal

import msgspec

from app.compiler.signature import Signature
from app.compiler.slices import SliceStart
from app.compiler.variant import Variant
from app.engines.host.sessions import Segment
from app.runtime.hardware import Target
from app.runtime.jit import GraphSource, Product, compiler_digest, digest_of

VariantKind = Literal["generic", "gear", "specialized"]

GENERIC = "generic"
"""The id of the variant that is compiled without a request."""
ALTERNATIVE = "also-"
"""Starts the id of a variant that is compiled ahead for another branch or an empty selection."""
FOR_REQUEST = "for-"
"""Starts the id of a generic variant that a request caused."""


@dataclass(frozen=True)
class NodeRecord:
    name: str
    op_type: str
    attributes: dict[str, str]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class WeightFile:
    name: str
    bytes: int


@dataclass(frozen=True)
class Layout:
    """Where things lie in memory that a caller gives."""

    const: dict[str, int]
    """The offset of each file of weights."""
    fixed: dict[str, int]
    """The offset of each variant's fixed memory."""


@dataclass(frozen=True)
class GraphRecord:
    signature: Signature
    start: SliceStart
    nodes: msgspec.Raw
    """A `NodeRecord` for each id. Only reports need them, so loading does not decode them."""
    outlook: msgspec.Raw
    """The `Outlook` of the nodes in and after the slices that wait for a request."""
    external_weights: tuple[str, ...]
    variants: tuple[str, ...]
    """The names of those that were compiled ahead."""
    tensors: msgspec.Raw
    """Where those variants keep each constant, by its hash, for later ones to share."""
    product: Product
    layout: Layout


@dataclass(frozen=True)
class VariantRecord:
    kind: VariantKind
    cause: str
    variant: Variant
    code: bytes
    weights: tuple[WeightFile, ...]
    """The file for each block of const memory."""
    host: Segment | None
    kernels: msgspec.Raw
    """A `KernelSource` for each code number."""


def graph_key(source: GraphSource, target: Target) -> str:
    options = source.options
    bound = {name: replace(tensor, variable="") for name, tensor in options.variables.items()}
    matter = replace(options, variables=bound, gears_only=False, max_variants=0, specialize=False)
    return digest_of(source.files.digest, matter, compiler_digest(), target)


def graph_name(key: str) -> str:
    return f"graphs/{key}"


def defaults_name(key: str) -> str:
    """It locates the default values of the optional inputs."""
    return f"defaults/{key}"


def error_name(key: str) -> str:
    """It holds the measured error of a reduced precision."""
    return f"errors/{key}"


def reference_name(key: str) -> str:
    """It holds the CPU's answer, for a graph that is compiled for a GPU."""
    return f"references/{key}"


def checked_name(key: str) -> str:
    """It is there once a GPU has given that answer."""
    return f"checked/{key}"


def slice_folder(key: str, start: SliceStart) -> str:
    """It holds the slice's variants, except the specialised ones."""
    return "slice-" + digest_of(key, start)


def specialized_name(request_key: str) -> str:
    return f"specialized/{request_key}"
