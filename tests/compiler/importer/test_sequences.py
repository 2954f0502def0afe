import numpy as np
import pytest

from app.errors import InputError
from tests.oracle import check, normal, parse, run

WEIGHTS = {
    "one": np.int64(1),
    "back": np.int64(-2),
    "three": np.int64(3),
    "parts": np.int32([2, 3]),
}
EQUAL_PARTS = "s = SplitToSequence(x, three)  y = SequenceAt(s, one)"


def model(body):
    return parse(f"g (float[N, 5] x) => (float[] y) {{ {body} }}", **WEIGHTS)


@pytest.mark.parametrize(
    "body",
    [
        "s = SplitToSequence<axis=1, keepdims=0>(x)  y = SequenceAt(s, back)",
        "s = SplitToSequence(x)  i = Constant<value_int=2>()  y = SequenceAt(s, i)",
        "s = SplitToSequence<axis=-1>(x, parts)  y = SequenceAt(s, back)",
        EQUAL_PARTS,
        "s = SplitToSequence<keepdims=0>(x, one)  y = SequenceAt(s, back)",
        "r = Relu(x)  s = SequenceConstruct(x, r)  y = ConcatFromSequence<axis=1>(s)",
        "r = Relu(x)  s = SequenceConstruct(x, r)  y = ConcatFromSequence<axis=-1, new_axis=1>(s)",
    ],
)
def test_a_sequence_between_two_nodes_needs_no_host(body):
    check(model(body), *({"x": normal(rows, 5)} for rows in (7, 4)), specialized=False)


def test_a_part_that_does_not_exist_is_an_error():
    with pytest.raises(InputError, match="negative"):
        run(model(EQUAL_PARTS), {"x": normal(3, 5)})


def test_a_sequence_with_another_reader_still_exists():
    body = "s = SplitToSequence(x)  a = SequenceAt(s, one)  t = SequenceErase(s, one)"
    body += " b = SequenceAt(t, one)  y = Sub(a, b)"
    assert check(model(body), {"x": normal(4, 5)}, native=False).host_nodes
