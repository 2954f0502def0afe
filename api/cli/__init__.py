"""The `graphkiln` command."""

import typer

from api.cli import bench, flows, graphs, operating, reports, runs, transfer

main = typer.Typer(
    help="Compile ONNX models to native code and serve them.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for module in (graphs, transfer, runs, reports, bench, operating):
    main.add_typer(module.commands)
main.add_typer(flows.commands, name="flow", rich_help_panel="Flows")
