"""Damaged input is refused with a stated error, or else read as something consistent.

FUZZ_EXAMPLES sets the number of examples for each test.
"""

import contextlib
import io
import json
import os

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from api.formats.run_body import read_request as read_run_body
from api.protocol.requests import read_request
from api.wire import SizeLimit
from app.compiler.signature import Signature, TensorSpec
from app.errors import GraphkilnError
from app.services.options import resolve
from app.workers.tensors import value_of

fuzz = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 200)), derandomize=True, deadline=None
)

SIGNATURE = Signature(
    (TensorSpec("x", "float32", ("N", 2)), TensorSpec("words", "string", (None,))), ()
)
HEAD = json.dumps(
    {
        "inputs": [
            {"name": name, "datatype": kind, "shape": shape, "parameters": {"binary_data_size": n}}
            for name, kind, shape, n in [("x", "FP32", [3, 2], 24), ("words", "BYTES", [2], 11)]
        ]
    }
).encode()
BINARY = HEAD + bytes(24) + b"\x02\0\0\0hi\x01\0\0\0!"


def saved(save, *arrays, **named):
    file = io.BytesIO()
    save(file, *arrays, **named)
    return file.getvalue()


BODIES = [
    saved(np.savez, x=np.ones((3, 2), np.float32), words=np.array(["hi"])),
    saved(np.savez_compressed, x=np.ones((3, 2), ">f4"), words=np.array(["hi"])),
    b'{"inputs": {"x": [[1, 2.5], [3, 4e2]], "words": ["hi"]}, "priority": 1}',
]


@st.composite
def damaged(draw, original):
    body = bytearray(original)
    for _ in range(draw(st.integers(0, 3))):
        at = draw(st.integers(0, len(body)))
        pieces = st.binary(max_size=3) | st.sampled_from(
            [b"9", b"-", b"\xff" * 4, b"9" * 20, b"[]"]
        )
        body[at : at + draw(st.integers(0, 3))] = draw(pieces)
    return bytes(body)


def assert_consistent(tensors):
    for tensor in tensors:
        assert value_of(tensor).shape == tuple(tensor.shape)


@fuzz
@given(damaged(BINARY), st.integers(-3, 3))
def test_the_binary_tensor_parser(body, shift):
    with contextlib.suppress(GraphkilnError):
        assert_consistent(read_request(body, b"%d" % (len(HEAD) + shift), SIGNATURE)[1].inputs)


@fuzz
@given(st.sampled_from(BODIES).flatmap(damaged))
def test_the_parsers_of_a_runs_body(body):
    with contextlib.suppress(GraphkilnError):
        assert_consistent(read_run_body(body, SIGNATURE, SizeLimit(1 << 20, "limit")).inputs)


@fuzz
@given(damaged(b"[1~20, 2],[-1]") | st.text("[],~-0129 ", max_size=14).map(str.encode))
def test_the_range_parser(text):
    with contextlib.suppress(GraphkilnError):
        ranges = resolve({"shape_ranges": text.decode("latin-1")}, SIGNATURE).compile.shape_ranges
        assert [len(ranges[spec.name]) for spec in SIGNATURE.inputs] == [2, 1]
        assert ranges["x"][1] == (2, 2)
        for low, high in (*ranges["x"], *ranges["words"]):
            assert 0 <= low <= (low if high is None else high)
