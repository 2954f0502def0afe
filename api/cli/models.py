"""What the commands for graphs and for flows have in common: naming, listing and removing them."""

from typing import Annotated, Any, Literal
from urllib.parse import quote

import typer

from api.cli.client import connected, path_of
from api.cli.terminal import print_json, print_table, say, warn

Kind = Literal["graph", "flow"]

ForceOption = Annotated[bool, typer.Option("--force", help="Even if a flow uses it.")]
SessionOption = Annotated[str | None, typer.Option(show_default="all")]

_ADDING = {"graph": "graphkiln add model.onnx", "flow": "graphkiln flow add pipeline.json"}


def name_of(model: dict[str, Any]) -> str:
    session = model["session"]
    return f"{'' if session == 'default' else f'{session}:'}{model['name']}"


def signature_text(specs: list[dict[str, Any]]) -> str:
    def one(spec: dict[str, Any]) -> str:
        sizes = ", ".join("?" if size is None else str(size) for size in spec["shape"] or ())
        return f"{spec['name']} {spec['dtype']}{'' if spec['shape'] is None else f'[{sizes}]'}"

    return "\n".join(map(one, specs))


def list_models(url: str, kind: Kind, session: str | None, *, as_json: bool) -> None:
    with connected(url) as client:
        sessions = (
            [quote(session, safe="")]
            if session
            else [each["name"] for each in client.items("/sessions")]
        )
        found = [model for each in sessions for model in client.items(f"/sessions/{each}/{kind}s")]
    if as_json:
        print_json(found)
    elif not found:
        warn(f"There are no {kind}s. Upload one with `{_ADDING[kind]}`.")
    else:
        rows = (
            (
                name_of(model),
                model["version"],
                model["state"],
                *map(signature_text, (model["inputs"], model["outputs"])),
            )
            for model in found
        )
        print_table([kind.title(), "Version", "State", "Inputs", "Outputs"], rows, ["Version"])


def remove_model(url: str, kind: Kind, name: str, *, force: bool, as_json: bool) -> None:
    with connected(url) as client:
        client.call("DELETE", path_of(name, f"{kind}s"), params={"force": force})
    if as_json:
        print_json({"removed": name})
    else:
        say(f"{name} is removed.")
