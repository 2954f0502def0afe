"""Times Graphkiln beside PyTorch's eager mode and `torch.compile` on the first GPU."""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import get_args

from app.compiler.options import Precision
from app.runtime.cuda.discovery import find_gpus
from app.runtime.references import ROUNDING
from benchmarks.gpu.case import COMPILED, EAGER, OURS, measure_in_turn
from benchmarks.gpu.models import MODELS
from benchmarks.report import figure, finish, machine, ratio, table

_SLACK = 50
"""How many times its precision's rounding, or eager mode's error, an answer may be off."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(MODELS)}")
    parser.add_argument("--precision", choices=get_args(Precision), default="fp32")
    arguments = parser.parse_args()
    gpus, why_not = find_gpus()
    if not gpus:
        sys.exit(f"There is no GPU to time: {why_not}.")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the cases fill the cores
    names = arguments.models or MODELS
    cases = [(name, batch) for name in names for batch in (1, MODELS[name].large_batch)]
    spawning = multiprocessing.get_context("spawn")
    with spawning.Manager() as shared, ProcessPoolExecutor(len(cases), spawning) as pool:
        turns = {"barrier": shared.Barrier(len(cases)), "lock": shared.Lock()}
        run = partial(measure_in_turn, precision=arguments.precision, **turns)
        results = list(pool.map(run, *zip(*cases, strict=True)))
    rows, faults = [], []
    for (name, batch), result in zip(cases, results, strict=True):
        if isinstance(result, str):
            faults.append(f"{name} at batch {batch} failed.\n{result}")
            continue
        seconds, errors = result.seconds, result.errors
        if errors[OURS] > _SLACK * max(ROUNDING[arguments.precision], errors[EAGER] / 10):
            faults.append(f"{name} at batch {batch} is off by {errors[OURS]:.1e}.")
        times = [figure(seconds[engine] * 1e3) for engine in (OURS, EAGER, COMPILED)]
        gains = [ratio(seconds[peer] / seconds[OURS]) for peer in (EAGER, COMPILED)]
        accuracy = [f"{errors[engine]:.1e}" for engine in (OURS, EAGER)]
        others = figure(result.generic_seconds * 1e3), figure(result.compile_seconds)
        rows.append([name, str(batch), *times, *gains, *accuracy, *others])
    header = ["Model", "Batch", *(f"{engine} ms" for engine in (OURS, EAGER, COMPILED))]
    header += [f"x {EAGER}", f"x {COMPILED}", "Error", "Eager's error"]
    header += ["Generic ms", "Compile s"]
    hardware = f"{gpus[0].description}, in {arguments.precision}. {machine('torch', 'triton')}"
    finish([table(header, rows), hardware], faults)


if __name__ == "__main__":
    main()
