"""Starts Graphkiln and its peers, loads each with wrk, checks the answers and prints the ratios."""

import argparse
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

from benchmarks import report
from benchmarks.arguments import positive
from benchmarks.cases import CASES
from benchmarks.processes import busy_share
from benchmarks.report import figure, quotient, ratio, table
from benchmarks.serving import servers
from benchmarks.serving.load import MANY, Outcome, Workload, measure, pause
from benchmarks.serving.servers import FASTAPI, GRAPHKILN

_WORKLOADS = (
    Workload(CASES["mlp-1x64"], binary=True),
    Workload(CASES["minilm-1x16"], binary=True),
    Workload(CASES["resnet18-1"], binary=True),
    Workload(CASES["resnet18-1"], binary=False),
)
_IDLE_SECONDS = 10

Results = Mapping[Workload, Mapping[str, Outcome]]


def _program(text: str) -> Path:
    if not (found := shutil.which(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a program")
    return Path(found).absolute()


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.serving", description=__doc__)
    models = sorted({workload.case.model.name for workload in _WORKLOADS})
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--seconds", type=positive, default=2, help="the length of one load")
    parser.add_argument(
        "--mlserver",
        type=_program,
        metavar="PROGRAM",
        help="`mlserver` in an environment of its own that also has onnxruntime",
    )
    arguments = parser.parse_args()
    if not shutil.which("wrk"):
        parser.error("wrk is not installed; on Debian: apt-get install wrk")
    return arguments


def _throughput(results: Results, names: list[str]) -> str:
    rows = []
    for workload, outcomes in results.items():
        loads = [outcomes[name].many for name in names]
        best_peer = max(outcomes[name].many.per_second for name in names if name != GRAPHKILN)
        rows.append(
            [
                workload.name,
                *(figure(load.per_second) for load in loads),
                ratio(quotient(outcomes[GRAPHKILN].many.per_second, best_peer)),
                *(figure(load.p99_ms) for load in loads),
                f"{outcomes[GRAPHKILN].error:.1e}",
            ]
        )
    rates = [f"{name} req/s" for name in names]
    tails = [f"{name} p99 ms" for name in names]
    return table((f"{MANY} connections", *rates, "vs best peer", *tails, "Error"), rows)


def _latency(results: Results, names: list[str]) -> str:
    rows = [
        [
            workload.name,
            *(figure(outcomes[name].one.median_ms) for name in names),
            ratio(quotient(outcomes[FASTAPI].one.median_ms, outcomes[GRAPHKILN].one.median_ms)),
        ]
        for workload, outcomes in results.items()
    ]
    return table(("One connection", *(f"{name} median ms" for name in names), "vs FastAPI"), rows)


def _faults(results: Results) -> Iterator[str]:
    """A peer's faults count too: its figures mean nothing then."""
    for workload, outcomes in results.items():
        for name, outcome in outcomes.items():
            if outcome.error > workload.case.tolerance:
                yield f"{name} is off by {outcome.error:.1e} on {workload.name}"
            if failures := outcome.many.failures + outcome.one.failures:
                yield f"{name} failed {failures} requests of {workload.name}"


def main() -> None:
    arguments = _arguments()
    workloads = [each for each in _WORKLOADS if each.case.model.name in arguments.models]
    models = list(dict.fromkeys(workload.case.model for workload in workloads))
    starters = [servers.graphkiln(models), servers.fastapi(models)]
    if arguments.mlserver:
        starters.append(servers.mlserver(arguments.mlserver, models))

    results = {}
    with ExitStack() as stack:
        running = [stack.enter_context(starter) for starter in starters]
        for workload in workloads:
            print(f"Loading with {workload.name}", file=sys.stderr)
            results[workload] = measure(workload, running, arguments.rounds, arguments.seconds)
        print("Watching the idle servers", file=sys.stderr)
        pause(running)
        idle = [busy_share(server.cpu_seconds, _IDLE_SECONDS) for server in running]

    names = [server.name for server in running]
    method = (
        f"Medians of {arguments.rounds} interleaved loads of {arguments.seconds} s from wrk, which "
        "shares the cores with the server. The peers run ONNX Runtime. "
        + ("MLServer takes only JSON." if arguments.mlserver else "MLServer was not run.")
    )
    report.finish(
        [
            _throughput(results, names),
            _latency(results, names),
            table(("Idle", *names), [["Share of a core", *(f"{share:.1%}" for share in idle)]]),
            method,
            report.machine("graphkiln", "onnxruntime", "fastapi"),
        ],
        list(_faults(results)),
    )


if __name__ == "__main__":
    main()
