"""A compiled graph as one zip file: its model, options, variables and files of the cache."""

import io
import re
import shutil
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

import msgspec
import numpy as np

from app.compiler.dtypes import NATIVE
from app.errors import GraphkilnError
from app.runtime.cache import CompileCache

_MANIFEST = "manifest.json"
_CACHE_NAME = re.compile(r"(graphs|weights|slice-[0-9a-f]+)/[0-9a-z-]+")


@dataclass(frozen=True)
class ArchivedVariable:
    dtype: str
    shape: tuple[int, ...]
    file: str


@dataclass(frozen=True)
class Manifest:
    """A file is named by its hash, and lies under files/. Those of the cache lie under cache/."""

    format: Literal[1]
    graph: str
    options: dict[str, Any]
    model: str
    external: dict[str, str]
    variables: dict[str, ArchivedVariable]
    cache: tuple[str, ...]

    @property
    def files(self) -> set[str]:
        return {self.model, *self.external.values(), *(v.file for v in self.variables.values())}


def write_archive(
    output: IO[bytes], manifest: Manifest, files: Mapping[str, Path], cache: CompileCache
) -> None:
    with zipfile.ZipFile(output, "w", strict_timestamps=False) as archive:
        archive.writestr(_MANIFEST, msgspec.json.encode(manifest))
        for name in manifest.cache:
            archive.write(cache.path(name), f"cache/{name}")
        for digest, path in files.items():
            archive.write(path, f"files/{digest}")


class Archive:
    def __init__(self, opened: zipfile.ZipFile) -> None:
        self._zip = opened
        try:
            self.manifest = msgspec.json.decode(opened.read(_MANIFEST), type=Manifest)
        except (KeyError, msgspec.DecodeError) as error:
            raise GraphkilnError(f"The file is not an export of a graph: {error}") from None
        names = {f"files/{digest}" for digest in self.manifest.files}
        names.update(f"cache/{name}" for name in self.manifest.cache)
        strange = [name for name in self.manifest.cache if not _CACHE_NAME.fullmatch(name)]
        for name in strange or names.difference(opened.namelist()):
            raise GraphkilnError(f"The export is damaged: its entry {name!r} is missing or wrong.")

    def open(self, digest: str) -> IO[bytes]:
        return self._zip.open(f"files/{digest}")

    def variable_as_npy(self, name: str) -> bytes:
        variable, content = self.manifest.variables[name], io.BytesIO()
        with self.open(variable.file) as file:
            try:
                array = np.frombuffer(file.read(), NATIVE[variable.dtype]).reshape(variable.shape)
            except (KeyError, ValueError) as error:
                raise GraphkilnError(f"The export's variable {name!r} is damaged.") from error
        np.save(content, array, allow_pickle=False)
        return content.getvalue()

    def fill(self, cache: CompileCache) -> None:
        """This puts native code where a server will run it."""
        for name in self.manifest.cache:
            with self._zip.open(f"cache/{name}") as content, cache.new_file() as file:
                shutil.copyfileobj(content, file, 4 << 20)
                cache.publish(file, name)
