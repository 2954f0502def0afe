"""Graphs as the protocol sees them: model names, metadata, configuration and statistics."""

import time
from dataclasses import dataclass, field

from api.protocol.datatypes import datatype_of
from app.compiler.signature import Signature, TensorSpec
from app.errors import NotFoundError
from app.services.catalog import Catalog
from app.services.flow_deployments import LiveFlow
from app.services.records import DEFAULT_SESSION, Graph, Version
from app.services.stats import RunStats
from app.workers.tensors import is_container

_PLATFORM = "onnx_onnxv1"


@dataclass(frozen=True)
class FlowModel:
    """A flow, under the names that a graph's version has."""

    session: str
    graph: str
    number: int
    interface: Signature
    live: LiveFlow
    not_ready: str | None


Model = Version | FlowModel


def split_name(model: str) -> tuple[str, str]:
    session, colon, name = model.rpartition(":")
    return session if colon else DEFAULT_SESSION, name


def find_graph(catalog: Catalog, model: str) -> Graph:
    return catalog.graph(*split_name(model))


def find_version(catalog: Catalog, model: str, version: str | None) -> Version:
    return find_graph(catalog, model).version(version_number(version))


def version_number(version: str | None) -> int | None:
    if version is None:
        return None
    if not (version.isascii() and version.isdigit() and len(version) < 19):
        raise NotFoundError(f"A version is a number, not {version!r:.40}.", "version_not_found")
    return int(version)


def model_name(version: Model) -> str:
    own_session = version.session != DEFAULT_SESSION
    return f"{version.session}:{version.graph}" if own_session else version.graph


@dataclass(frozen=True)
class ServerMetadata:
    name: str
    version: str
    extensions: list[str]


@dataclass(frozen=True)
class TensorMetadata:
    name: str
    datatype: str
    shape: list[int]


@dataclass(frozen=True)
class ModelMetadata:
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]
    optional_inputs: list[TensorMetadata] = field(default_factory=list)
    """Apart from `inputs`, since generic clients send a value for each of those."""


def _tensor(spec: TensorSpec) -> TensorMetadata:
    shape = (None,) if spec.shape is None or is_container(spec.dtype) else spec.shape
    sizes = [size if isinstance(size, int) else -1 for size in shape]
    return TensorMetadata(spec.name, datatype_of(spec.dtype), sizes)


def metadata(numbers: list[int], version: Model) -> ModelMetadata:
    return ModelMetadata(
        name=model_name(version),
        versions=[str(number) for number in numbers],
        platform=_PLATFORM,
        inputs=[_tensor(spec) for spec in version.interface.inputs],
        outputs=[_tensor(spec) for spec in version.interface.outputs],
        optional_inputs=[_tensor(spec) for spec in version.interface.optional_inputs],
    )


@dataclass(frozen=True)
class TensorConfig:
    name: str
    data_type: str
    format: str
    dims: list[int]


@dataclass(frozen=True)
class ModelConfig:
    name: str
    platform: str
    backend: str
    max_batch_size: int
    """Always 0, which tells a client that `dims` are whole shapes."""
    input: list[TensorConfig]
    output: list[TensorConfig]


def config(version: Model) -> ModelConfig:
    def tensor(spec: TensorSpec) -> TensorConfig:
        known = _tensor(spec)
        kind = "STRING" if known.datatype == "BYTES" else known.datatype
        return TensorConfig(spec.name, f"TYPE_{kind}", "FORMAT_NONE", known.shape)

    inputs = [tensor(spec) for spec in version.interface.inputs]
    outputs = [tensor(spec) for spec in version.interface.outputs]
    return ModelConfig(model_name(version), _PLATFORM, "graphkiln", 0, inputs, outputs)


@dataclass(frozen=True)
class Duration:
    count: int
    ns: int


@dataclass(frozen=True)
class ModelStatistics:
    name: str
    version: str
    last_inference: int
    """Milliseconds since the epoch; 0 if there was none."""
    inference_count: int
    execution_count: int
    inference_stats: dict[str, Duration]


@dataclass(frozen=True)
class Statistics:
    model_stats: list[ModelStatistics]


def statistics(version: Model, stats: RunStats) -> ModelStatistics:
    count = stats.successes
    last = time.time_ns() - time.monotonic_ns() + stats.last_success_ns if count else 0
    durations = {
        "success": Duration(count, stats.success_ns),
        "fail": Duration(stats.failures, stats.failure_ns),
        "queue": Duration(count, stats.queue_ns),
        "compute_input": Duration(count, stats.input_ns),
        "compute_infer": Duration(count, stats.infer_ns),
        "compute_output": Duration(count, stats.output_ns),
        "cache_hit": Duration(0, 0),
        "cache_miss": Duration(0, 0),
    }
    name, number = model_name(version), str(version.number)
    return ModelStatistics(name, number, last // 10**6, count, stats.executions, durations)


@dataclass(frozen=True)
class IndexEntry:
    name: str
    version: str
    state: str
    reason: str
