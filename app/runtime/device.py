"""What every device offers a plan: memory within a budget, linked code, and a way to run tasks."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Protocol

from app.compiler.dtypes import Array
from app.errors import InputError
from app.runtime.budget import Budget
from app.runtime.cache import CompileCache
from app.runtime.hardware import Target
from app.runtime.records import WeightFile
from app.runtime.spans import Bytes

if TYPE_CHECKING:
    from app.runtime.loaded import Binding, LoadedVariant


class DamagedError(Exception):
    """A file that a variant needs is gone from the cache, or was damaged."""


class DeviceLostError(Exception):
    """The device can run nothing more for this process."""


class Linked(Protocol):
    def close(self) -> None: ...


class Device(ABC):
    name: str
    engine: str
    memory_type: str
    description: str
    target: Target
    threads: int
    """How many runs it can have in flight."""

    def __init__(self, cache: CompileCache, max_run_bytes: int, budget_bytes: int) -> None:
        self.cache, self.max_run_bytes = cache, max_run_bytes
        self.budget = Budget(budget_bytes, self.release_scratch)
        self._weights: weakref.WeakValueDictionary[str, Bytes] = weakref.WeakValueDictionary()

    @property
    @abstractmethod
    def scratch_bytes(self) -> int:
        """Of the scratch that no run is using."""

    @abstractmethod
    def release_scratch(self) -> None:
        """The next runs allocate only what they need."""

    @abstractmethod
    def allocate(self, size: int) -> Bytes:
        """Zeroed bytes that count against the budget until they are dropped."""

    @abstractmethod
    def link(self, code: bytes, kernels: Iterable[int]) -> Linked: ...

    @abstractmethod
    def bind(self, loaded: LoadedVariant, sizes: Sequence[int], is_main: bool) -> Binding:
        """A variant's Main, or else its Init, at these sizes."""

    def prepare(self, loaded: LoadedVariant, sizes: Sequence[int]) -> None:  # noqa: B027
        """The end of Init, for a variant that has only these sizes."""

    @abstractmethod
    def _bring(self, file: WeightFile) -> Bytes:
        """The file's content where kernels can read it, within the budget."""

    def check_run(self, size: int) -> None:
        self.budget.check_run(size)
        if size > self.max_run_bytes:
            raise InputError(
                f"This run needs {size:,} bytes of memory, and the limit is "
                f"{self.max_run_bytes:,} (GRAPHKILN_MAX_RUN_BYTES). Send smaller inputs.",
                "run_too_large",
            )

    def weights(self, file: WeightFile) -> Bytes:
        """A file of the cache, held once for all who use it."""
        held = self._weights.get(file.name)
        if held is None:
            held = self._weights[file.name] = self._bring(file)
        return held

    def read_weights(self, file: WeightFile) -> Array:
        """For a short while, outside the budget."""
        mapped = self.cache.map_weights(file.name)
        if mapped is None:
            raise DamagedError
        return mapped

    def close(self) -> None:
        self.release_scratch()
