"""The command that runs a graph."""

import io
import zipfile
from pathlib import Path
from typing import Annotated, Any

import typer

from api.cli.client import DEFAULT_URL, Client, GraphArgument, ServerOption, connected, path_of
from api.cli.inputs import InputsArgument, body_of, sample_body
from api.cli.terminal import Exit, JsonOption, fail, say

commands = typer.Typer()

_SHOWN_VALUES = 64

OutputOption = Annotated[
    Path | None, typer.Option("--output", "-o", help="Write to a .npz, .npy or .json file.")
]
OnlyOption = Annotated[list[str] | None, typer.Option(help="Return only this output.")]


@commands.command(rich_help_panel="Graphs")
def run(
    graph: GraphArgument,
    inputs: InputsArgument = None,
    output: OutputOption = None,
    only: OnlyOption = None,
    sample: Annotated[bool, typer.Option("--sample", help="Use generated inputs.")] = False,
    url: ServerOption = DEFAULT_URL,
    as_json: JsonOption = False,
) -> None:
    """Run a graph once."""
    if sample and inputs:
        fail("Give inputs or --sample, not both.", Exit.USAGE)
    with connected(url) as client:
        path = path_of(graph)
        body = sample_body(client, path) if sample else body_of(inputs or [])
        run_model(client, path, body, output, only, as_json=as_json)


def run_model(
    client: Client,
    path: str,
    body: dict[str, Any],
    output: Path | None,
    only: list[str] | None,
    *,
    as_json: bool,
) -> None:
    if output and output.suffix not in (".npz", ".npy", ".json"):
        fail(f"The output's name must end in .npz, .npy or .json, unlike {output}.", Exit.USAGE)
    wants_json = output.suffix == ".json" if output else as_json
    answer = client.call(
        "POST",
        path + "/run",
        params={"outputs": only} if only else None,
        headers={"accept": "application/json" if wants_json else "application/x-npz"},
        **body,
    ).content
    if output:
        output.write_bytes(_only_array(answer) if output.suffix == ".npy" else answer)
    elif as_json:
        typer.echo(answer)
    else:
        _show(answer)


def _only_array(npz: bytes) -> bytes:
    with zipfile.ZipFile(io.BytesIO(npz)) as archive:
        if len(names := archive.namelist()) != 1:
            fail(f"A .npy file holds one output, not {len(names)}. Add --only.", Exit.USAGE)
        return archive.read(names[0])


def _show(npz: bytes) -> None:
    import numpy as np  # Only this command needs it.

    with np.load(io.BytesIO(npz)) as arrays:
        for name, array in arrays.items():
            say(f"{name}: {array.dtype.name}{list(array.shape)}")
            say(np.array2string(array, threshold=_SHOWN_VALUES, separator=", "))
