"""The commands that work on a data folder, not through a server."""

import gc
from pathlib import Path
from typing import Annotated

import typer

from api.cli.settings import declare_directory_option, load_settings
from api.cli.terminal import fail
from app.errors import GraphkilnError
from app.services.backups import back_up

commands = typer.Typer()


@commands.command(rich_help_panel="Operating a server")
def serve(
    host: Annotated[
        str | None,
        typer.Option(help="Any but loopback needs GRAPHKILN_TOKEN.", show_default="127.0.0.1"),
    ] = None,
    port: Annotated[
        int | None, typer.Option(help="0 picks a free one.", show_default="8000")
    ] = None,
    data_dir: Annotated[
        Path | None,
        declare_directory_option("Where everything is kept.", "~/.local/share/graphkiln"),
    ] = None,
    functions_dir: Annotated[
        Path | None,
        declare_directory_option("The Python modules whose functions flows may use."),
    ] = None,
    ray_address: Annotated[
        str | None, typer.Option(help="Run the workers on this Ray cluster: HOST:PORT, or auto.")
    ] = None,
) -> None:
    """Start the server. Every setting is also a GRAPHKILN_* environment variable."""
    gc.disable()  # Until it listens: what it allocates before stays, so collecting is wasted.
    from api import server  # Takes a second, which --help should not.

    settings = load_settings(
        host=host,
        port=port,
        data_dir=data_dir,
        functions_dir=functions_dir,
        ray_address=ray_address,
    )
    try:
        server.serve(settings)
    except GraphkilnError as error:
        fail(error.detail)


@commands.command(rich_help_panel="Operating a server")
def backup(
    destination: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    data_dir: Annotated[
        Path | None,
        declare_directory_option("The folder to copy.", "the server's default"),
    ] = None,
) -> None:
    """Copy a data folder, also while a server is using it. Serve the copy to restore it."""
    try:
        made = back_up(data_dir or load_settings().data_dir, destination.absolute())
    except GraphkilnError as error:
        fail(error.detail)
    typer.echo(f"Copied the database and {made.files:,} files ({made.bytes:,} bytes).")
