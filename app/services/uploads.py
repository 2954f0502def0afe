"""Adds an uploaded model as a graph, or as a new version of one."""

import asyncio
from dataclasses import dataclass, field

from app.compiler.signature import Signature
from app.compiler.source import ModelFiles
from app.errors import OptionError
from app.services import flow_rows, options, rows
from app.services.builds import queue_compile
from app.services.catalog import Catalog, Edit
from app.services.janitor import Janitor
from app.services.job_table import Job, stored_form
from app.services.options import OptionValues
from app.services.records import Version, check_name
from app.services.version_requests import VersionRequest
from app.store import IncomingFile, Store
from app.workers.compilers import Compilers
from models.tables import GraphRow, VersionRow


@dataclass(frozen=True)
class Upload:
    model: IncomingFile
    external: dict[str, IncomingFile] = field(default_factory=dict)
    """By the name under which each came."""
    options: OptionValues = field(default_factory=dict)


class Uploads:
    def __init__(
        self, catalog: Catalog, compilers: Compilers, store: Store, janitor: Janitor
    ) -> None:
        self._catalog = catalog
        self._compilers = compilers
        self._store = store
        self._janitor = janitor
        self.staging = store.staging

    def check_target(self, session: str, name: str) -> None:
        """The checks that need not wait for the body."""
        self._catalog.session(session)
        check_name("graph", name)

    async def add(
        self, session: str, name: str, upload: Upload, request: VersionRequest
    ) -> tuple[bool, Job | None]:
        """Store a version, and in the same transaction the job that compiles it.

        Returns whether the version is new, and that job.
        """
        options.patched({}, upload.options)
        paths = {given: str(file.path) for given, file in upload.external.items()}
        staged = ModelFiles(str(upload.model.path), paths, upload.model.digest)
        inspected = await self._compilers.inspect(staged)
        external = {at: upload.external[given] for at, given in inspected.external.items()}
        files = {upload.model, *external.values()}
        digests = {at: file.digest for at, file in external.items()}

        def add(edit: Edit) -> tuple[bool, Job | None]:
            graph = rows.find_graph_row(edit.db, session, name)
            before = edit.read(graph) if graph else None
            if graph and before and request.number in before.versions:
                version = before.version(request.number)
                if difference := _find_difference(version, upload, digests):
                    request.check_source(name, graph.versions)
                    raise request.build_content_conflict(name, difference)
                needs_compile = request.compile and version.rebuild_reason
                return False, queue_compile(edit, version) if needs_compile else None
            inherited = before.newest_sound.own_options if before else {}
            if graph is None:
                owner = rows.session_row(edit.db, session)
                if flow_rows.rows_of(owner, name):
                    raise flow_rows.name_taken("flow", name)
                graph = GraphRow(session=owner, name=name, last_number=0)
                edit.db.add(graph)
            request.check_source(name, graph.versions)
            number = request.choose_number(graph.last_number)
            graph.last_number = max(graph.last_number, number)
            graph.versions.append(
                VersionRow(
                    number=number,
                    source=request.source,
                    model_file=upload.model.digest,
                    external_files=digests,
                    size_bytes=sum(file.size for file in files),
                    signature=stored_form(inspected.signature),
                    options=_inherit(inherited, upload.options, inspected.signature),
                )
            )
            graph.versions.sort(key=lambda row: row.number)
            version = edit.save(graph).version(number)
            edit.check_devices(version.options.values.model_dump(), version)
            return True, queue_compile(edit, version) if request.compile else None

        try:
            with self._store.holding({file.digest for file in files}):
                await asyncio.to_thread(self._store.keep, files)
                return await self._catalog.edit(add)
        finally:
            self._janitor.wake()


def _find_difference(version: Version, upload: Upload, digests: dict[str, str]) -> str | None:
    """How `upload`, whose external files have `digests`, differs from `version`, if it does."""
    if version.model_file != upload.model.digest:
        return "another model"
    if version.external_files != digests:
        return "other external data"
    if options.patched(version.own_options, upload.options) != version.own_options:
        return "other options"
    return None


def _inherit(inherited: OptionValues, given: OptionValues, signature: Signature) -> OptionValues:
    values = options.patched(inherited, given)
    try:
        if not inherited.keys() <= given.keys():
            options.resolve(values | {"gears_only": False}, signature)
    except OptionError as error:
        raise OptionError(
            f"{error.detail} A new version inherits {sorted(inherited)} from the last one: send "
            "options with the upload to change one, or with null to unset it."
        ) from None
    return values
