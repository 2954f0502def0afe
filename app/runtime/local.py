"""Runs a model inside this process, compiling as it goes: for tests, benchmarks and scripts."""

import threading
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from app.compiler.options import CompileOptions
from app.compiler.source import ModelFiles
from app.runtime.build import compile_graph
from app.runtime.cache import CompileCache
from app.runtime.devices import device_for
from app.runtime.hardware import Target
from app.runtime.jit import GraphSource, NeedsCompile, VariantRequest
from app.runtime.placement import RunMemory
from app.runtime.program import Program
from app.runtime.routes import Leg

_CACHE_BYTES = 16 << 30
_MISSES_OF_ONE_VARIANT = 3


class LocalGraph:
    def __init__(
        self,
        model: Path | GraphSource,
        cache: Path | CompileCache,
        options: CompileOptions | None = None,
        threads: int | None = None,
        target: Target | None = None,
    ) -> None:
        """`target` must be one that this machine can run."""
        if isinstance(model, Path):
            model = GraphSource(ModelFiles.from_path(model), options or CompileOptions())
        if isinstance(cache, Path):
            cache = CompileCache(cache, _CACHE_BYTES)
        self.source, self._cache, self._target = model, cache, target
        self._hot: list[VariantRequest] = []
        self._compiling = threading.Lock()
        cache_hit = self._compile(None)
        self.device = device_for(target, self._cache, threads)
        self.program = Program(self.source, self._cache, self.device, self._hot.append, cache_hit)

    def _compile(self, request: VariantRequest | None) -> bool:
        with self._compiling:
            return compile_graph(self.source, self._cache, request, target=self._target)

    def run(self, inputs: Mapping[str, Any], memory: RunMemory | None = None) -> dict[str, Any]:
        misses: Counter[str | None] | None = None
        while True:
            try:
                return self.program.run(inputs, False, memory)
            except NeedsCompile as missing:
                misses = misses or Counter()
                misses[missing.request.key if missing.request else None] += 1
                if max(misses.values()) > _MISSES_OF_ONE_VARIANT:
                    raise
                self._compile(missing.request)

    def compile_hot(self) -> list[VariantRequest]:
        """Compile the static variants for the last run's shapes, without loading them."""
        self.program.report_last_shapes()
        requests, self._hot[:] = self._hot[::-1], []
        for request in requests:
            self._compile(request)
        return requests

    def settle(self) -> None:
        """Specialise to the last run's shapes now, as a server does once they prove hot."""
        for request in self.compile_hot():
            self.program.adopt(request)

    def legs(self) -> list[Leg]:
        return self.program.legs()

    def close(self) -> None:
        self.program.unload()
        self.device.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
