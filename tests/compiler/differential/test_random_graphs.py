"""A seeded share of the random graphs. `scripts/differential` runs many more."""

import signal
import subprocess
import sys

import pytest

from tests.compiler.differential.cases import check_case, random_case

GRAPH_COUNTS = {"plain": 120, "scaled": 60, "float16": 40, "bfloat16": 20}


@pytest.mark.parametrize(
    ("kind", "seed"), [(kind, n) for kind, count in GRAPH_COUNTS.items() for n in range(count)]
)
def test_a_random_graph_gets_onnx_runtimes_answers(kind, seed):
    check_case(random_case(seed, kind))


def test_a_read_past_the_end_of_an_input_kills_a_guarded_run():
    program = """
from tests.compiler.differential.guarded import guard
from tests.oracle import compiled, normal, single

model, inputs = single("Relu", normal(64))
with compiled(model) as graph:
    guard(graph.device)
    guarded = graph.device.pool.run
    graph.run(inputs)
    print("the whole input is fine", flush=True)
    shortened = lambda region: region[:-1] if region is inputs["x0"] else region
    graph.device.pool.run = lambda regions: guarded(tuple(map(shortened, regions)))
    graph.run(inputs)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.stdout, result.returncode) == ("the whole input is fine\n", -signal.SIGSEGV)
