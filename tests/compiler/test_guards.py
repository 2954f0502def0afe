import itertools
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app.compiler.guards import Condition, NeedsRequestError, SizeContext, at_least, equal
from app.compiler.sizes import minimum, substitute, symbol
from app.errors import InputError, ModelError

N, M = symbol("n"), symbol("m")
RELATIONS = {"==": operator.eq, "!=": operator.ne, ">=": operator.ge, "<": operator.lt}

sizes = st.sampled_from([1, 2, 4, N, M, N + 1, 2 * M, N * M, N // 2, N // 2 * 2, minimum(N, 3)])
conditions = st.builds(Condition, sizes, st.sampled_from([*RELATIONS, "==", "=="]), sizes)


def context(sampled=True, n=4, m=6):
    made = SizeContext({"n": n, "m": m}, sampled)
    made.node = "the node"
    return made


def holds(condition, values):
    left, right = (substitute(size, values) for size in (condition.left, condition.right))
    return RELATIONS[condition.relation](left, right)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(conditions, max_size=4), conditions, st.integers(1, 4), st.integers(1, 4))
def test_what_is_learned_holds_for_every_request_that_passes_the_guards(asked, other, n, m):
    known = context(n=n, m=m)
    answers = [(condition, known.guard(condition)) for condition in asked]
    assert all(holds(condition, known.hints) == answer for condition, answer in answers)
    if (decided := known.decide(other)) is not None:
        answers.append((other, decided))
    for values in ({"n": a, "m": b} for a, b in itertools.product(range(1, 9), repeat=2)):
        if all(holds(guard.conditions[0], values) for guard in known.guards):
            assert all(holds(condition, values) == answer for condition, answer in answers)
            assert substitute(known.simplify(other.left), values) == substitute(other.left, values)


def test_proofs_and_hints_record_nothing():
    known = context()
    assert known.prove(at_least(N + 1, 2))
    assert not known.prove(equal(N, 4))
    assert known.hint(N * M) == 24
    assert known.guard(at_least(N * M, 1))
    assert known.guards == []


def test_a_guard_follows_the_request_and_is_recorded_once():
    known = context()
    assert not known.guard(equal(N, M), usual=True)
    assert not known.guard(equal(M, N), usual=True)
    assert [(str(guard), guard.node) for guard in known.guards] == [("n != m", "the node")]


def test_without_a_request_a_guard_goes_the_usual_way():
    known = context(sampled=False)
    assert known.guard(equal(N, M), usual=True)
    assert known.simplify(N - M) == 0


def test_a_request_that_breaks_a_requirement_is_told_both_sizes():
    with pytest.raises(InputError, match="the node: 4 is not 6"):
        context().require("{} is not {}", equal(N, M))


def test_fixed_sizes_that_break_a_requirement_are_the_models_fault():
    with pytest.raises(ModelError, match="3 is not 5"):
        context(sampled=False).require("{} is not {}", equal(3, 5))


@pytest.mark.parametrize("guessed", [False, True])
def test_a_failure_that_may_come_from_a_guess_waits_for_a_request(guessed):
    known = context(sampled=False)
    with pytest.raises(NeedsRequestError):
        if guessed:
            known.guard(equal(N, 3), usual=True)
        known.require("{} is not {}", equal(known.simplify(N), 0))
