import pytest

from api.cli.client import RefusedError
from api.cli.triton_config import read_config

FULL_CONFIG = """\ufeff
name: "m"  # version_policy: { all: {} }
platform: "onnxruntime_onnx"
input [ { name: "a[0] #" data_type: TYPE_FP32 dims: [ -1, 3 ] reshape { shape: [] } }, {} ]
instance_group  # a comment before the list
[ { count: 2, kind: KIND_GPU; gpus: [0, 1] } ]
sequence_batching { control_input [ { control [ { fp32_false_true: [ 0, 1.5e-3 ] } ] } ] }
parameters { key: "note" value: { string_value: "version_policy { all { } }" } }
dynamic_batching { }
version_policy < specific < versions: 0x10 versions: [ 3 ] > >
"""


def read_text(tmp_path, text):
    (tmp_path / "config.pbtxt").write_text(text)
    return read_config(tmp_path / "config.pbtxt")


def test_policy_is_found_among_comments_strings_and_other_fields(tmp_path):
    config = read_text(tmp_path, FULL_CONFIG)
    assert (config.backend, config.select_versions([1, 3, 16])) == ("onnxruntime_onnx", [3, 16])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", [10]),
        ("version_policy { latest { num_versions: 5 } }", [2, 10]),
        ("version_policy { latest { } }", []),
    ],
)
def test_latest_selects_the_highest_numbers(tmp_path, text, expected):
    assert read_text(tmp_path, text).select_versions([10, 2]) == expected


@pytest.mark.parametrize(
    "text",
    [
        "input [ { name: 'a' }",
        "version_policy { specfic { versions: 1 } }",
        "version_policy { all {} latest { num_versions: 1 } }",
        "version_policy { latest { num_versions: -1 } }",
    ],
)
def test_malformed_config_is_refused(tmp_path, text):
    with pytest.raises(RefusedError, match=r"config\.pbtxt"):
        read_text(tmp_path, text)
