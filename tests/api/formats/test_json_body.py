import json
from typing import Any

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from api.formats.json_body import JsonBody

BODY = JsonBody(dict[str, Any], "an object")
PADDING = " " * 10_000


def parse(document):
    return BODY.parse((json.dumps(document) + PADDING).encode())


def as_lists(document):
    return json.loads(json.dumps(document, default=np.ndarray.tolist))


def test_a_large_block_of_numbers_arrives_as_an_exact_array():
    integers = np.arange(600).reshape(2, 3, 100) + 2**62
    document = parse({"a[0]": integers.tolist(), "b": [0.1] * 300, "shape": [2, 3]})
    np.testing.assert_array_equal(document["a[0]"], integers, strict=True)
    np.testing.assert_array_equal(document["b"], np.full(300, 0.1), strict=True)
    assert document["shape"] == [2, 3]


@pytest.mark.parametrize(
    "value",
    [
        [[1] * 300, [1] * 299, [1] * 301],
        [[1] * 300, [1] * 298 + [[1, 1], []]],
        [[1] * 300, "s" * 300],
        [1] * 300 + [None],
        [1] * 300 + [2**64 - 1],
        [1] * 300 + [10**30],
        [1] * 300 + [float("inf")],
    ],
    ids=range(7),
)
def test_an_irregular_block_is_never_reshaped_or_rounded(value):
    assert as_lists(parse({"x": value})) == {"x": value}


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.recursive(
        st.integers(-9, 9)
        | st.floats(allow_nan=False)
        | st.text("[a", max_size=2)
        | st.just([1] * 256),
        lambda inner: (
            st.lists(inner, max_size=3) | st.dictionaries(st.text("[k", max_size=2), inner)
        ),
        max_leaves=6,
    )
)
def test_any_document_reads_as_the_standard_library_reads_it(value):
    assert as_lists(parse({"x": value})) == {"x": value}
