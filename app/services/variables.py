"""Variables: a session's named tensors. Each value is a file that never changes."""

import asyncio
import time
from collections.abc import Hashable, Iterable, Set
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import datetime

from app.compiler.dtypes import NATIVE
from app.errors import InputError
from app.services import rows
from app.services.builds import rebuild_if_stale
from app.services.catalog import Catalog, Edit
from app.services.errors import ConflictError, TooLargeError
from app.services.holdings import Holdings, Variable
from app.services.records import Graph, Page, Window, check_name
from app.services.turns import Turns
from app.store import Store
from app.workers.tensors import Tensor, tensor_of, value_of
from models.tables import SessionRow, VariableRow

_MOST_VARIABLES = 10_000


@dataclass(frozen=True)
class VariableInfo:
    name: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int
    revision: int
    updated_at: datetime
    used_by: list[str]
    """Graphs."""


def turn_keys(session: str, names: Iterable[str]) -> list[Hashable]:
    return [("variable", session, name) for name in names]


def _uses(graph: Graph) -> set[str]:
    return set().union(*(version.variables for version in graph.versions.values()))


class Variables:
    def __init__(self, catalog: Catalog, store: Store, turns: Turns) -> None:
        self._catalog = catalog
        self._store = store
        self._turns = turns

    def page(self, session: str, window: Window) -> Page[VariableInfo]:
        found = list(self._catalog.holdings(session).variables.values())
        return Page(self._describe(session, window.of(found)), len(found))

    def get(self, session: str, name: str) -> VariableInfo:
        return self._describe(session, [self._catalog.holdings(session).variable(name)])[0]

    def _describe(self, session: str, variables: list[Variable]) -> list[VariableInfo]:
        uses = {graph.name: _uses(graph) for graph in self._catalog.graphs(session)}
        return [
            VariableInfo(
                *(v.name, v.dtype, v.shape, v.bytes, v.revision, v.updated_at),
                [graph for graph, names in uses.items() if v.name in names],
            )
            for v in variables
        ]

    async def read(self, session: str, name: str) -> Tensor:
        variable = self._catalog.holdings(session).variable(name)
        with self._store.holding([variable.file]):
            content = await asyncio.to_thread(
                self._store.read, variable.file, f"the variable {name!r}"
            )
        return Tensor(name, variable.dtype, variable.shape, memoryview(content))

    async def set(self, session: str, values: list[Tensor]) -> list[VariableInfo]:
        """Create or replace all of these at once, between runs that write any of them."""
        _check_count(len(values))
        self._catalog.session(session)
        for value in values:
            check_name("variable", value.name)
            if value.dtype not in NATIVE:
                raise InputError(
                    f"The type of a variable is one of {list(NATIVE)}, not {value.dtype}.",
                    "invalid_datatype",
                )
        values = [tensor_of(value.name, value_of(value)) for value in values]
        with self._turns.take(turn_keys(session, (value.name for value in values))) as turn:
            await turn.wait()
            return self._describe(session, await self.commit(session, values))

    async def commit(self, session: str, values: list[Tensor]) -> list[Variable]:
        """The caller has the variables' turn, and keeps it: once begun, this is not cancelled."""
        work = asyncio.ensure_future(self._commit(session, values))
        while not work.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([work])
        return work.result()

    async def _commit(self, session: str, values: list[Tensor]) -> list[Variable]:
        def write(edit: Edit) -> list[Variable]:
            owner = rows.session_row(edit.db, session)
            known = {row.name: row for row in owner.variables}
            _check_count(len(known.keys() | {value.name for value in values}))
            alike = {value.name for value in values if _is_alike(known.get(value.name), value)}
            for value, file in zip(values, files, strict=True):
                if value.name not in known:
                    known[value.name] = VariableRow(name=value.name, revision=0)
                    owner.variables.append(known[value.name])
                row = known[value.name]
                row.dtype, row.shape, row.file = value.dtype, list(value.shape), file
                row.revision, row.updated_at = row.revision + 1, time.time()
            written = _publish(edit, owner, {value.name for value in values}, alike).variables
            return [written[value.name] for value in values]

        with ExitStack() as held:
            contents = [value.data for value in values if isinstance(value.data, memoryview)]
            files = await asyncio.to_thread(self._store.add, contents, held)
            return await self._catalog.edit(write)

    async def delete(self, session: str, name: str, *, force: bool) -> None:
        def delete(edit: Edit) -> None:
            owner = rows.session_row(edit.db, session)
            rows.read_holdings(owner).variable(name)
            users = [graph.name for graph in owner.graphs if name in _uses(edit.read(graph))]
            if users and not force:
                raise ConflictError(
                    f"The graphs {users} are bound to the variable {name!r}. Change their "
                    "options, or add ?force=true.",
                    "variable_in_use",
                )
            owner.variables = [row for row in owner.variables if row.name != name]
            _publish(edit, owner, {name})

        with self._turns.take(turn_keys(session, [name])) as turn:
            await turn.wait()
            await self._catalog.edit(delete)


def _is_alike(row: VariableRow | None, value: Tensor) -> bool:
    return row is not None and (row.dtype, tuple(row.shape)) == (value.dtype, tuple(value.shape))


def _publish(
    edit: Edit, owner: SessionRow, changed: Set[str], alike: Set[str] = frozenset()
) -> Holdings:
    """Those `alike` keep their type and shape, so they concern only a graph that folds them."""
    edit.db.flush()
    holdings = edit.holdings[owner.name] = rows.read_holdings(owner)
    for row in owner.graphs:
        layers = (owner.options, *(version.options for version in row.versions))
        read = {name for each in layers for name in each.get("read_variables", {}).values()}
        folded = {name for each in layers for name in each.get("fold_variables", ())}
        if not read.isdisjoint(changed - (alike - folded)):
            rebuild_if_stale(edit, edit.save(row))
    return holdings


def _check_count(count: int) -> None:
    if count > _MOST_VARIABLES:
        raise TooLargeError(f"A session may have up to {_MOST_VARIABLES:,} variables.")
