"""Writes a variant's constants into the cache, sharing those that the graph has stored before."""

from typing import IO

import numpy as np
import xxhash

from app.compiler.dtypes import Array
from app.compiler.memory import ALIGNMENT
from app.runtime.cache import CompileCache, weights_name
from app.runtime.records import WeightFile

TensorIndex = dict[bytes, tuple[str, int]]
"""The file and offset of each tensor, by the hash of its bytes."""

_OWN = ""
_WRITE_BYTES = 4 << 20
"""Written in aligned pieces this large, a file gets huge pages where the system has them."""


class WeightWriter:
    def __init__(self, cache: CompileCache, file: IO[bytes], index: TensorIndex) -> None:
        self._cache, self._file, self._index = cache, file, index
        self._own: dict[bytes, int] = {}
        self._blocks: list[str] = []
        self._sizes: dict[str, int] = {}
        self._hash, self._size, self._pending = xxhash.xxh3_128(), 0, bytearray()

    def add(self, array: Array) -> tuple[int, int]:
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        digest = xxhash.xxh3_128_digest(content)
        name, offset = self._index.get(digest, (_OWN, 0))
        if name != _OWN and name not in self._sizes:
            self._sizes[name] = self._cache.size(name)
        if not self._sizes.get(name):
            if digest not in self._own:
                self._own[digest] = self._size
                self._write(content)
                self._write(bytes(-self._size % ALIGNMENT if content else ALIGNMENT))
            name, offset = _OWN, self._own[digest]
        if name not in self._blocks:
            self._blocks.append(name)
        return self._blocks.index(name), offset

    def _write(self, content: bytes | memoryview) -> None:
        self._hash.update(content)
        self._size += len(content)
        self._pending += content
        whole = len(self._pending) // _WRITE_BYTES * _WRITE_BYTES
        if whole:
            self._file.write(memoryview(self._pending)[:whole])
            self._pending = self._pending[whole:]

    def finish(self) -> tuple[WeightFile, ...]:
        """Publish the file and add its tensors to the index. Returns each block's file."""
        name = weights_name(self._hash.hexdigest())
        if self._own and self._cache.map_weights(name) is None:
            self._file.write(self._pending)
            self._cache.publish(self._file, name)
        self._index.update((digest, (name, offset)) for digest, offset in self._own.items())
        own = WeightFile(name, self._size)
        return tuple(WeightFile(b, self._sizes[b]) if b else own for b in self._blocks)
