"""What commands print. Results go to standard output, and all else to standard error."""

import json
from collections.abc import Collection, Iterable, Sequence
from enum import IntEnum
from typing import Annotated, Any, NoReturn

import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]

_PIPE_WIDTH = 4000


class Exit(IntEnum):
    FAILED = 1
    USAGE = 2
    UNREACHABLE = 3
    NOT_FOUND = 4
    NOT_ALLOWED = 5
    DIFFERS = 6


def printable(value: object) -> str:
    """A name in a model could hold escape codes, which a terminal would obey."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(value))


def say(text: str) -> None:
    typer.echo(printable(text))


def warn(text: str) -> None:
    typer.echo(printable(text), err=True)


def fail(message: str, code: Exit = Exit.FAILED) -> NoReturn:
    warn(message)
    raise typer.Exit(code)


def print_json(value: Any) -> None:
    typer.echo(json.dumps(value, indent=2))


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], numeric: Collection[str] = ()
) -> None:
    """Headings that are all empty are left out."""
    columns = (
        Column(name, justify="right" if name in numeric else "left", overflow="fold")
        for name in headings
    )
    shown = any(headings)
    style = box.SIMPLE_HEAD if shown else None
    table = Table(*columns, box=style, show_header=shown, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*map(printable, row))
    width = None if Console().is_terminal else _PIPE_WIDTH
    Console(width=width, markup=False, emoji=False, highlight=False).print(table)


def progress_bar() -> Progress:
    """It shows only on a terminal, and vanishes at its end."""
    console = Console(stderr=True)
    columns = (BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    return Progress(
        *columns,
        TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
