"""The name that an upload gets without --name, and the guard against two files sharing one.

The server records each upload's source. Under a default name it takes a new version only from the
source of the last one.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from api.cli.client import Client, RefusedError
from api.cli.terminal import Exit

_PLACEHOLDER_NAME = re.compile(r"model|onnx|\d+")
_GENERIC_NAME = re.compile(
    r"(model|onnx|out|output|export|exported|build|dist|result|artifact|checkpoint|weight|best|last"
    r"|latest|final|tmp|flow|pipeline|definition)?s?[-_.\d]*",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class DefaultName:
    original: str
    """As the file system or an export spells it."""
    source: str

    @classmethod
    def for_file(cls, original: str, path: Path) -> "DefaultName":
        return cls(original, os.fsencode(_make_absolute(path)).decode(errors="backslashreplace"))

    @classmethod
    def for_model_file(cls, path: Path) -> "DefaultName":
        """The file's name or, where that is a placeholder, its directory's."""
        parents = (parent.name.removesuffix(".onnx") for parent in _make_absolute(path).parents)
        name = next(name for name in (path.stem, *parents) if not _PLACEHOLDER_NAME.fullmatch(name))
        return cls.for_file(name or path.stem, path)

    @classmethod
    def for_triton_model(cls, directory: Path) -> "DefaultName":
        """A distinctive name identifies a Triton model, wherever its repository is checked out."""
        name = cls.for_file(_make_absolute(directory).name, directory)
        return (
            cls(name.original, f"a Triton repository's {name.text}")
            if name.is_distinctive
            else name
        )

    @property
    def text(self) -> str:
        return re.sub(r"[^A-Za-z0-9._-]+", "-", self.original)

    @property
    def is_distinctive(self) -> bool:
        """Whether an existing model of this name, with no recorded source, is taken to be this."""
        return self.text == self.original and not _GENERIC_NAME.fullmatch(self.text)


def _make_absolute(path: Path) -> Path:
    """Keeps symbolic links where it can: one that points to a retrained file is the same source."""
    return path.resolve() if ".." in path.parts else path.absolute()


def upload_version(
    client: Client, path: str, default_name: DefaultName, *, is_named: bool, **body: Any
) -> httpx.Response:
    """PUT `body` to `path`. `is_named` tells whether --name gave the name in `path`."""
    params = {"source": default_name.source}
    if not is_named:
        params["require_source"] = "same" + ("_or_unknown" if default_name.is_distinctive else "")
    try:
        return client.call("PUT", path, params=params, **body)
    except RefusedError as error:
        if error.problem_code == "source_mismatch":
            advice = f"Give another --name, or --name {default_name.text} to make a new version."
        elif error.problem_code == "invalid_name" and not is_named:
            advice = "Give a --name."
        else:
            raise
        raise RefusedError(f"{error} {advice}", Exit.USAGE) from None
