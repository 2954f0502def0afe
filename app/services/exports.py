"""Writes a compiled graph to an archive that another server's operator can import."""

import asyncio
from contextlib import ExitStack
from typing import IO

from app.archive import ArchivedVariable, Manifest, write_archive
from app.integrity import verify_file
from app.runtime.cache import CompileCache
from app.services.builds import Builds, raise_unless_compiled
from app.services.catalog import Catalog
from app.services.errors import ConflictError
from app.services.jobs import Jobs
from app.services.records import Version
from app.store import Store


class Exports:
    def __init__(
        self, catalog: Catalog, jobs: Jobs, builds: Builds, store: Store, cache: CompileCache
    ) -> None:
        self._catalog = catalog
        self._jobs = jobs
        self._builds = builds
        self._store = store
        self._cache = cache

    async def export(self, version: Version) -> IO[bytes]:
        """An open file that has no name. A compile comes first, in case code was evicted."""
        raise_unless_compiled(await self._jobs.wait((await self._builds.start(version)).id))
        version = await self._builds.ready(version)
        assert version.product is not None
        await self._builds.bring_home(version)
        variables = self._catalog.holdings(version.session).variables.values()
        manifest = Manifest(
            format=1,
            graph=version.graph,
            options=version.options.values.model_dump(),
            model=version.model_file,
            external=version.external_files,
            variables={
                each.name: ArchivedVariable(each.dtype, each.shape, each.file)
                for each in variables
                if each.name in version.variables
            },
            cache=version.product.files,
        )
        with self._store.holding(manifest.files):
            return await asyncio.to_thread(self._write, manifest)

    def _write(self, manifest: Manifest) -> IO[bytes]:
        files = {digest: self._store.path(digest) for digest in manifest.files}
        for path in files.values():
            verify_file(path, f"a part of the graph {manifest.graph!r}")
        with ExitStack() as on_failure:
            output = on_failure.enter_context(self._store.temporary_file())
            try:
                write_archive(output, manifest, files, self._cache)
            except FileNotFoundError:
                raise ConflictError(
                    "The graph's code was evicted during the export. Try again, or raise "
                    "GRAPHKILN_CACHE_BYTES."
                ) from None
            on_failure.pop_all()
        output.seek(0)
        return output
