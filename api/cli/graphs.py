"""The commands that add, list, compile and remove graphs."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from api.cli.client import (
    DEFAULT_URL,
    GraphArgument,
    RefusedError,
    ServerOption,
    connected,
    path_of,
)
from api.cli.model_files import find_models
from api.cli.model_uploads import ModelUploader
from api.cli.models import ForceOption, SessionOption, list_models, remove_model
from api.cli.terminal import Exit, JsonOption, fail, print_json, say, warn
from app.json_keys import DuplicateKeyError, build_unique_object

commands = typer.Typer()
_PANEL = "Graphs"

_Options = Annotated[
    list[str] | None,
    typer.Option("--option", "-O", metavar="NAME=VALUE", help="Such as -O 'gears=[1,8]'."),
]
_Wait = Annotated[bool, typer.Option(help="Wait for the compile.")]


def _parsed(options: list[str] | None) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for option in options or ():
        name, equals, text = option.partition("=")
        if not equals:
            fail(f"An option is NAME=VALUE, not {option!r}.", Exit.USAGE)
        if name in values:
            fail(f"The option {name} is given twice.", Exit.USAGE)
        try:
            values[name] = json.loads(text, object_pairs_hook=build_unique_object)
        except DuplicateKeyError as error:
            fail(f"The option {name} is ambiguous: {error}.", Exit.USAGE)
        except ValueError:
            values[name] = text
    return values


@commands.command(rich_help_panel=_PANEL)
def add(
    path: Annotated[
        Path, typer.Argument(exists=True, help="An ONNX file, or a Triton model repository.")
    ],
    name: Annotated[
        str | None,
        typer.Option(help="NAME or SESSION:NAME.", show_default="the file's or its folder's"),
    ] = None,
    session: Annotated[
        str | None, typer.Option(help="It must exist.", show_default="default")
    ] = None,
    option: _Options = None,
    wait: _Wait = True,
    url: ServerOption = DEFAULT_URL,
    as_json: JsonOption = False,
) -> None:
    """Upload a model with its external data, or every ONNX model of a repository."""
    options, added, failures = _parsed(option), [], {}
    if session is not None and name and ":" in name:
        fail("Give the session in --name or in --session, not in both.", Exit.USAGE)
    with connected(url) as client:
        models = find_models(path)
        if not models:
            fail(f"{path} has no ONNX model, or several files. Give the path of one.", Exit.USAGE)
        if name is not None and len(models) > 1:
            fail(f"--name is for one model, but {path} has {len(models)}.", Exit.USAGE)
        uploader = ModelUploader(
            client, options, is_named=name is not None, wait=wait, quiet=as_json
        )
        for model in models:
            target = model.name.text if name is None else name
            try:
                added.append(
                    uploader.add_model(model, target if session is None else f"{session}:{target}")
                )
            except RefusedError as error:
                warn(f"{model.path}: {error}")
                failures[str(model.path)] = error.code
    if as_json:
        print_json(added)
    if failures:
        if len(models) > 1:
            warn(f"{len(failures)} of {len(models)} models failed: {', '.join(failures)}.")
        raise typer.Exit(next(iter(failures.values())))


@commands.command("list", rich_help_panel=_PANEL)
def list_graphs(
    session: SessionOption = None, url: ServerOption = DEFAULT_URL, as_json: JsonOption = False
) -> None:
    """List the graphs."""
    list_models(url, "graph", session, as_json=as_json)


@commands.command("compile", rich_help_panel=_PANEL)
def compile_graph(
    graph: GraphArgument,
    option: _Options = None,
    wait: _Wait = True,
    url: ServerOption = DEFAULT_URL,
    as_json: JsonOption = False,
) -> None:
    """Compile a graph, after changing any options that are given."""
    with connected(url) as client:
        if options := _parsed(option):
            client.call("PATCH", path_of(graph), json={"options": options})
        job = client.call("POST", path_of(graph) + "/compile").json()
        if wait:
            job = client.finish(job)
    if as_json:
        print_json(job)
    else:
        say(f"{graph}: version {job['version']} is {'compiled' if wait else 'queued'}.")


@commands.command(rich_help_panel=_PANEL)
def remove(
    graph: GraphArgument,
    force: ForceOption = False,
    url: ServerOption = DEFAULT_URL,
    as_json: JsonOption = False,
) -> None:
    """Delete a graph and all its versions."""
    remove_model(url, "graph", graph, force=force, as_json=as_json)
