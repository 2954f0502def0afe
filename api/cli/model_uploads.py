"""Uploads the versions of one model, and makes the right one serve."""

import json
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from api.cli.client import Client, RefusedError, path_of
from api.cli.default_names import upload_version
from api.cli.model_files import ModelEntry, VersionFiles, external_files, find_version_files
from api.cli.models import name_of
from api.cli.terminal import progress_bar, say, warn
from app import system


@dataclass(frozen=True)
class ModelUploader:
    client: Client
    options: dict[str, Any]
    is_named: bool
    """Whether --name gave the graph's name."""
    wait: bool
    quiet: bool

    def add_model(self, model: ModelEntry, name: str) -> Any:
        """Returns the graph. Raises RefusedError, after trying every version, if one failed."""
        graph_path = path_of(name)
        try:
            versions = find_version_files(model)
        except OSError as error:
            raise RefusedError(f"{error.filename}: {error.strerror}.") from None
        errors, added = list(map(RefusedError, versions.errors)), []
        for number, file in versions.files.items():
            try:
                added.append(self._add_version(model, graph_path, number, file))
            except RefusedError as error:
                prefix = "" if number is None else f"Version {number}: "
                errors.append(RefusedError(f"{prefix}{error}", error.code))
        if added and model.is_triton:
            self._serve_version(graph_path, max(added), versions)
        if errors:
            raise RefusedError("\n".join(map(str, errors)), errors[0].code)
        return self.client.get(graph_path)

    def _add_version(
        self, model: ModelEntry, graph_path: str, number: int | None, file: Path
    ) -> int:
        """Returns the version's number."""
        parts, files = [("model", "model.onnx", file)], []
        path = graph_path if number is None else f"{graph_path}/versions/{number}"
        system.allow_many_open_files()
        with ExitStack() as stack:
            bar = stack.enter_context(progress_bar())
            try:
                parts += [("external_data", *pair) for pair in external_files(file).items()]
                total = sum(part.stat().st_size for _, _, part in parts)
                task = bar.add_task(f"upload {model.name.text}", total=total)
                for field, label, part in parts:
                    reader = stack.enter_context(bar.open(part, "rb", total=total, task_id=task))
                    files.append((field, (label, reader)))
            except OSError as error:
                raise RefusedError(f"{error.filename}: {error.strerror}.") from None
            form = {"options": json.dumps(self.options)}
            response = upload_version(
                self.client, path, model.name, is_named=self.is_named, files=files, data=form
            )
        graph = response.json()
        outcome = "added" if response.status_code == 201 else "unchanged"
        if graph["job"] and self.wait:
            self.client.finish(graph["job"])
            outcome = "compiled"
        version: int = graph["job"]["version"] if number is None else number
        if not self.quiet:
            say(f"{name_of(graph)}: version {version} is {outcome}.")
        return version

    def _serve_version(self, graph_path: str, number: int, versions: VersionFiles) -> None:
        """Pin version `number` if a higher one, which the version_policy excludes, would serve.

        An existing pin is moved only if a `specific` policy excludes its version.
        """
        graph = self.client.get(graph_path)
        pinned = graph["pinned_version"]
        if pinned is None:
            needs_pin = graph["latest_version"] > max(n or 0 for n in versions.files)
        else:
            needs_pin = versions.is_specific and pinned not in versions.files
        if needs_pin:
            self.client.call("PUT", graph_path + "/pin", json={"version": number})
            warn(f"{name_of(graph)}: version {number} is now pinned, to follow its version_policy.")
        elif pinned not in (None, number):
            warn(f"{name_of(graph)}: version {pinned} is pinned, so it serves instead of {number}.")
