"""Opens a data folder, starts the workers, and wires the services together."""

import asyncio
import importlib.util
import shutil
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field

from sqlalchemy.exc import DatabaseError

from app.errors import OptionError
from app.runtime.cache import CompileCache
from app.services import options
from app.services.bases import Bases
from app.services.builds import Builds
from app.services.catalog import Catalog
from app.services.data_directory import DATABASE_NAME, lock_data_directory
from app.services.database import Database, UnusableDatabaseError
from app.services.deployment import Workers
from app.services.deployments import Deployments
from app.services.devices import Devices
from app.services.errors import StartError
from app.services.exports import Exports
from app.services.flow_builds import FlowTools
from app.services.flows import Flows
from app.services.graphs import Graphs
from app.services.janitor import Janitor
from app.services.jobs import Jobs
from app.services.node_roll import StoredRoll
from app.services.profiles import Profiles
from app.services.queries import Queries
from app.services.queued_runs import QueuedRuns
from app.services.records import DEFAULT_SESSION
from app.services.recovery import reconcile_files
from app.services.regions import Regions
from app.services.runs import Runs
from app.services.sequences import Sequences
from app.services.sessions import Sessions
from app.services.signatures import complete_signatures
from app.services.streams import Streams
from app.services.tasks import Background, logger
from app.services.turns import Turns
from app.services.uploads import Uploads
from app.services.variables import Variables
from app.services.verifications import Verifications
from app.services.wired_runs import Wires
from app.settings import Settings
from app.store import Store
from app.workers.cluster import Cluster
from app.workers.errors import explained, is_disk_full
from app.workers.nodes import Node, worker_config


