"""Reads the server's settings for a command, and reports those that are wrong."""

import os
from pathlib import Path
from typing import Any

import typer
from pydantic import ValidationError

from api.cli.terminal import fail
from app.settings import Settings, find_misspelled_variables


def load_settings(**flags: Any) -> Settings:
    """Each of `flags` that is not None overrides its environment variable."""
    if misspelled := find_misspelled_variables(os.environ):
        fail(
            "\n".join(
                f"{name} is not a setting. Did you mean {meant}?"
                for name, meant in misspelled.items()
            )
        )
    try:
        return Settings(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        fail("\n".join(f"GRAPHKILN_{str(e['loc'][0]).upper()}: {e['msg']}" for e in error.errors()))


def declare_directory_option(help_text: str, default_text: str | bool = False) -> Any:
    return typer.Option(
        parser=_parse_directory, metavar="<path>", help=help_text, show_default=default_text
    )


def _parse_directory(text: str) -> Path:
    """An unset shell variable gives an empty string, which Path reads as the working directory."""
    if not text:
        raise typer.BadParameter("the path is empty")
    return Path(text)
