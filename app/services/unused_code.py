"""Evicts the compiled code and weights of deleted versions when the disk is nearly full."""

import shutil
from pathlib import Path

from app.runtime.cache import CompileCache
from app.services.catalog import Edit

_MIN_FREE_FRACTION = 0.1


class UnusedCode:
    """While there is space they stay in the cache, so that the same upload needs no compile."""

    def __init__(self, cache: CompileCache, directory: Path) -> None:
        self._cache = cache
        self._directory = directory
        self._names_by_graph: dict[tuple[str, str], set[str]] = {}
        self._unused_sizes: dict[str, int] = {}
        """The bytes of each cache file that some graph has stopped using."""

    def track(self, edit: Edit) -> None:
        for key, graph in edit.graphs.items():
            products = [version.product for version in graph.versions.values()] if graph else []
            names = {name for product in products if product for name in product.files}
            for name in self._names_by_graph.pop(key, set()) - names:
                self._unused_sizes[name] = self._cache.size(name)
            if names:
                self._names_by_graph[key] = names

    def evict_if_disk_is_low(self) -> None:
        """Low is also less than twice their size: too little to store and compile such a model."""
        if not self._unused_sizes:
            return
        usage = shutil.disk_usage(self._directory)
        if usage.free < max(_MIN_FREE_FRACTION * usage.total, 2 * sum(self._unused_sizes.values())):
            for name in set(self._unused_sizes).difference(*self._names_by_graph.values()):
                self._cache.remove(name)
            self._unused_sizes.clear()
