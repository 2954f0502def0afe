"""The commands that add, inspect, run and stream flows."""

import json
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from api.cli.client import DEFAULT_URL, RefusedError, ServerOption, connected, path_of
from api.cli.default_names import DefaultName, upload_version
from api.cli.inputs import InputsArgument, body_of
from api.cli.models import ForceOption, SessionOption, list_models, name_of, remove_model
from api.cli.runs import OnlyOption, OutputOption, run_model
from api.cli.terminal import JsonOption, print_json, print_table, say

commands = typer.Typer(help="Pipelines of graphs and Python functions.", no_args_is_help=True)

_Flow = Annotated[str, typer.Argument(help="A flow of the default session, or SESSION:FLOW.")]
_Transaction = Annotated[str | None, typer.Option("--id", help="The transaction's id.")]
_Timeout = Annotated[float, typer.Option(help="Seconds to wait.")]

_path_of = partial(path_of, kind="flows")


def _report(flow: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(flow)
    else:
        say(f"{name_of(flow)}: version {flow['version']} is {flow['state']}.")


def _given(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


@commands.command()
def add(
    definition: Annotated[Path, typer.Argument(exists=True, help="A JSON file.")],
    files: Annotated[
        list[Path] | None, typer.Argument(exists=True, help="Such as tokenizer.json.")
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="NAME or SESSION:NAME.", show_default="the file's")
    ] = None,
    url: ServerOption = DEFAULT_URL,
    as_json: JsonOption = False,
) -> None:
    """Upload a flow with the files that its functions take, and compile it."""
    with connected(url) as client:
        default_name = DefaultName.for_file(definition.stem, definition)
        path = _path_of(default_name.text if name is None else name)
        parts = [("definition", definition), *(("files", file) for file in files or ())]
        form = [(field, (file.name, file.read_bytes())) for field, file in parts]
        response = upload_version(client, path, default_name, is_named=name is not None, files=form)
        client.finish(response.json()["job"])
        _report(client.get(path), as_json)


@commands.command("list")
def list_flows(
    session: SessionOption = None, url: ServerOption = DEFAULT_URL, as_json: JsonOption = False
) -> None:
    """List the flows."""
    list_models(url, "flow", session, as_json=as_json)


@commands.command("compile")
def compile_flow(flow: _Flow, url: ServerOption = DEFAULT_URL, as_json: JsonOption = False) -> None:
    """Compile the stages that have changed, without loading the flow."""
    with connected(url) as client:
        client.finish(client.call("POST", _path_of(flow) + "/compile").json())
        _report(client.get(_path_of(flow)), as_json)


@commands.command()
def summary(flow: _Flow, url: ServerOption = DEFAULT_URL, as_json: JsonOption = False) -> None:
    """Show each stage with its queue and its time."""
    with connected(url) as client:
        report = client.get(_path_of(flow) + "/summary")
    if as_json:
        print_json(report)
        return
    queues = {q["stage"]: f"{q['length']} of {q['depth']}" for q in report["queues"]}
    rows = (
        (
            stage["name"],
            stage["graph"] or stage["function"],
            ", ".join(stage["running_on"] or stage["devices"]),
            ", ".join(stage["inputs"].values()),
            queues.get(stage["name"], "-"),
            stage["runs"],
            stage["failures"],
            f"{stage['busy_seconds'] * 1e3 / stage['runs']:.3f}" if stage["runs"] else "-",
        )
        for stage in report["stages"]
    )
    numbers = ["Queued", "Runs", "Failed", "ms each"]
    print_table(["Stage", "Runs what", "On", "Takes", *numbers], rows, numbers)
    if report["bottleneck"]:
        say(f"The bottleneck is {report['bottleneck']}.")


@commands.command()
def run(
    flow: _Flow,
    inputs: InputsArgument = None,
    output: OutputOption = None,
    only: OnlyOption = None,
    url: ServerOption = DEFAULT_URL,
    as_json: JsonOption = False,
) -> None:
    """Run a flow once."""
    with connected(url) as client:
        run_model(client, _path_of(flow), body_of(inputs or []), output, only, as_json=as_json)


@commands.command()
def feed(
    flow: _Flow,
    inputs: InputsArgument = None,
    transaction: _Transaction = None,
    timestamp: Annotated[float | None, typer.Option(help="In seconds.")] = None,
    end: Annotated[bool, typer.Option("--end", help="End the stream. Takes no inputs.")] = False,
    timeout: _Timeout = 30,
    url: ServerOption = DEFAULT_URL,
) -> None:
    """Queue a transaction, and print its id."""
    fields = _given(transaction_id=transaction, timestamp=timestamp, end_of_stream=end or None)
    with connected(url) as client:
        query, body = fields | {"timeout_seconds": timeout}, body_of(inputs or [])
        fed = client.call("POST", _path_of(flow) + "/feed", params=query, **body)
        say(fed.json()["transaction_id"])


@commands.command()
def fetch(
    flow: _Flow,
    transaction: _Transaction = None,
    follow: Annotated[
        bool, typer.Option("--follow", help="Go on until the transaction or the stream ends.")
    ] = False,
    timeout: _Timeout = 30,
    url: ServerOption = DEFAULT_URL,
) -> None:
    """Take the next result, and print it as a line of JSON."""
    fields = _given(transaction_id=transaction, timeout_seconds=timeout)
    failures, more = [], True
    with connected(url) as client:
        while more:
            result = client.call("POST", _path_of(flow) + "/fetch", json=fields).json()
            typer.echo(json.dumps(result))
            if "error" in result:
                failures.append(result["error"]["detail"])
            more = follow and not result["last" if transaction else "end_of_stream"]
        if failures:
            raise RefusedError(failures[0])


@commands.command()
def remove(
    flow: _Flow,
    force: ForceOption = False,
    url: ServerOption = DEFAULT_URL,
    as_json: JsonOption = False,
) -> None:
    """Delete a flow."""
    remove_model(url, "flow", flow, force=force, as_json=as_json)
