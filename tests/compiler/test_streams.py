from hypothesis import given, settings
from hypothesis import strategies as st

from app.compiler.streams import take_turns


@st.composite
def kernels(draw):
    """Each writes a new buffer, or more of the last one, and reads some earlier ones."""
    uses, written = [], 0
    for _ in range(draw(st.integers(1, 40))):
        written += draw(st.sampled_from([1, 1, 1, 0])) or not written
        uses.append([written, *draw(st.lists(st.integers(0, written - 1), max_size=3))])
    return uses


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(kernels(), st.integers(1, 4))
def test_a_kernel_follows_its_writers_and_knows_all_that_may_run_beside_it(uses, streams):
    before, tails = {-1: set()}, {0: -1}
    for number, turn in enumerate(take_turns(uses, streams)):
        direct = {*turn.after, *([tails[turn.stream]] if turn.stream in tails else [])}
        before[number] = direct.union(*(before[earlier] for earlier in direct))
        tails[turn.stream] = number
        assert {-1, *(n for n in range(number) if uses[n][0] in uses[number])} <= before[number]
        assert turn.beside == set(range(number)) - before[number]


def test_three_branches_take_three_streams_and_meet_on_the_first():
    turns = take_turns([[1, 0], [2, 1], [3, 1], [4, 1], [5, 2, 3, 4], [6, 5]], streams=4)
    assert [(turn.stream, turn.after) for turn in turns] == [
        *[(0, ()), (0, ()), (1, (0,)), (2, (0,))],
        *[(0, (2, 3)), (0, ())],
    ]
