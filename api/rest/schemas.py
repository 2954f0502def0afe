"""The JSON documents of the management API."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any

from fastapi import Depends, Query
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from app.compiler.signature import TensorSpec
from app.services.graphs import GraphState, GraphStatus
from app.services.job_table import Job, JobKind, JobState
from app.services.options import Options
from app.services.records import Failure, Version, Window
from app.services.version_requests import MAX_VERSION

LARGEST_NUMBER = 2**31
LARGEST_SIZE = 2**60

_OptionChanges = Annotated[
    dict[str, Any],
    Field(
        description="Any of the fields of `Options`. null unsets one, so that it is inherited.",
        examples=[{"precision": "strict"}],
    ),
]


async def _window(
    offset: Annotated[int, Query(ge=0, le=LARGEST_NUMBER)] = 0,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> Window:
    return Window(offset, limit)


WindowDep = Annotated[Window, Depends(_window)]


def _reject_non_number(value: Any) -> Any:
    """Pydantic's strict mode would refuse 1.0 too."""
    if isinstance(value, bool | str):
        json_type = "string" if isinstance(value, str) else "boolean"
        raise ValueError(f"expected an integer, not a {json_type}")
    return value


_NUMBER_ONLY = BeforeValidator(_reject_non_number)


class RequestModel(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _check_field_names(cls, document: Any) -> Any:
        """pydantic's own error does not list the fields that exist."""
        for name in document if isinstance(document, dict) else ():
            if name not in cls.model_fields:
                raise ValueError(
                    f"unknown field {name!r:.80}; expected {', '.join(cls.model_fields)}"
                )
        return document


class OptionsUpdate(RequestModel):
    options: _OptionChanges = {}


class Load(OptionsUpdate):
    stream: str | None = Field(None, description="Load after the work that this stream has so far.")


class NewSession(OptionsUpdate):
    name: str = Field(examples=["vision"])


class NewRegion(RequestModel):
    bytes: Annotated[int, Field(ge=1, le=LARGEST_SIZE, examples=[1 << 20]), _NUMBER_ONLY]
    device: str = Field(
        "cpu",
        description="`cpu`, `pinned` for host memory that never swaps, `cuda:N`, or a logical id.",
    )


class NewBase(RequestModel):
    region: str
    offset: Annotated[int, Field(ge=0, le=LARGEST_SIZE), _NUMBER_ONLY] = Field(
        0, description="A multiple of 64."
    )


class Pin(RequestModel):
    version: Annotated[int, Field(ge=0, le=MAX_VERSION), _NUMBER_ONLY]


class Prune(RequestModel):
    keep: Annotated[int, Field(ge=1, le=LARGEST_NUMBER), _NUMBER_ONLY] = Field(
        1, description="How many of the newest compiled versions to keep."
    )


@dataclass(frozen=True)
class JobView:
    id: str
    kind: JobKind
    state: JobState
    session: str
    graph: str
    version: int
    progress: float
    stage: str | None
    error: Failure | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None

    @classmethod
    def of(cls, job: Job) -> "JobView":
        return cls(**{name: getattr(job, name) for name in cls.__dataclass_fields__})


@dataclass(frozen=True)
class VersionView:
    version: int
    state: GraphState
    serving: bool
    size_bytes: int
    error: Failure | None
    created_at: datetime

    @classmethod
    def of(cls, version: Version, status: GraphStatus) -> "VersionView":
        return cls(
            version=version.number,
            state=status.states[version.number],
            serving=version is status.graph.serving,
            size_bytes=version.size_bytes,
            error=version.error,
            created_at=version.created_at,
        )


@dataclass(frozen=True)
class GraphView:
    """From `state` on it describes `version`, the one that answers requests."""

    name: str
    session: str
    version: int
    latest_version: int
    pinned_version: int | None
    created_at: datetime
    job: JobView | None
    state: GraphState
    devices: list[str]
    """Where it is loaded, as logical ids."""
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    options: Options
    own_options: dict[str, Any]
    needs_rebuild: bool
    rebuild_reason: str | None
    error: Failure | None
    optional_inputs: tuple[TensorSpec, ...] = ()
    """Inputs that have a default value in the model. A request may send any subset of them."""

    @classmethod
    def of(cls, status: GraphStatus) -> "GraphView":
        graph, version = status.graph, status.graph.serving
        return cls(
            name=graph.name,
            session=graph.session,
            version=version.number,
            latest_version=graph.latest.number,
            pinned_version=graph.pinned,
            created_at=graph.created_at,
            job=JobView.of(status.job) if status.job else None,
            state=status.state,
            devices=status.devices,
            inputs=version.interface.inputs,
            optional_inputs=version.interface.optional_inputs,
            outputs=version.interface.outputs,
            options=version.options.values,
            own_options=version.own_options,
            needs_rebuild=version.rebuild_reason is not None,
            rebuild_reason=version.rebuild_reason,
            error=version.error,
        )
