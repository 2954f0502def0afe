"""Prepares the models, times each engine on them, checks every output and prints the ratios."""

import argparse
import sys

from app.system import usable_cores
from benchmarks import report
from benchmarks.arguments import positive
from benchmarks.cases import ROUNDED_TOLERANCE, SETS, TOLERANCE, select
from benchmarks.environments import get_installed_version
from benchmarks.kernels import tables
from benchmarks.kernels.engines import PEERS, Engine, Job
from benchmarks.kernels.timing import measure


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.kernels", description=__doc__)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--set", choices=SETS, default="suite")
    which.add_argument("--cases", nargs="+", metavar="NAME", help="names of cases or of models")
    parser.add_argument("--engines", nargs="+", choices=list(map(str, Engine)), default=Engine)
    parser.add_argument("--threads", type=positive, default=usable_cores())
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument(
        "--pin-peers",
        action="store_true",
        help="compile the peers for each case's sizes, instead of the file's dynamic ones",
    )
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument(
        "--avx2",
        action="store_true",
        help="hold Graphkiln and OpenVINO to AVX2, and leave out ONNX Runtime, which cannot be",
    )
    return parser.parse_args()


def main() -> None:
    arguments = _arguments()
    engines = [engine for engine in Engine if engine in arguments.engines]
    if arguments.avx2 and Engine.ONNXRUNTIME in engines:
        engines.remove(Engine.ONNXRUNTIME)
    paths = {case: case.model.prepare() for case in select(arguments.cases, arguments.set)}
    results = []
    for case, path in paths.items():
        print(f"Timing {case.name}", file=sys.stderr)
        job = Job(
            path,
            case.inputs(),
            arguments.threads,
            arguments.pin_peers,
            arguments.precision,
            arguments.avx2,
        )
        results.append(measure(case, job, engines, arguments.rounds))

    peers = [peer for peer in PEERS if peer in engines]
    other_versions = {peer: get_installed_version(peer) for peer in {Engine.OPENVINO} & {*peers}}
    method = (
        f"Threads: {arguments.threads}. Times are medians of {arguments.rounds} interleaved "
        f"rounds. The peers are given {'pinned' if arguments.pin_peers else 'dynamic'} sizes, and "
        f"Graphkiln and OpenVINO use {arguments.precision}{' and AVX2' * arguments.avx2}. "
        "Error is the relative norm against ONNX Runtime with optimisation off, at most "
        f"{TOLERANCE:.0e} ({ROUNDED_TOLERANCE:.0e} for int8 and bf16). "
        "Cold compile runs from an empty cache to the first answer."
    )
    report.finish(
        [
            tables.cases_table(results),
            tables.means_table(results),
            tables.notes(results),
            method,
            report.machine("graphkiln", Engine.ONNXRUNTIME, **other_versions),
        ],
        tables.problems(results, [engine for engine in engines if engine not in peers]),
    )


if __name__ == "__main__":
    main()
