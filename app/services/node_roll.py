"""The nodes that have ever joined, so that each keeps its number."""

import time

import msgspec
from sqlalchemy import select

from app.runtime.hardware import Inventory
from app.services.database import Database, Transaction
from app.services.job_table import stored_form
from app.workers.nodes import KnownNode
from models.tables import NodeRow

_LISTED_SECONDS = 30 * 24 * 3600


class StoredRoll:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def recent(self) -> list[KnownNode]:
        def read(db: Transaction) -> list[KnownNode]:
            rows = db.scalars(
                select(NodeRow).where(NodeRow.seen_at > time.time() - _LISTED_SECONDS)
            )
            return [
                KnownNode(row.number, row.name, msgspec.convert(row.inventory, Inventory))
                for row in rows
                if row.inventory
            ]

        return await self._database.run(read)

    async def number_of(self, name: str) -> int:
        def find(db: Transaction) -> int:
            row = db.scalar(select(NodeRow).where(NodeRow.name == name))
            if row is None:
                db.add(row := NodeRow(name=name))
                db.flush()
            return row.number

        return await self._database.run(find)

    async def note(self, node: KnownNode) -> None:
        def write(db: Transaction) -> None:
            row = db.get_one(NodeRow, node.number)
            row.inventory, row.seen_at = stored_form(node.inventory), time.time()

        await self._database.run(write)
