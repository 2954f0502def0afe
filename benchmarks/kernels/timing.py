"""Times one case on several engines, which take turns so that drift falls on all alike."""

import time
import traceback
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from benchmarks.cases import ROUNDED_TOLERANCE, Case
from benchmarks.kernels.engines import STARTERS, Compilation, Engine, Job, Runner
from benchmarks.oracle import Oracle, relative_error
from benchmarks.processes import wait_until_quiet
from benchmarks.turns import take_turns


@dataclass(frozen=True)
class Timing:
    seconds: float
    error: float
    compilation: Compilation | None


@dataclass(frozen=True)
class Result:
    case: Case
    timings: dict[Engine, Timing]
    failures: dict[Engine, str]
    """Why an engine could not run the case."""
    tolerance: float

    def seconds(self, engine: Engine) -> float | None:
        return self.timings[engine].seconds if engine in self.timings else None


def measure(case: Case, job: Job, engines: Sequence[Engine], rounds: int) -> Result:
    expected = Oracle(job.path).run(job.inputs)
    runners: dict[Engine, Runner] = {}
    first_errors: dict[Engine, float] = {}
    failures: dict[Engine, str] = {}
    with ExitStack() as stack:
        for engine in engines:
            _pause()
            try:
                runner = stack.enter_context(STARTERS[engine](job))
                first_errors[engine] = relative_error(runner.answer(), expected)
                runners[engine] = runner
            except Exception as error:  # one engine's refusal must not cost the whole table
                traceback.print_exc()
                failures[engine] = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        seconds = take_turns(
            {e: runner.time_round for e, runner in runners.items()}, rounds, _pause
        )
        timings = {
            engine: Timing(
                seconds[engine],
                max(first_errors[engine], relative_error(runner.answer(), expected)),
                runner.compilation,
            )
            for engine, runner in runners.items()
        }
    tolerance = ROUNDED_TOLERANCE if job.precision == "bf16" else case.tolerance
    return Result(case, timings, failures, tolerance)


def _pause() -> None:
    wait_until_quiet(time.process_time, window=0.02, patience=2)
