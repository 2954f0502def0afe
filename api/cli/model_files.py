"""Finds what `add` uploads: one model with its external data, or a Triton repository's models."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from api.cli.client import RefusedError
from api.cli.default_names import DefaultName
from api.cli.terminal import Exit, warn
from app.errors import GraphkilnError

_CONFIG = "config.pbtxt"
_VERSION_NAME = re.compile(r"0|[1-9][0-9]*")
"""Triton ignores a directory whose number has leading zeros."""
_ONNX_BACKENDS = ("", "onnxruntime", "onnxruntime_onnx", "openvino")


@dataclass(frozen=True)
class ModelEntry:
    path: Path
    name: DefaultName
    is_triton: bool = False


@dataclass(frozen=True)
class VersionFiles:
    files: dict[int | None, Path]
    """By version number, in ascending order. None lets the server number it."""
    errors: list[str] = field(default_factory=list)
    """Why a version that should be added has no file."""
    is_specific: bool = False
    """Whether a version_policy lists the versions."""


def find_models(path: Path) -> list[ModelEntry]:
    """`path` is a file, one model's directory, a Triton repository, or a directory of models."""
    if not path.is_dir():
        return [ModelEntry(path, DefaultName.for_model_file(path))]
    directories = _list_directories(path)
    files = sorted(file for file in path.glob("*.onnx") if file.is_file())
    is_configured_model = (path / _CONFIG).is_file() and _has_versions(path)
    if not is_configured_model and any(map(_is_triton_model, directories)):
        for file in files:
            warn(f"Skipping {file}: Triton serves only directories. Add it by its own path.")
        return _find_directory_models(directories)
    if _is_triton_model(path):
        others = [d for d in directories if not d.name.isdecimal() and _find_onnx_file(d)]
        if others and not is_configured_model:
            raise RefusedError(
                f"{path} has numbered directories, as one Triton model does, but also a model in "
                f"{others[0]}. Add each by its own path, or add a {_CONFIG} to {path}.",
                Exit.USAGE,
            )
        return [ModelEntry(path, DefaultName.for_triton_model(path), is_triton=True)]
    own_file = _find_onnx_file(path)
    directories = [d for d in directories if not (own_file and own_file.is_relative_to(d))]
    if not any(map(_find_onnx_file, directories)):
        return find_models(own_file) if own_file else []
    own_files = [own_file] if own_file and not files else files
    models = [ModelEntry(file, DefaultName.for_model_file(file)) for file in own_files]
    return models + _find_directory_models(directories)


def _find_directory_models(directories: list[Path]) -> list[ModelEntry]:
    """Includes the models that cannot be added, so that `add` reports them."""
    models = []
    for directory in directories:
        if _is_triton_model(directory) or _list_numbered_directories(directory):
            name = DefaultName.for_triton_model(directory)
            models.append(ModelEntry(directory, name, is_triton=True))
        elif _has_model_file(directory):
            file = _find_onnx_file(directory) or directory
            models.append(ModelEntry(file, DefaultName.for_file(directory.name, file)))
        else:
            warn(f"Skipping {directory}: it holds no model.")
    return models


def find_version_files(model: ModelEntry) -> VersionFiles:
    """Raises RefusedError if no version of `model` can be added."""
    if not model.is_triton:
        if model.path.is_dir():
            raise RefusedError(f"{model.path} has no ONNX file, or several.")
        return VersionFiles({None: model.path})
    from api.cli import triton_config  # protobuf takes long, and only this command needs it.

    config_path = model.path / _CONFIG
    config = (
        triton_config.read_config(config_path)
        if config_path.exists()
        else triton_config.TritonConfig()
    )
    if config.backend not in _ONNX_BACKENDS:
        raise RefusedError(f"It is a model for Triton's {config.backend!r} backend, not ONNX.")
    names = (directory.name for directory in _list_numbered_directories(model.path))
    existing = [int(name) for name in names if _VERSION_NAME.fullmatch(name)]
    numbers = config.select_versions(existing)
    if not numbers:
        raise RefusedError(
            f"Its version_policy selects none of its versions, {sorted(existing)}. A version is a "
            "directory whose name is a number without leading zeros."
        )
    result = VersionFiles({}, is_specific=config.specific_versions is not None)
    for number in numbers:
        directory = model.path / str(number)
        if file := _find_onnx_file(directory / config.model_filename):
            result.files[number] = file
        else:
            expected = config.model_filename or "ONNX file, or has several"
            result.errors.append(f"Version {number} is not added: {directory} has no {expected}.")
    return result


def _list_directories(path: Path) -> list[Path]:
    return sorted(child for child in path.glob("[!.]*") if child.is_dir())


def _list_numbered_directories(path: Path) -> list[Path]:
    return [child for child in _list_directories(path) if child.name.isdecimal()]


def _has_model_file(directory: Path) -> bool:
    """In any format: Triton's default file names are model.plan, model.py and the like."""
    return any(directory.glob("*.onnx")) or any(directory.glob("model.*"))


def _has_versions(directory: Path) -> bool:
    return any(map(_has_model_file, _list_numbered_directories(directory)))


def _is_triton_model(directory: Path) -> bool:
    """The layout is NAME/config.pbtxt, which is optional, and NAME/VERSION/model.onnx."""
    return (directory / _CONFIG).is_file() or _has_versions(directory)


def _find_onnx_file(path: Path) -> Path | None:
    """`path` itself, or a directory's model.onnx or only ONNX file, which may be a directory."""
    if not path.is_dir():
        return path if path.is_file() else None
    candidates = list(path.glob("model.onnx")) or list(path.glob("*.onnx"))
    return _find_onnx_file(candidates[0]) if len(candidates) == 1 else None


def external_files(model: Path) -> dict[str, Path]:
    """By the location that the model names."""
    from app.compiler import source  # Takes long, and only this command needs it.

    try:
        proto = source.read_model(source.ModelFiles(str(model), {}, ""))
        files = {name: model.parent / name for name in source.external_locations(proto)}
    except GraphkilnError as error:
        raise RefusedError(f"{model}: {error.detail}") from None
    for file in files.values():
        if not file.is_file():
            raise RefusedError(f"{model} keeps its weights in {file}, which is missing.")
    return files
