import contextlib
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from api.protocol.requests import read_request
from app.compiler.signature import Signature, TensorSpec
from app.errors import GraphkilnError
from app.workers.tensors import value_of

SIGNATURE = Signature((TensorSpec("x", "float32", ("N", 2)),), ())


def read(inputs, binary=b""):
    head = json.dumps({"inputs": inputs}).encode()
    return read_request(head + binary, b"%d" % len(head), SIGNATURE)[1].inputs


def binary_input(size, shape=(2,), datatype="FP32"):
    return {
        "name": "x",
        "datatype": datatype,
        "shape": shape,
        "parameters": {"binary_data_size": size},
    }


@pytest.mark.parametrize("data", [[1, 2, 3, 4], [[1, 2], [3, 4.0]]])
def test_data_may_be_flat_or_nested(data):
    (x,) = read([{"name": "x", "datatype": "INT8", "shape": [2, 2], "data": data}])
    assert value_of(x).tolist() == [[1, 2], [3, 4]]


def test_a_header_length_of_zero_means_the_raw_bytes_of_the_only_input():
    _, request = read_request(np.arange(4, dtype=np.float32).tobytes(), b"0", SIGNATURE)
    assert value_of(request.inputs[0]).tolist() == [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    ("inputs", "binary", "words"),
    [
        ([binary_input(8)], bytes(7), "only 7 remain"),
        ([binary_input(8)], bytes(9), "belong to no input"),
        ([binary_input(4)], bytes(4), "takes 8 bytes"),
        ([binary_input(8, (-1, -2))], bytes(8), "shape"),
        ([binary_input(8)] * 2, bytes(16), "twice"),
        ([binary_input(8, datatype="FLOAT")], bytes(8), "FP32"),
        ([binary_input(5, (1,), "BYTES")], b"\x09\0\0\0a", "lengths"),
        ([binary_input(5, (1,), "BYTES")], b"\x01\0\0\0\xff", "UTF-8"),
        ([{"name": "x", "datatype": "FP32", "shape": [3], "data": [1]}], b"", "takes 3 values"),
        ([{"name": "x", "datatype": "FP32", "shape": [1]}], b"", "needs either"),
    ],
)
def test_an_inconsistent_request_is_explained(inputs, binary, words):
    with pytest.raises(GraphkilnError, match=words):
        read(inputs, binary)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.lists(st.integers(0, 3) | st.just(2**61), max_size=3),
    st.sampled_from(["BOOL", "BF16", "INT64", "BYTES"]),
    st.binary(max_size=16),
)
def test_binary_data_is_refused_or_has_exactly_the_stated_shape(shape, datatype, binary):
    with contextlib.suppress(GraphkilnError):
        (x,) = read([binary_input(len(binary), shape, datatype)], binary)
        assert list(value_of(x).shape) == shape
