"""Sessions: named groups of graphs that share options."""

from sqlalchemy import select

from app.services import options, rows
from app.services.builds import rebuild_if_stale
from app.services.catalog import Catalog, Edit
from app.services.errors import ConflictError
from app.services.options import OptionValues
from app.services.records import DEFAULT_SESSION, Page, Session, Window, check_name
from models.tables import SessionRow


class Sessions:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def page(self, window: Window) -> Page[Session]:
        sessions = self._catalog.sessions()
        return Page(window.of(sessions), len(sessions))

    async def create(self, name: str, values: OptionValues) -> Session:
        check_name("session", name)

        def create(edit: Edit) -> Session:
            if edit.db.scalar(select(SessionRow.id).where(SessionRow.name == name)):
                raise ConflictError(f"The session {name!r} exists already.", "session_exists")
            row = SessionRow(name=name, options=options.patched({}, values))
            edit.db.add(row)
            session = edit.save_session(row)
            edit.check_devices(values, session)
            return session

        return await self._catalog.edit(create)

    async def update(self, name: str, changes: OptionValues) -> Session:
        def update(edit: Edit) -> Session:
            row = rows.session_row(edit.db, name)
            row.options = options.patched(row.options, changes)
            graphs = [edit.save(graph) for graph in row.graphs]
            session = edit.save_session(row)
            edit.check_devices(changes, session, *(graph.serving for graph in graphs))
            for graph in graphs:
                rebuild_if_stale(edit, graph)
            return session

        return await self._catalog.edit(update)

    async def delete(self, name: str, *, force: bool) -> None:
        def delete(edit: Edit) -> None:
            row = rows.session_row(edit.db, name)
            if name == DEFAULT_SESSION:
                raise ConflictError("The default session cannot be deleted.", "default_session")
            kinds = ("graphs", "flows", "variables", "regions", "streams")
            held = [f"{count} {k[:-1]}(s)" for k in kinds if (count := len(getattr(row, k)))]
            if held and not force:
                raise ConflictError(
                    f"The session {name!r} has {', '.join(held)}. Delete them first, or add "
                    "?force=true.",
                    "session_not_empty",
                )
            edit.delete_session(row)

        await self._catalog.edit(delete)
