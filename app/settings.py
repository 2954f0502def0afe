"""What the operator can set. Each field is also a GRAPHKILN_* environment variable."""

import difflib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    ByteSize,
    DirectoryPath,
    Field,
    PositiveFloat,
    SecretStr,
    field_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from app.json_keys import build_unique_object
from app.logs import LogFormat
from app.system import usable_memory

_PREFIX = "GRAPHKILN_"
_GIB = 1 << 30
_INTEGER = r"[0-9]+(_[0-9]+)*(\.0)?"
_HOST_NAME = re.compile(r"\*|([\w.-]+|\[[0-9a-f:.]+\])(:[0-9]+)?|[0-9a-f.]*(:[0-9a-f.]*){2,}")
_MIN_MISSPELLING_RATIO = 0.75
_SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://.+:[0-9]+")
"""What Kubernetes sets NAME_PORT to, in every pod, for each service of its namespace."""


def _require_format(pattern: str, expected: str) -> BeforeValidator:
    """pydantic alone reads `1,024MiB` as 1 byte, `50%` as 50 bytes and `500.000` as 500."""

    def check_format(value: Any) -> Any:
        if isinstance(value, str) and not re.fullmatch(pattern, value.strip()):
            raise ValueError(f"it must be {expected}, not {value!r:.60}")
        return value

    return BeforeValidator(check_format)


_INTEGER_FORMAT = _require_format(_INTEGER, "an integer of 0 or more, in plain digits")
_SIZE_FORMAT = _require_format(
    rf"{_INTEGER}|[0-9]+ ?[Bb]|[0-9]*\.?[0-9]+ ?(?i:[kmgtpe](i?b)?)",
    "a number of bytes, or a number and a unit, such as 512MiB or 1.5GB",
)
Bytes = Annotated[ByteSize, Field(gt=0), _SIZE_FORMAT]
PositiveInt = Annotated[int, Field(gt=0), _INTEGER_FORMAT]


def _default_data_dir() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "graphkiln"


def _share_of_memory(share: float) -> Any:
    return Field(default_factory=lambda: int(usable_memory() * share))


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=_PREFIX, env_ignore_empty=True, frozen=True)

    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535), _INTEGER_FORMAT] = 8000
    data_dir: Path = Field(default_factory=_default_data_dir)
    token: SecretStr | None = None
    run_tokens: Annotated[tuple[SecretStr, ...], NoDecode] = ()
    allowed_hosts: Annotated[tuple[str, ...], NoDecode] = ()
    path_prefix: str = ""
    log_format: LogFormat = "text"
    log_requests: Literal["errors", "changes", "all"] = "changes"
    functions_dir: DirectoryPath | None = None
    ray_address: str | None = None
    node_name: str | None = None
    default_options: Annotated[dict[str, Any], NoDecode] = {}

    threads: PositiveInt | None = None
    compile_workers: PositiveInt = 2
    cache_bytes: Bytes = ByteSize(20 * _GIB)
    memory_budget_bytes: Bytes = _share_of_memory(0.75)
    gpu_memory_share: float = Field(default=0.9, gt=0, le=1)

    max_upload_bytes: Bytes = ByteSize(64 * _GIB)
    max_request_bytes: Bytes = ByteSize(_GIB // 2)
    max_image_pixels: PositiveInt | None = None
    max_nodes: PositiveInt = 500_000
    max_nesting: Annotated[int, Field(ge=0, le=200), _INTEGER_FORMAT] = 100
    max_compile_seconds: PositiveFloat = 900
    max_compile_bytes: Bytes = _share_of_memory(0.75)
    max_run_seconds: PositiveFloat = 300
    max_run_bytes: Bytes = _share_of_memory(0.5)
    max_queued_runs: PositiveInt = 1024
    max_flow_transactions: PositiveInt = 16_384
    max_queued_bytes: Bytes = _share_of_memory(0.125)
    max_sequences: PositiveInt = 10_000

    keep_results_seconds: PositiveFloat = 3600
    keep_jobs_seconds: PositiveFloat = 7 * 24 * 3600
    keep_sequences_seconds: PositiveFloat = 600
    drain_seconds: PositiveInt = 30

    @field_validator("port", mode="before")
    @classmethod
    def _ignore_service_link(cls, port: Any) -> Any:
        if isinstance(port, str) and _SERVICE_LINK.fullmatch(port):
            return cls.model_fields["port"].default
        return port

    @field_validator("allowed_hosts", mode="before")
    @classmethod
    def _split_hosts(cls, hosts: Any) -> Any:
        return hosts.lower().replace(",", " ").split() if isinstance(hosts, str) else hosts

    @field_validator("allowed_hosts")
    @classmethod
    def _check_hosts(cls, hosts: tuple[str, ...]) -> tuple[str, ...]:
        for host in hosts:
            if not _HOST_NAME.fullmatch(host):
                raise ValueError(f"each must be a host name, an address or *, not {host!r:.80}")
        return hosts

    @field_validator("default_options", mode="before")
    @classmethod
    def _parse_options(cls, options: Any) -> Any:
        if not isinstance(options, str):
            return options
        try:
            return json.loads(options, object_pairs_hook=build_unique_object)
        except ValueError as error:
            raise ValueError(f"it must be a JSON object: {error}") from None

    @field_validator("run_tokens", mode="before")
    @classmethod
    def _split_tokens(cls, tokens: Any) -> Any:
        if isinstance(tokens, str) and re.fullmatch(r"\[.*\]", tokens.strip(), re.DOTALL):
            raise ValueError("it must be tokens separated by commas, not a JSON list")
        return tokens.replace(",", " ").split() if isinstance(tokens, str) else tokens

    @field_validator("path_prefix")
    @classmethod
    def _plain_path(cls, given: str) -> str:
        prefix = f"/{given.strip('/')}".rstrip("/")
        if not re.fullmatch(r"(/[\w~-][\w.~-]*)*", prefix, re.ASCII):
            raise ValueError("it must be a plain path, such as /models/graphkiln")
        return prefix

    @field_validator("ray_address")
    @classmethod
    def _existing_cluster(cls, address: str | None) -> str | None:
        """Ray's other forms start a cluster of their own, or join one from outside its nodes."""
        if address is not None and not re.fullmatch(r"auto|[^/\s]+:[0-9]{1,5}", address):
            raise ValueError("it must be the HOST:PORT of a Ray head, or auto")
        return address

    @field_validator("data_dir")
    @classmethod
    def _absolute(cls, path: Path) -> Path:
        return path.expanduser().resolve()

    @property
    def cache_dir(self) -> Path:
        return self.data_dir / "cache"


def find_misspelled_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """The GRAPHKILN_* names that are no setting but resemble one, each with that setting's name.

    Others are left alone: Kubernetes, for one, sets GRAPHKILN_SERVICE_HOST for a service.
    """
    known = [name.upper() for name in Settings.model_fields]
    misspelled = {}
    for variable, value in variables.items():
        name = variable.removeprefix(_PREFIX).upper()
        if (
            variable.startswith(_PREFIX)
            and name not in known
            and not _SERVICE_LINK.fullmatch(value)
        ):
            for match in difflib.get_close_matches(name, known, 1, _MIN_MISSPELLING_RATIO):
                misspelled[variable] = _PREFIX + match
    return misspelled
