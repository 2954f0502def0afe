"""The compile cache: files that can all be made again, bounded in total size.

Every file is checked against a hash when it is read. So none needs to be synced, any may be
evicted on its own, and one that is damaged or missing just means another compile.
"""

import contextlib
import os
import tempfile
import time
from collections.abc import Iterator, Set
from pathlib import Path
from typing import IO

import msgspec
import numpy as np
import xxhash

from app.compiler.dtypes import Array
from app.system import PRIVATE_DIRECTORY_MODE, map_memory

_HASH_BYTES = 16
_UNFINISHED = ".part"
_ABANDONED_SECONDS = 24 * 3600


class CompileCache:
    """Safe to share between processes. Names are relative paths."""

    def __init__(self, root: Path, max_bytes: int) -> None:
        self._root, self._max_bytes = root, max_bytes

    def read[Record](self, name: str, kind: type[Record]) -> Record | None:
        try:
            content = memoryview((self._root / name).read_bytes())
        except FileNotFoundError:
            return None
        if xxhash.xxh3_128_digest(content[_HASH_BYTES:]) != content[:_HASH_BYTES]:
            self.remove(name)
            return None
        self.touch(name)
        return msgspec.msgpack.decode(content[_HASH_BYTES:], type=kind)

    def write(self, name: str, record: object) -> None:
        content = msgspec.msgpack.encode(record)
        with self.new_file() as file:
            file.write(xxhash.xxh3_128_digest(content) + content)
            self.publish(file, name)

    @contextlib.contextmanager
    def new_file(self) -> Iterator[IO[bytes]]:
        """A file that vanishes unless it is published."""
        self._root.mkdir(PRIVATE_DIRECTORY_MODE, parents=True, exist_ok=True)
        descriptor, path = tempfile.mkstemp(_UNFINISHED, dir=self._root)
        try:
            with open(path, "wb", opener=lambda *_: descriptor) as file:
                yield file
        finally:
            Path(path).unlink(missing_ok=True)

    def publish(self, file: IO[bytes], name: str) -> None:
        file.flush()
        (self._root / name).parent.mkdir(PRIVATE_DIRECTORY_MODE, exist_ok=True)
        Path(file.name).replace(self._root / name)

    def map_weights(self, name: str) -> Array | None:
        """A file that is named after its content's hash."""
        try:
            with (self._root / name).open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                content = np.frombuffer(map_memory(size, file.fileno()) if size else b"", np.uint8)
        except FileNotFoundError:
            return None
        if weights_name(xxhash.xxh3_128_hexdigest(content.data)) != name:
            self.remove(name)
            return None
        self.touch(name)
        return content

    def touch(self, name: str) -> bool:
        """Mark a file as just used. Returns whether it is there."""
        try:
            os.utime(self._root / name)
        except FileNotFoundError:
            return False
        return True

    def size(self, name: str) -> int:
        """0 if it is not there."""
        try:
            return self.path(name).stat().st_size
        except FileNotFoundError:
            return 0

    def path(self, name: str) -> Path:
        return self._root / name

    def remove(self, name: str) -> None:
        (self._root / name).unlink(missing_ok=True)

    def names_in(self, folder: str) -> list[str]:
        """The most recently used first."""
        files = sorted(self._files(f"{folder}/*"), key=lambda file: -file[1].st_mtime_ns)
        return [name for name, _ in files]

    def trim(self, keep: Set[str]) -> None:
        """Evict the least recently used files until the rest fit. Mappings stay valid."""
        files = sorted(self._files("**/*"), key=lambda file: file[1].st_mtime_ns)
        excess = sum(status.st_size for _, status in files) - self._max_bytes
        for name, status in files:
            if name.endswith(_UNFINISHED):
                if status.st_mtime < time.time() - _ABANDONED_SECONDS:
                    self.remove(name)
            elif excess > 0 and name not in keep:
                self.remove(name)
                excess -= status.st_size
        for folder in self._root.iterdir():
            with contextlib.suppress(OSError):  # only an empty folder can be removed
                if folder.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                    folder.rmdir()

    def _files(self, pattern: str) -> Iterator[tuple[str, os.stat_result]]:
        for path in self._root.glob(pattern):
            with contextlib.suppress(FileNotFoundError):
                if path.is_file():
                    yield str(path.relative_to(self._root)), path.stat()


def weights_name(digest: str) -> str:
    return f"weights/{digest}"
