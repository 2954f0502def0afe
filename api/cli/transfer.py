"""The commands that move a compiled graph from one server to another."""

import json
import tempfile
import zipfile
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import quote

import typer

from api.cli.client import (
    DEFAULT_URL,
    Client,
    GraphArgument,
    ServerOption,
    checked,
    connected,
    path_of,
)
from api.cli.default_names import DefaultName, upload_version
from api.cli.own_server import is_served, own_server
from api.cli.settings import declare_directory_option, load_settings
from api.cli.terminal import Exit, JsonOption, fail, print_json, say, warn
from app.errors import GraphkilnError

if TYPE_CHECKING:
    from app.archive import Archive

commands = typer.Typer()
_PANEL = "Graphs"


@commands.command(rich_help_panel=_PANEL)
def export(
    graph: GraphArgument,
    file: Annotated[Path, typer.Argument(dir_okay=False, help="Such as encoder.graphkiln.")],
    url: ServerOption = DEFAULT_URL,
    as_json: JsonOption = False,
) -> None:
    """Save a compiled graph with its model, options and variables."""
    with (
        connected(url) as client,
        tempfile.TemporaryDirectory(dir=file.parent) as folder,
        client.http.stream("GET", path_of(graph) + "/export") as answer,
    ):
        with (draft := Path(folder, "export")).open("wb") as output:
            output.writelines(checked(answer).iter_bytes())
        size = draft.replace(file).stat().st_size
    if as_json:
        print_json({"file": str(file), "bytes": size})
    else:
        say(f"{graph} is in {file} ({size:,} bytes).")


@commands.command("import", rich_help_panel=_PANEL)
def import_graph(
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="From `export`.")],
    name: Annotated[
        str | None, typer.Option(help="NAME or SESSION:NAME.", show_default="the exported name")
    ] = None,
    data_dir: Annotated[
        Path | None,
        declare_directory_option("That of the server.", "the server's default"),
    ] = None,
    url: ServerOption = DEFAULT_URL,
    as_json: JsonOption = False,
) -> None:
    """Add an exported graph to a data folder, whose server will run the file's native code.

    If a server is using the folder, the graph goes through it, at --url.
    """
    from app.archive import Archive  # These take long, and only this command needs them.
    from app.runtime.cache import CompileCache

    settings = load_settings(data_dir=data_dir)
    try:
        with ExitStack() as stack:
            archive = Archive(stack.enter_context(zipfile.ZipFile(file)))
            client = stack.enter_context(_server_of(settings.data_dir, bool(data_dir), url))
            default_name, is_named = (
                DefaultName.for_file(archive.manifest.graph, file),
                name is not None,
            )
            target = path_of(name := default_name.text if name is None else name)
            _add_variables(client, archive, target.rpartition("/graphs/")[0])
            archive.fill(CompileCache(settings.cache_dir, settings.cache_bytes))
            version = _upload(client, archive, target, default_name, is_named=is_named)
            reused = client.get(target + "/summary", version=version)["cache_hit"]
    except zipfile.BadZipFile as error:
        fail(f"{file} is not a whole export of a graph: {error}.")
    except GraphkilnError as error:
        fail(error.detail)
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}.")
    if as_json:
        print_json({"graph": name, "version": version, "cache_hit": reused})
    elif reused:
        say(f"{name}: version {version} uses the exported code.")
    else:
        say(
            f"{name}: version {version} was compiled anew. The release, the CPU or a folded "
            f"variable differs, or the server's data folder is not {settings.data_dir}."
        )


def _server_of(folder: Path, is_named: bool, url: str) -> AbstractContextManager[Client]:
    """Only a folder that the operator names is created, and only if no server is named."""
    is_alone = url == DEFAULT_URL and not is_served(folder)
    if not (folder / "graphkiln.db").is_file() and not (is_alone and is_named):
        fail(f"{folder} is not a server's data folder. Give --data-dir.", Exit.USAGE)
    if not is_alone:
        return connected(url)
    warn(f"No server is using {folder}, so one runs there until the import ends.")
    return own_server(folder)


def _add_variables(client: Client, archive: "Archive", session: str) -> None:
    existing = {each["name"] for each in client.items(session + "/variables")}
    for name in archive.manifest.variables:
        if name in existing:
            warn(f"The session has a variable {name!r} already, which keeps its value.")
        else:
            path = f"{session}/variables/{quote(name, safe='')}"
            client.call("PUT", path, content=archive.variable_as_npy(name))


def _upload(
    client: Client, archive: "Archive", target: str, default_name: DefaultName, *, is_named: bool
) -> int:
    manifest = archive.manifest
    parts = [("model", "model.onnx", manifest.model)]
    parts += [("external_data", *pair) for pair in manifest.external.items()]
    with ExitStack() as stack:
        files = [
            (f, (label, stack.enter_context(archive.open(digest)))) for f, label, digest in parts
        ]
        form = {"options": json.dumps(manifest.options)}
        graph = upload_version(
            client, target, default_name, is_named=is_named, files=files, data=form
        ).json()
    return int(client.finish(graph["job"])["version"])
