"""Turns the inputs named on a command line into a request's body."""

import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from api.cli.client import Client
from api.cli.terminal import Exit, fail

InputsArgument = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[INPUT]...",
        help="One .npz, .npy, JSON or image file (- is standard input), or NAME=FILE or NAME=JSON "
        "for each input.",
    ),
]

_JSON_STARTS = (b"{", b"[")


def body_of(given: list[str]) -> dict[str, Any]:
    """As keywords for a call."""
    if len(given) == 1 and _is_whole(given[0]):
        return {"content": _as_run(_content(given[0]))}
    files = []
    for each in given:
        name, equals, value = each.partition("=")
        if not equals:
            fail(f"With several inputs each is NAME=FILE or NAME=JSON, not {each!r}.", Exit.USAGE)
        files.append((name, ("input", _content(value))))
    return {"files": files} if files else {"content": b"{}"}


def sample_body(client: Client, graph_path: str) -> dict[str, Any]:
    return {"content": client.call("GET", graph_path + "/sample-inputs").content}


def _is_file(text: str) -> bool:
    with suppress(OSError):  # JSON may be too long for a name.
        return Path(text).exists()
    return False


def _is_whole(text: str) -> bool:
    return "=" not in text or text.startswith("{") or _is_file(text)


def _content(text: str) -> bytes:
    if text == "-":
        return sys.stdin.buffer.read()
    if _is_file(text):
        return Path(text).read_bytes()
    try:
        json.loads(text)
    except ValueError:
        fail(f"{text!r:.200} is neither a file nor JSON.", Exit.USAGE)
    return text.encode()


def _as_run(content: bytes) -> bytes:
    """JSON may be a whole request, or just its inputs by name."""
    text = content.removeprefix(b"\xef\xbb\xbf").lstrip()
    if not text.startswith(_JSON_STARTS):
        return content
    try:
        document = json.loads(text)
    except ValueError as error:
        fail(f"The input is not JSON: {error}.", Exit.USAGE)
    if isinstance(document, list):
        fail("Say which input these values are for, as NAME=FILE or NAME=JSON.", Exit.USAGE)
    return text if isinstance(document.get("inputs"), dict) else b'{"inputs": %b}' % text