@dataclass(frozen=True)
class Services:
    catalog: Catalog
    sessions: Sessions
    uploads: Uploads
    graphs: Graphs
    deployments: Deployments
    devices: Devices
    queries: Queries
    runs: Runs
    queued_runs: QueuedRuns
    jobs: Jobs
    variables: Variables
    sequences: Sequences
    streams: Streams
    regions: Regions
    bases: Bases
    exports: Exports
    flows: Flows
    profiles: Profiles
    verifications: Verifications
    started: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once the graphs marked to load at start have been loaded."""


@asynccontextmanager
async def open_services(settings: Settings) -> AsyncIterator[Services]:
    _check_defaults(settings, None)
    async with AsyncExitStack() as stack:
        stack.enter_context(lock_data_directory(settings.data_dir))
        with _explain_storage_errors(settings):
            database = _open_database(settings)
            stack.callback(database.close)
            store = Store(settings.data_dir)
            database.on_files_referenced = store.confirm
            await database.run(lambda db: reconcile_files(db, store, settings.data_dir))
        workers = Workers(await _open_cluster(settings, database, stack), Background())
        _check_defaults(settings, workers.cluster)
        stack.push_async_callback(workers.background.stop)

        janitor = Janitor(database, store, settings)
        services = _wire(settings, database, store, workers, janitor)
        stack.push_async_callback(services.flows.deployments.close)
        with _explain_storage_errors(settings):
            await _resume(services, store)
        workers.background.start(janitor.work())
        workers.background.start(_load_at_start(services))
        yield services


def _open_database(settings: Settings) -> Database:
    path = settings.data_dir / DATABASE_NAME
    try:
        return Database(path)
    except Exception as error:
        if not is_disk_full(error):
            raise
    # The reserve was not enough, or the directory is from a release that kept none.
    logger.warning("The disk is full. Deleting the compile cache in order to start.")
    shutil.rmtree(settings.cache_dir, ignore_errors=True)
    return Database(path)


@contextmanager
def _explain_storage_errors(settings: Settings) -> Iterator[None]:
    """Raise StartError for a full disk, and for rows that cannot be read or decoded."""
    try:
        yield
    except (OSError, DatabaseError, ValueError) as error:
        if isinstance(error, OSError) or is_disk_full(error):
            cause = "the disk is full" if is_disk_full(error) else error
            raise StartError(f"Cannot start with data in {settings.data_dir}: {cause}.") from error
        problem = error.orig if isinstance(error, DatabaseError) else f"a row is damaged ({error})"
        raise UnusableDatabaseError(settings.data_dir / DATABASE_NAME, problem) from error


async def _open_cluster(settings: Settings, database: Database, stack: AsyncExitStack) -> Cluster:
    cluster, config = Cluster(), worker_config(settings)
    name = settings.node_name or socket.gethostname()
    if settings.ray_address is None:
        stack.push_async_callback(cluster.close)
        home = cluster.nodes[0] = Node(0, name, config)
        home.inventory = await home.compilers.find_hardware()
        cluster.join(home)
        return cluster
    if importlib.util.find_spec("ray") is None:
        raise StartError("--ray-address needs Ray. Install graphkiln[ray].")
    from app.workers.remote.membership import Membership  # Nothing else may import Ray.

    membership = Membership(cluster, StoredRoll(database), config, settings.data_dir / "files")
    stack.push_async_callback(membership.close)
    await membership.start(settings.ray_address, name)
    return cluster


def _check_defaults(settings: Settings, cluster: Cluster | None) -> None:
    try:
        options.check_server_defaults(settings.default_options)
        if cluster:
            defaults = options.check(settings.default_options)
            cluster.tiers(defaults.device, defaults.precision)
    except OptionError as error:
        raise StartError(f"GRAPHKILN_DEFAULT_OPTIONS: {error.detail}") from None


def _wire(
    settings: Settings, database: Database, store: Store, workers: Workers, janitor: Janitor
) -> Services:
    cluster, compilers = workers.cluster, workers.cluster.home.compilers
    catalog = Catalog(database, settings.default_options, cluster)
    catalog.subscribe(janitor.follow_edit)
    jobs = Jobs(database, catalog, workers.background)
    builds = Builds(catalog, jobs, cluster, store)
    deployments = Deployments(catalog, builds, workers, store, janitor.wake)
    turns = Turns()
    wires = Wires(
        catalog,
        store,
        turns,
        deployments,
        Variables(catalog, store, turns),
        Sequences(catalog, settings.max_sequences, settings.keep_sequences_seconds),
        Streams(catalog, turns),
        Regions(catalog, deployments, cluster),
    )
    runs = Runs(wires, settings.max_queued_runs, settings.max_queued_bytes)
    cache = CompileCache(settings.cache_dir, settings.cache_bytes)
    queries = Queries(deployments)
    folder = str(settings.functions_dir.resolve()) if settings.functions_dir else None
    tools = FlowTools(wires, jobs, builds, workers, folder, janitor.wake)
    return Services(
        catalog=catalog,
        sessions=Sessions(catalog),
        uploads=Uploads(catalog, compilers, store, janitor),
        graphs=Graphs(catalog, jobs, builds, deployments),
        deployments=deployments,
        devices=Devices(cluster),
        queries=queries,
        runs=runs,
        queued_runs=QueuedRuns(wires, jobs, builds, runs),
        jobs=jobs,
        variables=wires.variables,
        sequences=wires.sequences,
        streams=wires.streams,
        regions=wires.regions,
        bases=Bases(catalog, deployments, wires.regions, cluster),
        flows=Flows(tools, settings.max_flow_transactions, settings.max_queued_bytes),
        exports=Exports(catalog, jobs, builds, store, cache),
        profiles=Profiles(queries),
        verifications=Verifications(catalog, jobs, builds, store),
    )


async def _resume(services: Services, store: Store) -> None:
    await services.catalog.load()
    if not services.catalog.sessions():
        await services.sessions.create(DEFAULT_SESSION, {})
    await complete_signatures(services.catalog, services.catalog.cluster.home.compilers, store)
    await services.jobs.resume()
    try:
        await services.graphs.rebuild_stale()
    except DatabaseError as error:
        if not is_disk_full(error):
            raise
        logger.warning("The disk is full. Stale graphs compile at their first request.")


async def _load_at_start(services: Services) -> None:
    for graph in services.catalog.graphs():
        try:
            if graph.serving.options.values.load_at_start:
                await services.deployments.load(graph.serving)
        except Exception as error:
            logger.warning("Cannot load %s: %s", graph.serving.label, explained(error).detail)
    services.started.set()
