"""The deployment of each version that is in use, and how a change retires it."""

from collections.abc import Callable

from app.services import base_rules
from app.services.builds import Builds
from app.services.catalog import Catalog, Edit
from app.services.deployment import Deployment, Workers
from app.services.errors import ConflictError
from app.services.records import Version
from app.store import Store


class Deployments:
    def __init__(
        self,
        catalog: Catalog,
        builds: Builds,
        workers: Workers,
        store: Store,
        on_closed: Callable[[], None],
    ) -> None:
        self._catalog = catalog
        self._builds = builds
        self._workers = workers
        self._store = store
        self._on_closed = on_closed
        self._by_version: dict[int, Deployment] = {}
        self._serving: dict[tuple[str, str], int] = {}
        self._unloaded: set[int] = set()
        catalog.subscribe(self._follow)

    def find(self, version: Version) -> Deployment | None:
        return self._by_version.get(version.id)

    def is_loaded(self, version: Version) -> bool:
        return bool(self.loaded_on(version))

    def loaded_on(self, version: Version) -> list[str]:
        deployment = self.find(version)
        return deployment.loaded_on if deployment else []

    def is_ready(self, version: Version) -> bool:
        """Whether it has code, and was not unloaded on purpose."""
        parked = version.id in self._unloaded and not self.is_loaded(version)
        return version.serving_options is not None and not parked

    async def get(self, version: Version) -> Deployment:
        """A version's deployment, compiled if need be. Call it before awaiting anything else."""
        if deployment := self._by_version.get(version.id):
            if deployment.set_aside:
                raise ConflictError(
                    f"Runs of {version.label} keep crashing the executor, so it is set aside. "
                    "Load it to try again, or upload a new version.",
                    "graph_set_aside",
                )
            return deployment
        version = await self._builds.ready(version)
        if version.id not in self._by_version:
            assert version.serving_options is not None
            source = self._builds.source(version, version.serving_options)
            hit = self._builds.came_from_cache(version, source.options)
            deployment = Deployment(version, source, hit, self._workers, self._store)
            self._by_version[version.id] = deployment
        return self._by_version[version.id]

    async def load(self, version: Version) -> None:
        deployment = self.find(version) or await self.get(version)
        base_rules.check_usable(deployment.version)
        await deployment.load()
        self._unloaded.discard(version.id)

    async def unload(self, version: Version) -> None:
        self._unloaded.add(version.id)
        if deployment := self.find(version):
            await deployment.unload()

    def _follow(self, edit: Edit) -> None:
        """Retire what an edit made obsolete. What was loaded is followed by a loaded successor."""
        for key, graph in edit.graphs.items():
            old = self._by_version.get(self._serving.pop(key, 0))
            if graph:
                self._serving[key] = graph.serving.id
            if old and (not graph or self._is_obsolete(old) or old.version.id != graph.serving.id):
                if graph and old.loaded_on:
                    self._workers.background.start(self.load(graph.serving))
                self._retire(old)
        for deployment in list(self._by_version.values()) if edit.graphs else ():
            key = deployment.version.session, deployment.version.graph
            if key in edit.graphs and self._is_obsolete(deployment):
                self._retire(deployment)
            elif current := self._catalog.current(deployment.version):
                deployment.follow(current)

    def _is_obsolete(self, deployment: Deployment) -> bool:
        version = self._catalog.current(deployment.version)
        return (
            version is None
            or version.serving_options != deployment.source.options
            or version.wanted.device != deployment.version.wanted.device
            or version.setup != deployment.setup
        )

    def _retire(self, deployment: Deployment) -> None:
        del self._by_version[deployment.version.id]
        deployment.retire(self._on_closed)
