"""The timings as Markdown. A ratio above 1 means that Graphkiln is faster."""

import statistics
from collections.abc import Collection, Sequence

from benchmarks.cases import Kind
from benchmarks.kernels.engines import PEERS, Engine
from benchmarks.kernels.timing import Result
from benchmarks.report import MISSING, figure, quotient, ratio, table

_TIMED = (Engine.GRAPHKILN, *PEERS)
_NOTABLE_LAG = 1.1
_VERSUS = ("vs ONNX Runtime", "vs OpenVINO")


def cases_table(results: Sequence[Result]) -> str:
    times = ("Graphkiln ms", "ONNX Runtime ms", "OpenVINO ms")
    details = ("Generic ms", "Error", "Host nodes", "Cold compile s")
    return table(("Case", *times, *_VERSUS, *details), map(_case_row, results))


def _case_row(result: Result) -> list[str]:
    details = [MISSING] * 3
    own = [timing for timing in result.timings.values() if timing.compilation]
    if own and (compilation := own[0].compilation):
        error = max(timing.error for timing in own)
        details = [f"{error:.1e}", str(compilation.host_nodes), f"{compilation.cold_seconds:.2f}"]
    return [
        result.case.name,
        *(_milliseconds(result, engine) for engine in _TIMED),
        *(ratio(_speedup(result, peer)) for peer in PEERS),
        _milliseconds(result, Engine.GENERIC),
        *details,
    ]


def _milliseconds(result: Result, engine: Engine) -> str:
    return figure(quotient(result.seconds(engine), 1e-3))


def _speedup(result: Result, peer: Engine) -> float | None:
    return quotient(result.seconds(peer), result.seconds(Engine.GRAPHKILN))


def means_table(results: Sequence[Result]) -> str:
    fp32 = [result for result in results if result.case.kind is not Kind.QUANTISED]
    networks = [result for result in fp32 if result.case.kind is Kind.NETWORK]
    rows = [["Geometric mean, without int8", *(_mean(fp32, peer) for peer in PEERS)]]
    if len(networks) < len(fp32):
        rows.append(["The same without mlp and chain", *(_mean(networks, peer) for peer in PEERS)])
    rows.append(["Worst case", *(_worst(results, peer) for peer in PEERS)])
    return table(("Measure", *_VERSUS), rows)


def _speedups(results: Sequence[Result], peer: Engine) -> dict[str, float]:
    return {result.case.name: value for result in results if (value := _speedup(result, peer))}


def _mean(results: Sequence[Result], peer: Engine) -> str:
    if not (speedups := _speedups(results, peer)):
        return MISSING
    mean = ratio(statistics.geometric_mean(speedups.values()))
    complete = len(speedups) == len(results)
    return mean if complete else f"{mean} ({len(speedups)} of {len(results)} cases)"


def _worst(results: Sequence[Result], peer: Engine) -> str:
    if not (speedups := _speedups(results, peer)):
        return MISSING
    name = min(speedups, key=speedups.__getitem__)
    return f"{ratio(speedups[name])} ({name})"


def problems(results: Sequence[Result], engines: Collection[Engine]) -> list[str]:
    """The cases that one of `engines` could not run, or got wrong."""
    found = []
    for result in results:
        name, bound = result.case.name, result.tolerance
        for engine in engines:
            if engine in result.failures:
                found.append(f"{engine} could not run {name}: {result.failures[engine]}")
            elif (timing := result.timings.get(engine)) and timing.error > bound:
                found.append(f"{engine} is off by {timing.error:.1e} on {name} (bound {bound:.0e})")
    return found


def notes(results: Sequence[Result]) -> str:
    lines = problems(results, PEERS)
    for result in results:
        timing = result.timings.get(Engine.GRAPHKILN)
        lag = quotient(result.seconds(Engine.GENERIC), result.seconds(Engine.GRAPHKILN))
        if lag and lag > _NOTABLE_LAG:
            lines.append(f"the generic variant of {result.case.name} is {lag - 1:.0%} slower")
        if timing and timing.compilation and not timing.compilation.specialized:
            lines.append(f"{result.case.name} was not specialised in every slice")
    return "\n".join(f"- {line}" for line in lines)
