"""A seeded share of the `onnx` package's node cases. `scripts/conformance` runs them all."""

import random
import re

import pytest

from tests.compiler.conformance import EXCEPTIONS, MODES, cases, excuse, run_case
from tests.engines.cuda import running

SHARE = {"declared": 120, "symbolic": 50, "constant": 80}


@pytest.mark.parametrize("mode", MODES)
def test_a_share_of_the_node_cases_passes(mode):
    chosen = random.Random(mode).sample([case for case in cases() if not excuse(case)], SHARE[mode])
    outcomes = {case.name: run_case(case, mode) for case in chosen}
    assert {name: outcome for name, outcome in outcomes.items() if not outcome.passed} == {}
    assert sum(outcome.kind == "native" for outcome in outcomes.values()) > 0.7 * len(chosen)


def test_a_share_passes_on_a_gpu_or_in_its_interpreter():
    chosen = random.Random("cuda").sample([case for case in cases() if not excuse(case)], 60)
    with running.gpu_or_interpreter():
        outcomes = {case.name: run_case(case, target=running.target()) for case in chosen}
    assert {name: outcome for name, outcome in outcomes.items() if not outcome.passed} == {}


def test_each_exception_names_a_case():
    for pattern in EXCEPTIONS:
        assert any(re.fullmatch(pattern, case.name) for case in cases()), pattern
