"""The commands that tell what the compiler made of a graph, how fast it is, and if it is right."""

from pathlib import Path
from typing import Annotated, Any

import typer

from api.cli.client import DEFAULT_URL, GraphArgument, ServerOption, connected, path_of
from api.cli.inputs import body_of
from api.cli.models import signature_text
from api.cli.terminal import Exit, JsonOption, print_json, print_table, progress_bar, say, warn
from api.dashboard.filters import counted, duration, number, percent, size

commands = typer.Typer()
PANEL = "Looking inside"
_MAX_OPTIONAL_INPUTS = 10


@commands.command(rich_help_panel=PANEL)
def summary(
    graph: GraphArgument, url: ServerOption = DEFAULT_URL, as_json: JsonOption = False
) -> None:
    """Show a graph's memory, engines, variants and compile time."""
    with connected(url) as client:
        found = client.get(path_of(graph) + "/summary")
        if as_json:
            return print_json(found)
        print_table(["", ""], _facts(client.get(path_of(graph)), found))
    if found["host_nodes"]:
        say("")
        nodes = ((node["name"], node["op_type"], node["reason"]) for node in found["host_nodes"])
        print_table(["On the host engine", "Operator", "Why"], nodes)
    say("")
    variants = (
        (piece["index"], each["kind"], each["hits"], len(each["guards"]), each["cause"])
        for piece in found["slices"]
        for each in piece["variants"]
    )
    headings = ["Slice", "Variant", "Hits", "Guards", "Compiled because"]
    return print_table(headings, variants, ["Slice", "Hits", "Guards"])


def _facts(graph: dict[str, Any], found: dict[str, Any]) -> list[tuple[str, str]]:
    engines = ", ".join(f"{count:,} {name}" for name, count in found["engines"].items() if count)
    features, bound = size(found["feature_bytes"]), size(found["feature_lower_bound_bytes"])
    optional = graph["optional_inputs"]
    optional_text = signature_text(optional[:_MAX_OPTIONAL_INPUTS])
    if len(optional) > _MAX_OPTIONAL_INPUTS:
        optional_text += f"\nand {len(optional) - _MAX_OPTIONAL_INPUTS:,} more"
    return [
        ("Graph", f"{graph['name']}, version {graph['version']}, {graph['state']}"),
        ("Inputs", signature_text(graph["inputs"])),
        *([("Optional inputs", optional_text)] if optional else []),
        ("Outputs", signature_text(graph["outputs"])),
        ("Device", f"{found['device']}, {found['precision']}"),
        ("Nodes", f"{engines}; {counted(found['kernel_count'], 'distinct kernel')}"),
        ("Shapes", "static" if found["static"] else "dynamic"),
        ("Weights", size(found["const_bytes"])),
        ("Activations", f"{features}; the lower bound is {bound}"),
        ("Batching", found["not_batchable_reason"] or "proved safe"),
        ("Compile time", duration(sum(each["seconds"] for each in found["passes"]))),
    ]


@commands.command(rich_help_panel=PANEL)
def debug(
    graph: GraphArgument,
    flags: Annotated[
        str, typer.Option(help="Some of tasks,plan,passes,guards,kernels,code,profile.")
    ] = "",
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The file opens in Perfetto.")
    ] = None,
    url: ServerOption = DEFAULT_URL,
    as_json: Annotated[bool, typer.Option("--json", hidden=True)] = True,
) -> None:
    """Print the debug dump, which is JSON."""
    with connected(url) as client:
        dump = client.call("GET", path_of(graph) + "/debug", params={"flags": flags})
        if output:
            output.write_bytes(dump.content)
        else:
            print_json(dump.json())


@commands.command(rich_help_panel=PANEL)
def profile(
    graph: GraphArgument,
    top: Annotated[int, typer.Option(min=1, help="How many kernels the table shows.")] = 20,
    measure_device: Annotated[
        bool, typer.Option("--measure-device", help="Measure the ceilings again.")
    ] = False,
    url: ServerOption = DEFAULT_URL,
    as_json: JsonOption = False,
) -> None:
    """Time each kernel at the last run's shapes, against the device's ceilings."""
    with connected(url) as client, progress_bar() as bar:
        bar.add_task(f"profile {graph}", total=None)
        params = {"measure_device": measure_device}
        found = client.call("POST", path_of(graph) + "/profile", params=params).json()
    if as_json:
        return print_json(found)
    rows = (
        (
            kernel["label"] + (" (host)" if kernel["kind"] == "host" else ""),
            duration(kernel["seconds"]),
            percent(kernel["share"]),
            "" if kernel["gflops"] is None else number(kernel["gflops"]),
            number(kernel["gbps"]),
            f"{percent(kernel['of_ceiling'])} of {kernel['ceiling']}",
        )
        for kernel in found["kernels"][:top]
    )
    numbers = ["Time", "Share", "GFLOP/s", "GB/s"]
    print_table(["Kernel", *numbers, "Nearest ceiling"], rows, numbers)
    ceilings = found["ceilings"]
    if ceilings["disturbed"]:
        warn("The machine was busy, so the ceilings are too low.")
    return say(
        f"\n{counted(len(found['kernels']), 'kernel')} in {duration(found['seconds'])}, at "
        f"{number(found['gflops'])} GFLOP/s. Ceilings: {number(ceilings['gflops'])} GFLOP/s, "
        f"memory {number(ceilings['memory_gbps'])} GB/s, "
        f"cache {number(ceilings['cache_gbps'])} GB/s."
    )


@commands.command(rich_help_panel=PANEL)
def verify(
    graph: GraphArgument,
    inputs: Annotated[
        Path | None,
        typer.Argument(exists=True, help="A .npz, .npy or JSON file.", show_default="generated"),
    ] = None,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="As a share of a tensor's largest value.")
    ] = None,
    url: ServerOption = DEFAULT_URL,
    as_json: JsonOption = False,
) -> None:
    """Compare with the host engine, and name the first tensor that differs."""
    with connected(url) as client:
        body = body_of([str(inputs)]) if inputs else {}
        params = {} if tolerance is None else {"tolerance": tolerance}
        job = client.call("POST", path_of(graph) + "/verify", params=params, **body).json()
        report = client.get(f"/jobs/{client.finish(job)['id']}/verification")
    if as_json:
        print_json(report)
    else:
        _show_verification(report)
    if not report["matches"]:
        raise typer.Exit(Exit.DIFFERS)


def _show_verification(report: dict[str, Any]) -> None:
    rows = (
        (
            each["tensor"],
            "matches" if each["matches"] else "differs",
            "" if each["error"] is None else f"{each['error']:.2g}",
            f"{each['tolerance']:g}",
        )
        for each in report["outputs"]
    )
    print_table(["Output", "Result", "Error", "Tolerance"], rows, ["Error", "Tolerance"])
    if first := report["first_difference"]:
        say(
            f"\nThe first tensor that differs is {first['tensor']!r}, from the "
            f"{first['op_type']} node {first['node']!r}. {first['detail']}"
        )
