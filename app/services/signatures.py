"""Completes the stored signatures of versions that were uploaded without `optional_inputs`."""

import asyncio

from sqlalchemy import select

from app.compiler.signature import Signature
from app.compiler.source import ModelFiles
from app.errors import GraphkilnError
from app.integrity import verify_file
from app.services.catalog import Catalog, Edit
from app.services.job_table import stored_form
from app.services.tasks import logger
from app.store import Store
from app.workers.compilers import Compilers
from models.tables import VersionRow


async def complete_signatures(catalog: Catalog, compilers: Compilers, store: Store) -> None:
    """Inspect each such model file once. One that cannot be read is retried at the next start."""
    signatures: dict[str, Signature] = {}
    for model_file, external_files in (await catalog.edit(_list_model_files)).items():
        paths = {location: str(store.path(file)) for location, file in external_files.items()}
        try:
            await asyncio.to_thread(verify_file, store.path(model_file), "the model")
            inspected = await compilers.inspect(
                ModelFiles(str(store.path(model_file)), paths, model_file)
            )
            signatures[model_file] = inspected.signature
        except GraphkilnError as error:
            logger.warning("Cannot read the inputs of the model %s: %s", model_file, error.detail)

    def save_signatures(edit: Edit) -> None:
        rows = [row for row in _find_incomplete_rows(edit) if row.model_file in signatures]
        for row in rows:
            row.signature = stored_form(signatures[row.model_file])
        for graph in {row.graph for row in rows}:
            edit.save(graph)

    if signatures:
        await catalog.edit(save_signatures)


def _list_model_files(edit: Edit) -> dict[str, dict[str, str]]:
    return {row.model_file: row.external_files for row in _find_incomplete_rows(edit)}


def _find_incomplete_rows(edit: Edit) -> list[VersionRow]:
    rows = edit.db.scalars(select(VersionRow))
    return [row for row in rows if "optional_inputs" not in row.signature]
