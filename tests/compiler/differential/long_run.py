"""Checks many random graphs, in a child process so that a stray access fails only its graph."""

import argparse
import multiprocessing
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from tests.compiler.differential.cases import (
    check_case,
    on_guarded_cpu,
    on_guarded_gpu,
    random_case,
)
from tests.compiler.differential.draft import KINDS

_GRAPHS_PER_CHILD = 250
_DIED = "the process died"


def failure(seed, kind, cuda):
    case = None
    try:
        check_case(case := random_case(seed, kind), on_guarded_gpu if cuda else on_guarded_cpu)
    except Exception:
        return f"{case}\n{traceback.format_exc(limit=-4)}"
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--kind", choices=KINDS, default="plain")
    parser.add_argument("--cuda", action="store_true", help="on a GPU, or its interpreter")
    arguments = parser.parse_args()
    seeds, failed = list(range(arguments.first, arguments.first + arguments.count))[::-1], []
    while seeds:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            for _ in range(min(_GRAPHS_PER_CHILD, len(seeds))):
                seed = seeds.pop()
                try:
                    problem = child.submit(failure, seed, arguments.kind, arguments.cuda).result()
                except BrokenProcessPool:
                    problem = _DIED
                if problem:
                    failed.append(seed)
                    print(f"FAILED {seed}: {problem}", flush=True)
                if problem == _DIED:
                    break
        print(f"{arguments.count - len(seeds)} graphs, {len(failed)} failed", flush=True)
    sys.exit(f"These seeds failed: {failed}" if failed else 0)


if __name__ == "__main__":
    main()
